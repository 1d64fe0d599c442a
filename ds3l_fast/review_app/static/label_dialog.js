// The dialog for choosing a class: a searchable list, and optionally the images that will get the label.

import { UNSEEN_LABEL, clampNumber, createElement, formatCount, getElement, makeRange } from "./common.js";
import { showDialog } from "./dialogs.js";
import { PRIORITY, createThumbnail } from "./thumbnails.js";

const MATCH_RANK = { exact: 0, normalized: 1, prefix: 2, substring: 3 };
const [dialog, input, listbox] = ["label-dialog", "label-input", "label-options"].map(getElement);
const [candidatesElement, submitButton] = ["candidates", "submit-label"].map(getElement);

const normalizeName = (text) => text.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");

/** Returns the classes that match `inputValue`, and the input as a new class unless it normalizes to one of them. */
function listLabelOptions(inputValue, classes, isRename) {
  const [text, query] = [inputValue.trim(), normalizeName(inputValue)];
  const rankMatch = (name) => {
    if (name === text) return MATCH_RANK.exact;
    if (normalizeName(name) === query) return MATCH_RANK.normalized;
    return normalizeName(name).startsWith(query) ? MATCH_RANK.prefix : MATCH_RANK.substring;
  };
  const sortedClasses = classes.toSorted((a, b) => a.localeCompare(b, undefined, { numeric: true }));
  const matches = [...sortedClasses, ...(isRename ? [] : [UNSEEN_LABEL])]
    .filter((name) => normalizeName(name).includes(query))
    .sort((a, b) => rankMatch(a) - rankMatch(b));
  const formatOption = (name) =>
    name === UNSEEN_LABEL ? `No class (${name})` : isRename ? `Merge into ${name}` : name;
  const options = matches.map((name) => ({ name, text: formatOption(name) }));
  const isExistingClass = matches.some((name) => name === text || (text.length > 1 && normalizeName(name) === query));
  if (text && !isExistingClass) {
    // After prefix matches and before substring matches: Enter completes "sh" to "shoes", but not "shirt" to "t-shirt".
    const completionCount = isRename ? 0 : options.filter(({ name }) => rankMatch(name) < MATCH_RANK.substring).length;
    options.splice(completionCount, 0, { name: text, text: `${isRename ? "Rename to" : "New class:"} ${text}` });
  }
  return options;
}

/** An image that already has a label starts unchecked, so that naming its cluster does not overwrite the label. */
function createCandidate(tile) {
  return createElement(
    "label",
    { title: tile.id },
    createElement("div", { className: "thumbnail" }, createThumbnail(tile.row, PRIORITY.foreground)),
    createElement("input", { type: "checkbox", checked: !tile.label, ariaLabel: tile.id }),
    createElement("span", { className: "caption labeled", hidden: !tile.label }, `✓ ${tile.label}`),
  );
}

/** Chooses the number of columns at which the candidates are largest. */
function fitCandidates() {
  const { clientWidth, clientHeight, childElementCount } = candidatesElement;
  const sizes = makeRange(1, childElementCount).map((columnCount) =>
    Math.min(clientWidth / columnCount, clientHeight / Math.ceil(childElementCount / columnCount)),
  );
  candidatesElement.style.setProperty("--column-count", sizes.indexOf(Math.max(...sizes)) + 1);
}
new ResizeObserver(fitCandidates).observe(candidatesElement);

/** Prompts for one of `classes` or a new name. Resolves to that `name` and the `checked` candidates, or to null. */
export function promptForLabel({ title, description = "", classes, candidates = [], isRename = false }) {
  getElement("label-title").textContent = title;
  Object.assign(getElement("label-description"), { textContent: description, hidden: !description });
  dialog.classList.toggle("with-candidates", candidates.length > 0);
  candidatesElement.hidden = !candidates.length;
  candidatesElement.replaceChildren(...candidates.map(createCandidate));
  const checkboxes = candidatesElement.querySelectorAll("input");
  const getChecked = () => candidates.filter((_, index) => checkboxes[index].checked);
  const isEmpty = () => candidates.length > 0 && !getChecked().length;
  const { promise, resolve } = Promise.withResolvers();
  let [options, selectedIndex] = [[], -1];

  function submitLabel(name) {
    if (isEmpty()) return;
    dialog.close();
    resolve({ name, checked: getChecked() });
  }
  function renderOptions() {
    const createOption = ({ name, text }, index) =>
      createElement(
        "li",
        { role: "option", ariaSelected: index === selectedIndex, onclick: () => submitLabel(name) },
        text,
      );
    listbox.replaceChildren(...options.map(createOption));
    listbox.children[selectedIndex]?.scrollIntoView({ block: "nearest" });
    renderSubmitButton();
  }
  function renderSubmitButton() {
    submitButton.disabled = selectedIndex < 0 || isEmpty();
    submitButton.textContent = candidates.length ? `Label ${formatCount(getChecked().length, "image")}` : "OK";
  }
  input.oninput = () => {
    options = listLabelOptions(input.value, classes, isRename);
    selectedIndex = input.value.trim() ? 0 : -1;
    renderOptions();
  };
  input.onkeydown = (event) => {
    const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!offset) return;
    event.preventDefault();
    selectedIndex = Math.min(clampNumber(selectedIndex + offset, 0, Infinity), options.length - 1);
    renderOptions();
  };
  candidatesElement.onchange = () => {
    renderSubmitButton();
    if (!candidatesElement.querySelector(":focus-visible")) input.focus(); // after a mouse click, typing continues
  };
  dialog.onsubmit = (event) => {
    event.preventDefault();
    if (selectedIndex >= 0) submitLabel(options[selectedIndex].name);
  };
  input.value = "";
  input.oninput();
  showDialog(dialog).then(() => resolve(null));
  fitCandidates();
  return promise;
}
