// The navigation between views. While images are selected, a click on a class labels them.

import {
  createElement,
  formatCount,
  formatNumber,
  getElement,
  isSameView,
  reconcileChildren,
  updateElement,
} from "./common.js";
import { grid } from "./grid.js";
import { applyLabels } from "./labeling.js";
import { countClickTargets } from "./lightbox.js";
import { openList, requestedView } from "./navigation.js";
import { server } from "./server_state.js";
import { PRIORITY, createThumbnail } from "./thumbnails.js";
import { getViewTexts } from "./views.js";

const sidebarElement = document.querySelector("nav");
let highlightedButton = null;

const listButtons = () => [...sidebarElement.querySelectorAll("button")];

function createEntry({ kind, name }) {
  const button = createElement(
    "button",
    { onclick: () => (kind === "class" && countClickTargets() ? applyLabels(() => name) : openList({ kind, name })) },
    createElement("span", { className: "name" }),
    createElement("span", { className: "count estimate" }),
  );
  if (kind === "class") button.prepend(createElement("kbd"));
  if (kind === "cluster") button.prepend(createElement("span", { className: "previews" }));
  Object.assign(button.dataset, { kind, name });
  return button;
}

function updateEntry(button, entry) {
  const { kind, image_count, label_count, shortcut, preview_rows, countText } = entry;
  updateElement(button.querySelector(".name"), { textContent: getViewTexts(entry).title });
  updateElement(button.querySelector(".count"), { textContent: countText ?? formatNumber(image_count) });
  if (kind === "class") {
    updateElement(button.firstChild, { textContent: String(shortcut ?? "") });
    updateElement(button, { title: `${formatCount(image_count, "image")}, ${formatCount(label_count, "label")}` });
  }
  if (kind === "cluster") {
    const previews = preview_rows.map((row) => ({ row, key: `${server.state.dataset_version}/${row}` }));
    reconcileChildren(button.firstChild, previews, ({ row }) => createThumbnail(row, PRIORITY.sidebar));
  }
}

export function renderSidebar() {
  const { counts } = server;
  const { image_count: sampleSize, label_count: auditLabelCount } = counts.audit;
  const entriesBySection = {
    tasks: [
      { kind: "suggestions", countText: "" },
      ...(counts.extra_lists ?? []),
      { kind: "label_issues", image_count: counts.label_issues },
      { kind: "deferred", image_count: counts.deferred },
      { kind: "audit", countText: sampleSize ? `${formatNumber(auditLabelCount)}/${formatNumber(sampleSize)}` : "" },
      { kind: "labeled", image_count: counts.labeled },
    ],
    classes: counts.classes.map((entry) => ({ kind: "class", ...entry })),
    clusters: counts.clusters.map((entry, index) => ({ kind: "cluster", name: String(index + 1), ...entry })),
  };
  for (const [id, entries] of Object.entries(entriesBySection)) {
    const items = entries.map(({ name = "", ...entry }) => ({ ...entry, name, key: `${entry.kind}/${name}` }));
    reconcileChildren(getElement(id), items, createEntry, updateEntry);
  }
}

/** Renders the parts that depend on the open list and its selection. */
export function renderSidebarState() {
  const [view, targetCount] = [requestedView ?? grid.list.view, countClickTargets()];
  sidebarElement.classList.toggle("labeling", targetCount > 0);
  const textContent = targetCount ? `Label ${formatCount(targetCount, "image")} as` : "Classes";
  updateElement(getElement("classes-heading"), { textContent });
  if (highlightedButton?.isConnected && isSameView(highlightedButton.dataset, view)) return;
  if (highlightedButton) highlightedButton.ariaCurrent = null;
  highlightedButton = listButtons().find((button) => isSameView(button.dataset, view));
  if (highlightedButton) highlightedButton.ariaCurrent = true;
}

/** Opens the list `offset` entries from the open one, wrapping around. */
export function openAdjacentList(offset) {
  const buttons = listButtons();
  const index = buttons.indexOf(highlightedButton);
  const button = buttons.at(index < 0 ? 0 : (index + offset) % buttons.length);
  button.scrollIntoView({ block: "nearest" });
  openList({ kind: button.dataset.kind, name: button.dataset.name });
}
