// A list of images in a fixed order, fetched one page at a time.

import { callApi } from "./api.js";

export class ImageList {
  #pages = new Map(); // page index -> { tiles, generation, request }
  #pendingLabels = []; // a Map from row to label for each edit that the server has not acknowledged
  #visibleIndices = null; // set while `loadVisibleTiles` runs
  #generation = 0;
  #pageSize;
  #onChange;

  /** `response` is the result of the route "list". `onChange` is called whenever tiles change. */
  constructor(response, pageSize, onChange) {
    this.id = response.id;
    this.fitCount = response.fit_count;
    this.datasetVersion = response.dataset_version;
    this.imageCount = response.image_count;
    this.representativeCount = response.representative_count;
    this.initialView = response.view;
    // A cluster's view tracks its images across fits, to another cluster number or to a class.
    this.view = response.view;
    this.#pageSize = pageSize;
    this.#onChange = onChange;
  }

  /** Returns the cached tile at `index`, which may be stale, or undefined if its page has not arrived. */
  getTile(index) {
    const tile = this.#pages.get(Math.floor(index / this.#pageSize))?.tiles?.[index % this.#pageSize];
    const labels = tile && this.#pendingLabels.findLast((labels) => labels.has(tile.row));
    return labels ? { ...tile, label: labels.get(tile.row), has_label_issue: false, is_pending: true } : tile;
  }

  /** Returns the indices of those `rows` that are on cached pages. */
  findIndices(rows) {
    const rowSet = new Set(rows);
    return [...this.#pages].flatMap(([pageIndex, { tiles = [] }]) =>
      tiles.flatMap((tile, offset) => (rowSet.has(tile.row) ? [pageIndex * this.#pageSize + offset] : [])),
    );
  }

  /** Shows `labels`, a Map from row to label, as pending until `request` settles, and as saved if it succeeds. */
  async trackLabels(labels, request) {
    this.#pendingLabels.push(labels);
    this.#onChange();
    try {
      await request;
      for (const tile of [...this.#pages.values()].flatMap(({ tiles = [] }) => tiles))
        if (labels.has(tile.row)) Object.assign(tile, { label: labels.get(tile.row), has_label_issue: false });
      this.invalidatePages();
    } finally {
      this.#pendingLabels.splice(this.#pendingLabels.indexOf(labels), 1);
      this.#onChange();
    }
  }

  /** Marks all pages as stale. Their tiles stay until they are fetched again, which avoids flicker. */
  invalidatePages() {
    this.#generation += 1;
  }

  async loadTiles(indices) {
    const pageIndices = new Set(indices.map((index) => Math.floor(index / this.#pageSize)));
    await Promise.all([...pageIndices].map((pageIndex) => this.#loadPage(pageIndex)));
  }

  /** Like `loadTiles`, but calls during a load are coalesced into the last, so that scrolling queues no requests. */
  async loadVisibleTiles(indices) {
    const isLoading = Boolean(this.#visibleIndices);
    this.#visibleIndices = indices;
    if (isLoading) return;
    try {
      do await this.loadTiles((indices = this.#visibleIndices));
      while (indices !== this.#visibleIndices);
    } finally {
      this.#visibleIndices = null;
    }
  }

  #loadPage(pageIndex) {
    if (!this.#pages.has(pageIndex)) this.#pages.set(pageIndex, {});
    const page = this.#pages.get(pageIndex);
    if (page.generation !== this.#generation) {
      const generation = (page.generation = this.#generation);
      page.request = callApi("page", { list_id: this.id, page_index: pageIndex }).then(({ tiles, view }) => {
        if (generation !== this.#generation && page.tiles) return; // may predate an edit
        page.tiles = tiles;
        this.view = view;
        this.#onChange();
      });
    }
    return page.request;
  }
}
