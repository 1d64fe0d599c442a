// Mouse gestures on the grid. A drag selects a rectangle; one that starts on the selection or leaves for the sidebar
// carries images to a class.

import { clampNumber, formatCount, getElement, makeRange } from "./common.js";
import { grid } from "./grid.js";
import { applyLabels } from "./labeling.js";
import { lightbox } from "./lightbox.js";

const DRAG_THRESHOLD_PX = 6;
const AUTOSCROLL = { marginPx: 24, maxStepPx: 30 };
const [marquee, dragBadge, sidebarElement] = [
  getElement("marquee"),
  getElement("drag-badge"),
  document.querySelector("nav"),
];
let drag = null;
let shouldIgnoreClick = false; // the click event that ends a drag

const isAdditive = (event) => event.ctrlKey || event.metaKey;

function findTileIndex(event) {
  const cell = event.target.closest(".tile");
  return cell && Number(cell.dataset.index);
}

function convertToContentPoint({ clientX, clientY }) {
  const { left, top, width, height } = grid.content.getBoundingClientRect();
  return { x: clampNumber(clientX - left, 0, width - 1), y: clampNumber(clientY - top, 0, height) };
}

function handleClick(event) {
  if (shouldIgnoreClick || event.target.closest("button")) return;
  const index = findTileIndex(event);
  if (index === null) grid.setSelection([]);
  else if (event.shiftKey) grid.moveFocus(index, true);
  else if (isAdditive(event) || event.target.matches(".checkbox")) grid.toggleTile(index);
  else grid.selectOnly(index);
}

function handleDoubleClick(event) {
  if (findTileIndex(event) !== null && !isAdditive(event) && !event.target.matches(".checkbox")) lightbox.setOpen(true);
}

function startDrag(event) {
  shouldIgnoreClick = false;
  const isOnScrollbar = event.target === grid.viewport && event.offsetX >= grid.viewport.clientWidth;
  if (event.button !== 0 || event.pointerType === "touch" || isOnScrollbar || !grid.tileCount) return;
  const index = findTileIndex(event);
  const extendsSelection = isAdditive(event) || event.shiftKey;
  drag = {
    list: grid.list,
    startEvent: event,
    startPoint: convertToContentPoint(event),
    index,
    startsOnSelection: grid.selection.has(index) && !extendsSelection,
    baseIndices: extendsSelection ? [...grid.selection] : [],
  };
}

function moveDrag(event) {
  if (!drag) return;
  const { startEvent, lastEvent } = drag;
  if (
    !lastEvent &&
    Math.hypot(event.clientX - startEvent.clientX, event.clientY - startEvent.clientY) < DRAG_THRESHOLD_PX
  )
    return;
  drag.lastEvent = event;
  if (!lastEvent) requestAnimationFrame(() => runAutoscroll(drag));
  updateDrag();
}

function updateDrag() {
  if (drag.list !== grid.list) return endDrag();
  const { clientX, clientY } = drag.lastEvent;
  const isOverSidebar = clientX < sidebarElement.getBoundingClientRect().right;
  drag.isCarrying = drag.startsOnSelection || (isOverSidebar && drag.index !== null);
  [marquee.hidden, dragBadge.hidden] = [drag.isCarrying, !drag.isCarrying];
  if (!drag.isCarrying) selectRectangle(drag.startPoint, convertToContentPoint(drag.lastEvent));
  else if (!drag.startsOnSelection) grid.setSelection([...drag.baseIndices, drag.index], drag.index);
  dragBadge.textContent = formatCount(grid.selection.size, "image");
  Object.assign(dragBadge.style, { left: `${clientX + 14}px`, top: `${clientY + 10}px` });
  setDropTarget(drag.isCarrying ? document.elementFromPoint(clientX, clientY)?.closest("#classes button") : null);
}

function selectRectangle(start, end) {
  const [left, right] = [Math.min(start.x, end.x), Math.max(start.x, end.x)];
  const [top, bottom] = [Math.min(start.y, end.y), Math.max(start.y, end.y)];
  Object.assign(marquee.style, {
    left: `${left}px`,
    top: `${top}px`,
    width: `${right - left}px`,
    height: `${bottom - top}px`,
  });
  const { columnCount, tileWidth, tileHeight } = grid.layout;
  const columns = makeRange(Math.floor(left / tileWidth), Math.min(Math.floor(right / tileWidth), columnCount - 1));
  const indices = makeRange(Math.floor(top / tileHeight), Math.floor(bottom / tileHeight))
    .flatMap((line) => columns.map((column) => line * columnCount + column))
    .filter((index) => index < grid.tileCount);
  grid.setSelection([...drag.baseIndices, ...indices], indices[0]);
}

function setDropTarget(button) {
  document.querySelector(".drop-target")?.classList.remove("drop-target");
  button?.classList.add("drop-target");
}

/** Scrolls the grid, or the sidebar while images are carried, as long as the pointer is near its top or bottom. */
function runAutoscroll(activeDrag) {
  if (!drag || drag !== activeDrag) return;
  const container = drag.isCarrying ? sidebarElement : grid.viewport;
  const [{ top, bottom }, { clientY }] = [container.getBoundingClientRect(), drag.lastEvent];
  const overshoot = clientY - clampNumber(clientY, top + AUTOSCROLL.marginPx, bottom - AUTOSCROLL.marginPx);
  if (overshoot) {
    container.scrollTop += clampNumber(overshoot / 2, -AUTOSCROLL.maxStepPx, AUTOSCROLL.maxStepPx);
    updateDrag();
  }
  requestAnimationFrame(() => runAutoscroll(activeDrag));
}

function endDrag() {
  shouldIgnoreClick = Boolean(drag?.lastEvent);
  drag = null;
  marquee.hidden = dragBadge.hidden = true;
  setDropTarget(null);
}

function dropImages() {
  if (!drag) return;
  const className = document.querySelector(".drop-target")?.dataset.name;
  endDrag();
  if (className) applyLabels(() => className);
}

export function bindPointerEvents() {
  grid.viewport.addEventListener("click", handleClick);
  grid.viewport.addEventListener("dblclick", handleDoubleClick);
  grid.viewport.addEventListener("pointerdown", startDrag);
  addEventListener("pointermove", moveDrag);
  addEventListener("pointerup", dropImages);
  addEventListener("pointercancel", endDrag);
  addEventListener("keydown", (event) => event.key === "Escape" && drag && endDrag());
}
