// The title and the hints of each view.

import { server } from "./server_state.js";

const VIEW_TEXTS = {
  suggestions: {
    title: "Suggestions",
    hint: "Each stands for many images. Select some, then click a class or a button below.",
    emptyText: "Every image has a label.",
  },
  label_issues: {
    title: "Suspect labels",
    hint: "These labels disagree with your other labels. Accept the guess, or confirm that the label is right.",
    emptyText: "No label looks wrong.",
  },
  deferred: {
    title: "Held for review",
    hint: "A sort to this precision puts these in _review. The least confident come first.",
    emptyText: "No image has to be held back to reach this precision.",
  },
  audit: {
    title: "Audit",
    hint: "A random sample. Label every image, in order. These labels measure the accuracy and are not trained on.",
    emptyText: "Draw a sample to measure the accuracy, or to guarantee a precision when you sort.",
  },
  labeled: {
    title: "Labeled",
    hint: "Every image that has a label, the newest first.",
    emptyText: "No image has a label yet.",
  },
  similar: {
    title: "Similar images",
    hint: "The most similar come first. The browser's Back button returns to the previous list.",
  },
  class: {
    hint: "The least confident come first, so mistakes are near the top.",
    emptyText: "No image is sorted into this class.",
  },
  cluster: {
    hint: "These seem to be of none of your classes. Typical images come first, and outliers last.",
    emptyText: "This group no longer exists.",
  },
};

/** Returns a new object with the `title`, `hint` and `emptyText` of `view`. */
export function getViewTexts({ kind, name }) {
  const extraList = server.counts.extra_lists?.find((list) => list.kind === kind && list.name === name);
  const title = kind === "cluster" ? `Group ${name}` : name;
  return { title, hint: "", emptyText: "This list is empty.", ...VIEW_TEXTS[kind], ...extraList };
}
