// The dialog for saving a run and for sorting. It stays open until the server has accepted its fields.

import { callApi, editQueue } from "./api.js";
import { convertToPercent, formatCount, getElement } from "./common.js";
import { showDialog } from "./dialogs.js";
import { server } from "./server_state.js";

const PREVIEW_DEBOUNCE_MS = 150;
const dialog = getElement("save-dialog");
const fields = dialog.querySelector("form").elements;
let previewTimer = 0;
let latestPreviewId = 0;

function showPreview(text, hasFailed = false) {
  latestPreviewId += 1;
  Object.assign(getElement("save-preview"), { textContent: text, className: hasFailed ? "failed" : "" });
}

function readFields() {
  return {
    run_directory: fields.run.value,
    sort_directory: fields.sort.value,
    sort_mode: fields.mode.value,
    min_precision: Number(fields.precision.value) / 100,
  };
}

async function previewSort() {
  const [previewId, body] = [++latestPreviewId, readFields()];
  try {
    const { directory, deferred_count } = await callApi("preview_sort", body);
    const sortedCount = formatCount(server.counts.pool - deferred_count, "image");
    const deferredText = body.sort_mode === "all" ? "" : ` and ${formatCount(deferred_count, "image")} to _review`;
    const text = `Copies ${sortedCount} to their folders${deferredText}, under ${directory}. The originals are not changed.`;
    if (previewId === latestPreviewId) showPreview(text);
  } catch (error) {
    if (previewId === latestPreviewId) showPreview(error.message, true);
  }
}

/** `route` is "save" or "sort". */
export async function openSaveDialog(route) {
  await editQueue.waitUntilEmpty();
  const [config, isSort] = [await callApi("config"), route === "sort"];
  getElement("save-title").textContent = isSort ? "Sort into folders" : "Save as a new run";
  getElement("sort-field").hidden = getElement("precision-field").hidden = !isSort;
  getElement("run-field").hidden = isSort && config.is_saved;
  Object.assign(getElement("save-warning"), {
    hidden: !config.lost_label_count,
    textContent: `${config.table_name} has lost ${formatCount(config.lost_label_count, "label")}. Lost labels are not used. To use them, cancel and press Restore.`,
  });
  fields.run.value = config.run_directory;
  fields.sort.value = config.sort_directory;
  fields.mode.value = config.sort_mode;
  fields.precision.value = convertToPercent(config.min_precision);
  dialog.oninput = () => {
    fields.precision.disabled = !isSort || fields.mode.value === "all";
    clearTimeout(previewTimer);
    if (isSort) previewTimer = setTimeout(previewSort, PREVIEW_DEBOUNCE_MS);
    else showPreview("Your images and the run that you are reviewing are not changed.");
  };
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    clearTimeout(previewTimer);
    fields["start-save"].disabled = true;
    try {
      await editQueue.sendEdit(route, readFields());
      dialog.close();
    } catch (error) {
      showPreview(error.message, true);
    }
    fields["start-save"].disabled = false;
  };
  showPreview("");
  dialog.oninput();
  showDialog(dialog);
}
