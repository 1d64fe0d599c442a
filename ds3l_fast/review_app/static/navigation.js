// Opens lists. The URL's fragment names the open one, so that a reload and the Back button work.

import { callApi, editQueue } from "./api.js";
import { getElement, isSameView } from "./common.js";
import { grid } from "./grid.js";
import { lightbox } from "./lightbox.js";
import { ImageList } from "./list.js";
import { clearListError, showListError } from "./notices.js";
import { server } from "./server_state.js";

export const DEFAULT_VIEW = { kind: "suggestions", name: "" };
export let requestedView = null; // the view that is being opened, if any
let latestRequestId = 0;

/**
 * Opens `view`, after the pending edits are saved.
 *
 * With `previousList`, which is being refreshed, the focus follows the focused image if that needs a decision.
 * Otherwise it goes to `focusIndex`. A cluster is tracked by the images of the list `previousListId`.
 */
export async function openList(view, { previousList = null, previousListId = previousList?.id, focusIndex = 0 } = {}) {
  const requestId = ++latestRequestId;
  requestedView = view;
  getElement("grid").ariaBusy = true;
  grid.render();
  try {
    await editQueue.waitUntilEmpty();
    const focusedTile = previousList?.getTile(grid.focusIndex);
    const focusRow = focusedTile?.label && !focusedTile.has_label_issue ? null : focusedTile?.row;
    const response = await callApi("list", { ...view, previous_list_id: previousListId, focus_row: focusRow });
    const list = new ImageList(response, server.config.page_size, () => grid.render());
    if (previousList && view.kind !== "suggestions") focusIndex = response.focus_index ?? grid.focusIndex;
    await list.loadTiles([focusIndex]);
    if (requestId !== latestRequestId) return;
    if (!previousList) lightbox.isOpen = false;
    const isNavigation = grid.list && !previousList && !isSameView(list.view, parseFragment());
    history[isNavigation ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(list.view)}`);
    clearListError();
    grid.showList(list, focusIndex);
  } catch (error) {
    showListError(error);
  } finally {
    if (requestId === latestRequestId) {
      requestedView = null;
      getElement("grid").ariaBusy = false;
      grid.render();
    }
  }
}

export function refreshList() {
  const { list } = grid;
  if (list.datasetVersion === server.state.dataset_version) return openList(list.view, { previousList: list });
  return openList(list.view.kind === "similar" ? DEFAULT_VIEW : list.view); // its rows mean other images now
}

function parseFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return { kind: parameters.get("kind") ?? DEFAULT_VIEW.kind, name: parameters.get("name") ?? "" };
}

export async function openInitialList() {
  const saved = JSON.parse(sessionStorage.getItem("list"));
  await openList(parseFragment(), saved?.url === location.href ? saved.options : {});
  if (!grid.list) await openList(DEFAULT_VIEW);
  addEventListener("hashchange", () => openList(parseFragment()));
  addEventListener("pagehide", () => {
    const options = { previousListId: grid.list.id, focusIndex: grid.focusIndex };
    sessionStorage.setItem("list", JSON.stringify({ url: location.href, options }));
  });
}
