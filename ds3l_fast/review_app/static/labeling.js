// The commands that change labels.

import { editQueue } from "./api.js";
import { formatLabel } from "./captions.js";
import { formatCount, makeRange } from "./common.js";
import { grid } from "./grid.js";
import { promptForLabel } from "./label_dialog.js";
import { getTargetIndices, lightbox } from "./lightbox.js";
import { openList, refreshList } from "./navigation.js";
import { showError, showMessage } from "./notices.js";
import { server } from "./server_state.js";

const MAX_CANDIDATE_COUNT = 48; // the images that the dialog for naming a cluster can show at once

const getClassNames = () => server.counts.classes.map(({ name }) => name);

/** Sends an edit, and describes it in the footer once it is saved. Rejects if the server refuses it. */
export async function sendEdit(route, body) {
  const { description, rows } = await editQueue.sendEdit(route, body);
  showMessage(`${description[0].toUpperCase()}${description.slice(1)}.`, rows);
}

/** Sets the label `getLabel(tile)` on the tiles at `indices` of `list`. Resolves to whether it was saved. */
async function labelTiles(list, indices, getLabel, excludedRows = []) {
  // Captured now, so that the user accepts the displayed prediction and not that of a later fit.
  const displayedTiles = indices.map((index) => list.getTile(index));
  const labels = new Map(displayedTiles.filter(Boolean).map((tile) => [tile.row, getLabel(tile)]));
  const missingIndices = indices.filter((_, offset) => !displayedTiles[offset]);
  const body = list.loadTiles(missingIndices).then(() => {
    for (const tile of missingIndices.map((index) => list.getTile(index))) labels.set(tile.row, getLabel(tile));
    return { labels: Object.fromEntries(labels), excluded_rows: excludedRows, dataset_version: list.datasetVersion };
  });
  try {
    await list.trackLabels(labels, sendEdit(list.view.kind === "audit" ? "label_audit" : "label", body));
    return true;
  } catch (error) {
    showError(new Error(`Not saved: ${error.message}`));
    if (grid.list === list) {
      grid.moveFocus(indices[0]);
      grid.setSelection(indices.length > 1 ? indices : []);
    }
    return false;
  }
}

/** Sets the label `getLabel(tile)` on each target, and advances the focus. Resolves to whether it was saved. */
export async function applyLabels(getLabel, { list = grid.list, indices = getTargetIndices() } = {}) {
  if (!indices.length) return false;
  if (indices.length > server.config.max_labels_per_edit) {
    const limit = formatCount(server.config.max_labels_per_edit, "image");
    showError(new Error(`Label at most ${limit} at once. The rest are sorted automatically.`));
    return false;
  }
  const result = labelTiles(list, indices, getLabel);
  if (grid.list === list) {
    if (!lightbox.isOpen) grid.selection.clear();
    grid.moveFocus(indices.at(-1) + 1);
  }
  return result;
}

export function acceptPredictions() {
  if (!server.counts.classes.length) return enterLabel(); // without classes, "no class" is not a real guess
  return applyLabels((tile) => (tile.label && !tile.has_label_issue ? tile.label : tile.prediction));
}

/** Confirms the targets' suspect labels, which removes them from the list. */
export async function confirmLabels() {
  const { list } = grid;
  if (list.view.kind !== "label_issues") return;
  const indices = getTargetIndices().filter((index) => list.getTile(index)?.label);
  if ((await applyLabels((tile) => tile.label, { indices })) && grid.list === list) refreshList();
}

export async function enterLabel() {
  const [list, indices] = [grid.list, getTargetIndices()];
  if (!indices.length) return;
  const choice = await promptForLabel({
    title: `Label ${formatCount(indices.length, "image")}`,
    classes: getClassNames(),
  });
  if (choice) applyLabels(() => choice.name, { list, indices });
}

/** Names the open cluster by labeling the selected images, or else its representatives. */
export async function labelCluster() {
  const { list, selection } = grid;
  if (!list.representativeCount) return;
  lightbox.setOpen(false);
  if (selection.size > MAX_CANDIDATE_COUNT) return enterLabel();
  const indices = selection.size > 1 ? getTargetIndices() : makeRange(0, list.representativeCount - 1);
  await list.loadTiles(indices.filter((index) => !list.getTile(index)));
  const candidates = indices.map((index) => ({ ...list.getTile(index), index }));
  const choice = await promptForLabel({
    title: "Name this group",
    description:
      "Uncheck the images that do not belong: they are kept out of this class. The rest of the group is sorted automatically.",
    classes: getClassNames(),
    candidates,
  });
  if (!choice) return;
  const excludedRows = candidates.filter((tile) => !tile.label && !choice.checked.includes(tile)).map(({ row }) => row);
  grid.setSelection([]);
  labelTiles(
    list,
    choice.checked.map(({ index }) => index),
    () => choice.name,
    excludedRows,
  );
}

export async function renameClass() {
  const { name } = grid.list.view;
  const choice = await promptForLabel({
    title: `Rename or merge ${name}`,
    description: "Type a new name, or choose the class to merge it into.",
    classes: getClassNames().filter((other) => other !== name),
    isRename: true,
  });
  if (!choice) return;
  await sendEdit("rename_class", { old_name: name, new_name: choice.name });
  await openList({ kind: "class", name: choice.name });
}

/** `direction` is "undo" or "redo". */
export async function revertEdit(direction) {
  const { description, rows, labels, is_applied } = await editQueue.sendEdit(direction);
  if (!description) return showMessage(`This tab has nothing to ${direction}.`);
  if (!is_applied) return showMessage(`Not ${direction}ne, since it was changed elsewhere: ${description}.`, rows);
  const indices = grid.list.findIndices(rows);
  if (indices.length) grid.moveFocus(Math.min(...indices));
  let outcome = "";
  if (direction === "undo" && labels.length === 1)
    outcome = labels[0] ? ` Now ${formatLabel(labels[0])}.` : " Now unlabeled.";
  showMessage(`${direction === "undo" ? "Undone" : "Redone"}: ${description}.${outcome}`, rows);
}
