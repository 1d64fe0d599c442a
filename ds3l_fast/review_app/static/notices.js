// Notices stay above the list until they are dismissed. A message in the footer describes the last action.

import { editQueue } from "./api.js";
import { createElement, getElement, reconcileChildren } from "./common.js";
import { server } from "./server_state.js";
import { PRIORITY, createThumbnail } from "./thumbnails.js";

const MAX_MESSAGE_THUMBNAILS = 4;
const SEVERITY_ORDER = ["error", "warning", "success", "info"]; // the notices scroll, so the most severe are first
const dismissedIds = new Set(JSON.parse(sessionStorage.getItem("dismissed_notices")));
let errorNotice = null; // of the last action that failed

export function showMessage(text, rows = []) {
  const thumbnails = rows.slice(0, MAX_MESSAGE_THUMBNAILS).map((row) => createThumbnail(row, PRIORITY.foreground));
  getElement("message").replaceChildren(...thumbnails, createElement("span", { title: text }, text));
}

export function showError(error) {
  if (errorNotice?.text === error.message && !dismissedIds.has(errorNotice.id)) return;
  errorNotice = { id: crypto.randomUUID(), severity: "error", text: error.message };
  renderNotices();
}

/** Like `showError`, for a failure to load a list. The notice is removed by `clearListError`. */
export function showListError(error) {
  showError(error);
  errorNotice.isListError = true;
}

export function clearListError() {
  if (!errorNotice?.isListError) return;
  errorNotice = null;
  renderNotices();
}

export function renderNotices() {
  const notices = [errorNotice, ...(server.state.notices ?? [])]
    .filter((notice) => notice && !dismissedIds.has(notice.id))
    .sort((first, second) => SEVERITY_ORDER.indexOf(first.severity) - SEVERITY_ORDER.indexOf(second.severity))
    .map((notice) => ({ ...notice, key: JSON.stringify(notice) }));
  reconcileChildren(getElement("notices"), notices, createNotice);
}

function createNotice(notice) {
  const content = createElement("div", {}, notice.text);
  if (notice.details?.length) {
    const list = createElement("ul", {}, ...notice.details.map((text) => createElement("li", {}, text)));
    content.append(createElement("details", {}, createElement("summary", {}, "Details"), list));
  }
  const buttons = (notice.actions ?? []).map((action) =>
    createElement("button", { onclick: () => runAction(action) }, action.label),
  );
  const dismissButton = createElement("button", { onclick: () => dismissNotice(notice) }, "Dismiss");
  return createElement("div", { className: `notice ${notice.severity}` }, content, ...buttons, dismissButton);
}

function runAction({ view, route, body }) {
  if (view) location.hash = new URLSearchParams(view);
  else editQueue.sendEdit(route, body).catch(showError);
}

function dismissNotice({ id, dismiss_route }) {
  sessionStorage.setItem("dismissed_notices", JSON.stringify([...dismissedIds.add(id)]));
  renderNotices();
  if (dismiss_route) runAction({ route: dismiss_route, body: { id } });
}
