// A virtualized grid with a focus and a selection: only the visible tiles are in the DOM.

import { describeTile } from "./captions.js";
import { clampNumber, createElement, getElement, makeRange, updateElement } from "./common.js";
import { showListError } from "./notices.js";
import { PRIORITY, createThumbnail } from "./thumbnails.js";

const MIN_TILE_WIDTH_PX = { regular: 150, compact: 116 };
const MAX_COMPACT_WIDTH_PX = 800;
// These match grid.css.
const LINE_HEIGHT_PX = { caption: 18, detail: 16 };
const CAPTION_MARGIN_PX = 2;
const CAPTION_INSET_PX = 30; // both paddings, and the part of a line that the last character may leave unused
const MAX_CAPTION_LINES = 6;
const MAX_CONTENT_HEIGHT_PX = 16e6; // just under the layout limit of browsers

/** Dispatches "render" after each render. */
class Grid extends EventTarget {
  list = null;
  focusIndex = 0;
  selection = new Set(); // list indices
  captionWidth = 0; // in pixels, of the widest caption
  layout = { columnCount: 1, tileWidth: 1, tileHeight: 1, viewportHeight: 0 };
  viewport = getElement("grid");
  content = getElement("tiles");
  #anchorIndex = 0; // the fixed end of a range selection
  #selectionFollowsFocus = false; // after a plain click, so that an arrow key does not leave its selection behind
  #cells = new Map(); // list index -> element
  #renderedLines = "";

