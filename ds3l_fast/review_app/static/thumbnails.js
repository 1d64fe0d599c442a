// Loads thumbnails a few at a time. A browser opens six connections to a host, and a label must never wait for one.

import { createElement } from "./common.js";
import { server } from "./server_state.js";

const MAX_ACTIVE_COUNT = 3;
export const PRIORITY = { foreground: 0, grid: 1, sidebar: 2 };

let queue = []; // of { image, url, priority }
let activeCount = 0;

/** Returns an image element that loads the thumbnail of `row`, unless it is detached before its turn. */
export function createThumbnail(row, priority, size = "small") {
  const image = createElement("img", { alt: "", draggable: false, decoding: "async" });
  queue.push({ image, priority, url: `thumbnails/${size}/${row}?v=${server.state.dataset_version}` });
  if (queue.length === 1) queueMicrotask(startRequests); // after the caller has attached the element
  return image;
}

function startRequests() {
  queue = queue.filter(({ image }) => image.isConnected).sort((a, b) => a.priority - b.priority);
  for (const { image, url } of queue.splice(0, MAX_ACTIVE_COUNT - activeCount)) {
    activeCount += 1;
    image.onload = image.onerror = (event) => {
      image.onload = image.onerror = null;
      image.classList.toggle("failed", event.type === "error");
      activeCount -= 1;
      startRequests();
    };
    image.src = url;
  }
}

server.addEventListener("reconnect", () => {
  for (const image of document.querySelectorAll("img.failed"))
    queue.push({ image, url: image.src, priority: PRIORITY.grid });
  startRequests();
});
