// A large view of the focused image. While it is open, commands apply to that image and ignore the selection.

import { describeTile } from "./captions.js";
import { getElement, reconcileChildren, updateElement } from "./common.js";
import { grid } from "./grid.js";
import { PRIORITY, createThumbnail } from "./thumbnails.js";

class Lightbox {
  isOpen = false;

  setOpen(isOpen) {
    this.isOpen = isOpen;
    grid.render();
  }

  render() {
    const { list, focusIndex, tileCount } = grid;
    this.isOpen &&= tileCount > 0;
    updateElement(getElement("lightbox"), { hidden: !this.isOpen });
    const tile = this.isOpen && list.getTile(focusIndex);
    const images = tile ? [{ key: `${list.datasetVersion}/${tile.row}` }] : [];
    reconcileChildren(getElement("lightbox-image"), images, () =>
      createThumbnail(tile.row, PRIORITY.foreground, "large"),
    );
    if (!tile) return;
    const { caption, className, detail } = describeTile({ ...tile, id: "" }, list.view);
    updateElement(getElement("lightbox-caption"), { textContent: caption, className: `caption ${className}` });
    updateElement(getElement("lightbox-detail"), {
      textContent: [detail, tile.id, tile.reason].filter(Boolean).join(" · "),
    });
    updateElement(getElement("show-previous"), { disabled: focusIndex === 0 });
    updateElement(getElement("show-next"), { disabled: focusIndex === tileCount - 1 });
  }
}

export const lightbox = new Lightbox();

/** Returns the list indices that a command applies to: the enlarged tile, or the selection, or the focused tile. */
export function getTargetIndices() {
  if (grid.selection.size && !lightbox.isOpen) return [...grid.selection].sort((a, b) => a - b);
  return grid.tileCount ? [grid.focusIndex] : [];
}

/** Returns how many images a click on a class labels. With 0, the click opens that class. */
export const countClickTargets = () => (lightbox.isOpen ? 1 : grid.selection.size);
