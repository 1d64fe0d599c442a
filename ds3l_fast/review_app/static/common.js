// DOM and formatting helpers. Class names and file names enter the page only as text nodes.

export const UNSEEN_LABEL = "_unseen";

export const getElement = (id) => document.getElementById(id);
export const formatNumber = (number) => number.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const convertToPercent = (fraction) => Number((100 * fraction).toFixed(4));
export const clampNumber = (value, min, max) => Math.max(Math.min(value, max), min);
export const isSameView = (a, b) => a.kind === b.kind && a.name === b.name;

/** Returns the integers from `first` to `last`, inclusive. */
export function makeRange(first, last) {
  return Array.from({ length: Math.max(last - first + 1, 0) }, (_, offset) => first + offset);
}

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Sets only the `properties` that differ, since an assignment invalidates the layout and repeats a live region. */
export function updateElement(element, properties) {
  for (const [name, value] of Object.entries(properties)) if (element[name] !== value) element[name] = value;
}

/** Gives `parent` one child for each of `items`, reusing the child that has the item's `key`. The focus is kept. */
export function reconcileChildren(parent, items, createChild, updateChild = () => {}) {
  const focusedElement = document.activeElement;
  const childByKey = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = items.map((item) => {
    const child = childByKey.get(item.key) ?? createChild(item);
    child.dataset.key = item.key;
    updateChild(child, item);
    return child;
  });
  if (children.length === parent.children.length && children.every((child, index) => child === parent.children[index]))
    return;
  parent.replaceChildren(...children);
  if (parent.contains(focusedElement)) focusedElement.focus({ preventScroll: true });
}
