// Binds the buttons and the keyboard shortcuts to commands.

import { editQueue } from "./api.js";
import { UNSEEN_LABEL, getElement, makeRange } from "./common.js";
import { showDialog } from "./dialogs.js";
import { grid } from "./grid.js";
import {
  acceptPredictions,
  applyLabels,
  confirmLabels,
  enterLabel,
  labelCluster,
  renameClass,
  revertEdit,
  sendEdit,
} from "./labeling.js";
import { getTargetIndices, lightbox } from "./lightbox.js";
import { getAuditDrawCount } from "./list_header.js";
import { openList, refreshList } from "./navigation.js";
import { showError } from "./notices.js";
import { openSaveDialog } from "./save_dialog.js";
import { server } from "./server_state.js";
import { openAdjacentList } from "./sidebar.js";

const MAX_QUERY_COUNT = 50; // of the selected images, for "find similar"

const selectAll = () => grid.setSelection(makeRange(0, grid.tileCount - 1));

async function findSimilar() {
  const [list, indices] = [grid.list, getTargetIndices().slice(0, MAX_QUERY_COUNT)];
  if (!indices.length) return;
  await list.loadTiles(indices);
  await openList({ kind: "similar", name: indices.map((index) => list.getTile(index).row).join(",") });
}

async function setPrecisionTarget({ target }) {
  if (!target.reportValidity()) return;
  await editQueue.sendEdit("set_min_precision", { min_precision: target.valueAsNumber / 100 });
  await openList({ kind: "deferred", name: "" });
}

// By element id.
const BUTTON_COMMANDS = {
  "accept-prediction": acceptPredictions,
  "confirm-label": confirmLabels,
  "enter-label": enterLabel,
  "label-unseen": () => applyLabels(() => UNSEEN_LABEL),
  "clear-label": () => applyLabels(() => ""),
  "label-cluster": labelCluster,
  "rename-class": renameClass,
  "find-similar": findSimilar,
  "select-all": () => (grid.selection.size ? grid.setSelection([]) : selectAll()),
  "clear-selection": () => grid.setSelection([]),
  "toggle-lightbox": () => lightbox.setOpen(!lightbox.isOpen),
  "close-lightbox": () => lightbox.setOpen(false),
  "show-previous": () => grid.moveFocus(grid.focusIndex - 1),
  "show-next": () => grid.moveFocus(grid.focusIndex + 1),
  "show-help": () => showDialog(getElement("help-dialog")),
  refresh: refreshList,
  "show-more": refreshList,
  undo: () => revertEdit("undo"),
  redo: () => revertEdit("redo"),
  "draw-audit": () => sendEdit("draw_audit", { count: getAuditDrawCount() }),
  "finish-audit": () => sendEdit("finish_audit"),
  "save-run": () => openSaveDialog("save"),
  "sort-images": () => openSaveDialog("sort"),
};
// By `event.key` in lower case.
const KEY_COMMANDS = {
  enter: acceptPredictions,
  k: confirmLabels,
  l: enterLabel,
  u: BUTTON_COMMANDS["label-unseen"],
  0: BUTTON_COMMANDS["label-unseen"],
  delete: BUTTON_COMMANDS["clear-label"],
  backspace: BUTTON_COMMANDS["clear-label"],
  n: labelCluster,
  f: findSimilar,
  z: BUTTON_COMMANDS.undo,
  y: BUTTON_COMMANDS.redo,
  r: refreshList,
  v: BUTTON_COMMANDS["toggle-lightbox"],
  "?": BUTTON_COMMANDS["show-help"],
  "[": () => openAdjacentList(-1),
  "]": () => openAdjacentList(1),
  " ": () => grid.toggleFocusedTile(),
  escape: () => (lightbox.isOpen ? lightbox.setOpen(false) : grid.setSelection([])),
};
for (const digit of makeRange(1, 9)) {
  KEY_COMMANDS[digit] = () => {
    const name = server.counts.classes.find(({ shortcut }) => shortcut === digit)?.name;
    if (name) applyLabels(() => name);
  };
}
const CONTROL_KEY_COMMANDS = {
  z: (event) => revertEdit(event.shiftKey ? "redo" : "undo"),
  y: BUTTON_COMMANDS.redo,
  a: selectAll,
};

function findFocusOffset(key) {
  const { tilesPerScreen, tileCount, layout } = grid;
  const lineOffset = lightbox.isOpen ? 1 : layout.columnCount;
  const arrowOffsets = { arrowleft: -1, arrowright: 1, arrowup: -lineOffset, arrowdown: lineOffset };
  return { ...arrowOffsets, pageup: -tilesPerScreen, pagedown: tilesPerScreen, home: -tileCount, end: tileCount }[key];
}

function findKeyCommand(event) {
  const key = event.key.toLowerCase();
  if (document.querySelector("dialog[open]") || event.target.matches("input:not([type=checkbox])")) return null;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) return CONTROL_KEY_COMMANDS[key]; // AltGr reports Ctrl and Alt
  const offset = findFocusOffset(key);
  if (offset !== undefined) {
    if (event.altKey) return null;
    grid.viewport.focus();
    return () => grid.moveFocus(grid.focusIndex + offset, event.shiftKey);
  }
  if (["enter", " "].includes(key) && event.target !== grid.viewport) return null; // these activate the focused control
  return KEY_COMMANDS[key] && (event.repeat ? () => {} : KEY_COMMANDS[key]); // auto-repeat must not label further images
}

async function runCommand(command, event) {
  try {
    if (grid.list) await command(event);
  } catch (error) {
    showError(error);
  }
}

export function bindCommands() {
  for (const [id, command] of Object.entries(BUTTON_COMMANDS))
    getElement(id).onclick = (event) => void runCommand(command, event);
  getElement("target").onchange = (event) => runCommand(setPrecisionTarget, event);
  document.addEventListener("keydown", (event) => {
    const command = findKeyCommand(event);
    if (!command) return;
    event.preventDefault();
    runCommand(command, event);
  });
  // After a mouse click, Enter belongs to the grid. A control that the keyboard activated (detail 0) keeps the focus.
  const focusGrid = ({ detail, target }) =>
    detail && !target.closest("dialog, #target-field, .notice > div") && grid.viewport.focus();
  document.addEventListener("click", focusGrid, true);
}
