// The texts under a tile. The caption holds only the label, or the class that Enter accepts.

import { UNSEEN_LABEL, formatPercent } from "./common.js";

const CAPTION_FONT = "600 13px system-ui, sans-serif";
const textContext = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: CAPTION_FONT });

export const formatLabel = (label) => (label === UNSEEN_LABEL ? "no class" : label);

/** Returns the width in pixels of the widest caption that one of the class `names` can have. */
export function measureCaptionWidth(names) {
  const widths = [...names, UNSEEN_LABEL].map((name) => textContext.measureText(`→ ${formatLabel(name)}?`).width);
  return Math.max(...widths);
}

/** Returns the `caption` of `tile`, its CSS `className`, and the `detail` line. `view` is that of the tile's list. */
export function describeTile(tile, view) {
  const fileName = tile.id.split("/").pop();
  const [label, guess] = [formatLabel(tile.label), `${formatLabel(tile.prediction)}?`];
  if (tile.is_pending) return { caption: label || "no label", className: "pending", detail: "saving…" };
  if (tile.has_label_issue) return { caption: guess, className: "label-issue", detail: `labeled ${label}` };
  if (tile.label) return { caption: `✓ ${label}`, className: "labeled", detail: fileName };
  const isRejected = tile.prediction === UNSEEN_LABEL;
  const isInView =
    { class: tile.prediction === view.name, cluster: String(tile.cluster) === view.name }[view.kind] ?? true;
  const details = [
    tile.is_in_audit && view.kind !== "audit" && "in the audit",
    tile.excluded_classes.length && `not ${tile.excluded_classes.join(", ")}`,
    isRejected && view.kind !== "deferred" ? `group ${tile.cluster}` : formatPercent(tile.confidence),
    fileName,
  ];
  return {
    caption: isInView ? guess : `→ ${guess}`,
    className: isInView ? (isRejected ? "rejected" : "") : "moved",
    detail: details.filter(Boolean).join(" · "),
  };
}
