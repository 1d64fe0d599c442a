// Renders everything outside the grid that depends on its list, focus or selection.

import { convertToPercent, formatCount, formatNumber, formatPercent, getElement, updateElement } from "./common.js";
import { grid } from "./grid.js";
import { lightbox } from "./lightbox.js";
import { requestedView } from "./navigation.js";
import { server } from "./server_state.js";
import { getViewTexts } from "./views.js";

const AUDIT_DRAW_COUNT = { initial: 100, additional: 50 };

export const getAuditDrawCount = () => AUDIT_DRAW_COUNT[server.counts.audit.image_count ? "additional" : "initial"];
const updateById = (id, properties) => updateElement(getElement(id), properties);

export function renderListHeader() {
  const { list } = grid;
  const { kind } = list.view;
  const texts = getViewTexts(list.view);
  if (kind !== list.initialView.kind) {
    texts.title = `Formerly group ${list.initialView.name}`;
    texts.hint = `Most of these are now sorted into ${list.view.name}. Refresh the list to see that class.`;
  }
  updateById("heading", { textContent: `${texts.title} · ${formatCount(list.imageCount, "image")}` });
  updateById("hint", { textContent: texts.hint });
  getElement("refresh").classList.toggle("outdated", kind !== "audit" && list.fitCount < server.state.fit_count);
  updateById("label-cluster", { hidden: !list.representativeCount });
  updateById("rename-class", { hidden: list.initialView.kind !== "class" });
  updateById("target-field", { hidden: kind !== "deferred" });
  if (document.activeElement !== getElement("target"))
    updateById("target", { value: String(convertToPercent(server.counts.min_precision)) });
  renderAudit(kind === "audit");
  renderToolbar();
  renderListEnd(texts.emptyText);
}

function renderAudit(isOpen) {
  const { image_count, label_count, correct_count, skipped_count, added_count, low, high } = server.counts.audit;
  const textContent = image_count ? `Draw ${getAuditDrawCount()} more` : `Draw ${getAuditDrawCount()} images`;
  updateById("draw-audit", { hidden: !isOpen, textContent, className: image_count ? "" : "primary" });
  updateById("finish-audit", { hidden: !(isOpen && image_count) });
  const score = label_count
    ? `Accuracy on unlabeled images: ${formatPercent(correct_count / label_count)} ` +
      `(95% interval ${Math.round(100 * low)}–${formatPercent(high)}), ${correct_count} of ${label_count} correct.`
    : "The accuracy appears here as you label.";
  const warnings = [
    skipped_count && `${formatNumber(skipped_count)} skipped, which can bias it.`,
    added_count && `It does not represent the ${formatCount(added_count, "image")} added since it was drawn.`,
  ];
  updateById("audit-score", {
    hidden: !(isOpen && image_count),
    textContent: [score, ...warnings].filter(Boolean).join(" "),
  });
}

function renderToolbar() {
  const { list, selection, focusIndex, tileCount } = grid;
  for (const button of getElement("toolbar").querySelectorAll("button, input"))
    updateElement(button, { disabled: !tileCount });
  updateById("confirm-label", { hidden: list.view.kind !== "label_issues" });
  const isPartial = selection.size > 0 && selection.size < tileCount;
  updateById("select-all", { checked: selection.size > 0, indeterminate: isPartial });
  const showsSelection = selection.size > 0 && !lightbox.isOpen;
  let textContent = tileCount ? `${formatNumber(focusIndex + 1)} of ${formatNumber(list.imageCount)}` : "";
  if (showsSelection) textContent = `${formatNumber(selection.size)} selected`;
  updateById("selection-status", { textContent: requestedView ? "Opening the list…" : textContent });
  updateById("clear-selection", { hidden: !showsSelection });
}

function renderListEnd(emptyText) {
  const { list, tileCount } = grid;
  let textContent = tileCount ? `End of the list (${formatCount(tileCount, "image")}).` : emptyText;
  if (tileCount < list.imageCount)
    textContent = `The first ${formatCount(tileCount, "image")}. A wider window shows more.`;
  updateElement(getElement("list-end").firstChild, { textContent });
  updateById("show-more", { hidden: !(list.view.kind === "suggestions" && tileCount) });
}