  constructor() {
    super();
    this.viewport.addEventListener("scroll", () => {
      if (String(this.#findVisibleLines()) !== this.#renderedLines) this.render();
    });
    new ResizeObserver(() => this.updateLayout()).observe(this.viewport);
  }

  get tileCount() {
    const { columnCount, tileHeight } = this.layout;
    return Math.min(this.list?.imageCount ?? 0, columnCount * Math.floor(MAX_CONTENT_HEIGHT_PX / tileHeight));
  }

  get tilesPerScreen() {
    const { columnCount, tileHeight, viewportHeight } = this.layout;
    return columnCount * Math.max(Math.floor(viewportHeight / tileHeight), 1);
  }

  showList(list, focusIndex) {
    this.list = list;
    this.selection.clear();
    for (const cell of this.#cells.values()) cell.remove();
    this.#cells.clear();
    this.updateLayout();
    this.moveFocus(focusIndex);
  }

  /** Measures the viewport, so that `render` need not. The first visible tile stays visible. */
  updateLayout() {
    const [width, previous] = [this.content.clientWidth, this.layout];
    if (!width) return;
    const minWidth = width > MAX_COMPACT_WIDTH_PX ? MIN_TILE_WIDTH_PX.regular : MIN_TILE_WIDTH_PX.compact;
    const columnCount = Math.max(Math.floor(width / minWidth), 1);
    const tileWidth = Math.floor(width / columnCount);
    const captionLines = clampNumber(
      Math.ceil(this.captionWidth / (tileWidth - CAPTION_INSET_PX)),
      1,
      MAX_CAPTION_LINES,
    );
    const detailLines = this.list?.view.kind === "label_issues" ? captionLines : 1;
    const tileHeight =
      tileWidth + CAPTION_MARGIN_PX + captionLines * LINE_HEIGHT_PX.caption + detailLines * LINE_HEIGHT_PX.detail;
    const firstVisibleIndex = Math.round(this.viewport.scrollTop / previous.tileHeight) * previous.columnCount;
    this.layout = { columnCount, tileWidth, tileHeight, viewportHeight: this.viewport.clientHeight };
    const { style } = this.content;
    style.setProperty("--tile-width", `${tileWidth}px`);
    style.setProperty("--tile-height", `${tileHeight}px`);
    style.setProperty("--caption-lines", captionLines);
    style.height = `${Math.ceil(this.tileCount / columnCount) * tileHeight}px`;
    if (columnCount !== previous.columnCount || tileHeight !== previous.tileHeight)
      this.viewport.scrollTop = Math.floor(firstVisibleIndex / columnCount) * tileHeight;
    this.render();
  }

  moveFocus(index, extendSelection = false) {
    this.focusIndex = clampNumber(index, 0, this.tileCount - 1);
    if (extendSelection) {
      this.selection = new Set(makeRange(...[this.#anchorIndex, this.focusIndex].sort((a, b) => a - b)));
    } else {
      this.#anchorIndex = this.focusIndex;
      if (this.#selectionFollowsFocus) this.selection.clear();
    }
    this.#selectionFollowsFocus = false;
    const { columnCount, tileHeight, viewportHeight } = this.layout;
    const top = Math.floor(this.focusIndex / columnCount) * tileHeight;
    const isLastLine = top + tileHeight >= Math.ceil(this.tileCount / columnCount) * tileHeight;
    const bottom = isLastLine ? this.viewport.scrollHeight : top + tileHeight; // includes the end marker
    this.viewport.scrollTop = Math.min(Math.max(this.viewport.scrollTop, bottom - viewportHeight), top);
    this.render();
  }

  /** Replaces the selection, and focuses `focusIndex` without scrolling. */
  setSelection(indices, focusIndex = this.focusIndex) {
    this.selection = new Set(indices);
    this.#selectionFollowsFocus = false;
    this.focusIndex = this.#anchorIndex = focusIndex;
    this.render();
  }

  /** Selects only `index`, as a plain click does. */
  selectOnly(index) {
    this.setSelection([index], index);
    this.#selectionFollowsFocus = true;
  }

  toggleTile(index) {
    if (this.tileCount) this.setSelection(this.selection.symmetricDifference(new Set([index])), index);
  }

  /** Toggles the focused tile. One that was just clicked stays selected, and further tiles can then be added. */
  toggleFocusedTile() {
    if (this.#selectionFollowsFocus) this.setSelection(this.selection);
    else this.toggleTile(this.focusIndex);
  }

  render() {
    if (!this.list) return;
    const { columnCount, tileWidth, tileHeight } = this.layout;
    const [firstLine, endLine] = this.#findVisibleLines();
    this.#renderedLines = String([firstLine, endLine]);
    const makeIndices = (first, end) =>
      makeRange(Math.max(first, 0) * columnCount, Math.min(end * columnCount, this.tileCount) - 1);
    // The visible lines come first, so that their thumbnails load before those of the overscan.
    const indices = new Set([...makeIndices(firstLine, endLine + 1), ...makeIndices(firstLine - 1, firstLine)]);
    for (const [index, cell] of this.#cells) {
      if (indices.has(index)) continue;
      cell.remove();
      this.#cells.delete(index);
    }
    for (const index of indices) {
      const cell = this.#cells.get(index) ?? this.#addCell(index);
      const [left, top] = [(index % columnCount) * tileWidth, Math.floor(index / columnCount) * tileHeight];
      updateElement(cell.style, { left: `${left}px`, top: `${top}px` });
      this.#updateCell(cell, index);
    }
    this.viewport.setAttribute("aria-activedescendant", `tile-${this.focusIndex}`);
    const { list } = this;
    if (this.tileCount)
      list.loadVisibleTiles([...indices, this.focusIndex]).catch((error) => list === this.list && showListError(error));
    this.dispatchEvent(new Event("render"));
  }

  /** Returns the first visible line, and the one after the last. */
  #findVisibleLines() {
    const [{ tileHeight, viewportHeight }, { scrollTop }] = [this.layout, this.viewport];
    return [Math.floor(scrollTop / tileHeight), Math.ceil((scrollTop + viewportHeight) / tileHeight)];
  }

  #addCell(index) {
    const cell = createElement(
      "div",
      { id: `tile-${index}`, role: "option" },
      createElement("div", { className: "thumbnail" }),
      createElement("p", { className: "caption" }),
      createElement("p", { className: "detail" }),
      createElement("span", { className: "checkbox" }),
    );
    cell.dataset.index = index;
    this.#cells.set(index, cell);
    this.content.append(cell);
    return cell;
  }

  #updateCell(cell, index) {
    const className = index === this.focusIndex ? "tile focused" : "tile";
    updateElement(cell, { className, ariaSelected: String(this.selection.has(index)) });
    const tile = this.list.getTile(index);
    if (!tile) return;
    const [thumbnail, captionElement, detailElement] = cell.children;
    if (!thumbnail.firstChild) thumbnail.append(createThumbnail(tile.row, PRIORITY.grid));
    const texts = describeTile(tile, this.list.view);
    updateElement(captionElement, { textContent: texts.caption, className: `caption ${texts.className}` });
    updateElement(detailElement, { textContent: texts.detail });
    updateElement(cell, { title: [tile.id, texts.caption, tile.reason].filter(Boolean).join("\n") });
  }
}

export const grid = new Grid();
