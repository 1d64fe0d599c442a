// The entry point: renders the page whenever the server's state, the edit queue or the grid changes.

import { editQueue } from "./api.js";
import { measureCaptionWidth } from "./captions.js";
import { bindCommands } from "./commands.js";
import { grid } from "./grid.js";
import { lightbox } from "./lightbox.js";
import { renderListHeader } from "./list_header.js";
import { openInitialList, refreshList, requestedView } from "./navigation.js";
import { renderNotices } from "./notices.js";
import { bindPointerEvents } from "./pointer.js";
import { server } from "./server_state.js";
import { renderSidebar, renderSidebarState } from "./sidebar.js";
import { renderSaveStatus, renderStatus } from "./status.js";

let renderedCounts = null;

function renderServerState() {
  renderStatus();
  renderNotices();
  if (!server.config || server.counts === renderedCounts) return;
  const isFirstRender = !renderedCounts;
  renderedCounts = server.counts;
  renderSidebar();
  grid.captionWidth = measureCaptionWidth(server.counts.classes.map(({ name }) => name));
  grid.list?.invalidatePages();
  if (isFirstRender) {
    grid.viewport.focus();
    openInitialList();
  } else if (grid.list && !requestedView && isListInvalid(grid.list)) {
    refreshList();
  }
  grid.updateLayout();
}

/** Returns whether `list` must be reopened now. Any other list keeps its order until the user refreshes it. */
function isListInvalid(list) {
  if (list.datasetVersion !== server.state.dataset_version || !list.imageCount) return true;
  return list.view.kind === "audit" && list.imageCount !== server.counts.audit.image_count;
}

server.addEventListener("change", renderServerState);
editQueue.addEventListener("change", () => {
  if (server.config) renderSaveStatus();
  if (!editQueue.pendingCount) server.pollState();
});
grid.addEventListener("render", () => {
  lightbox.render();
  renderListHeader();
  renderSidebarState();
});
bindCommands();
bindPointerEvents();
server.pollState();
