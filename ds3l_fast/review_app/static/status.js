// Renders the server's state: the loading screen, the header, and whether edits are saved and predictions final.

import { editQueue } from "./api.js";
import { formatCount, formatNumber, formatPercent, getElement, updateElement } from "./common.js";
import { server } from "./server_state.js";

const formatProgress = ({ done, total }) => (total ? `${formatNumber(done)} of ${formatNumber(total)}` : "");

export function renderStatus() {
  const { state, config, pollError } = server;
  const title = config?.title ?? state.title ?? "";
  updateElement(document, { title: title ? `${title} · ds3l review` : "ds3l review" });
  updateElement(getElement("title"), { textContent: title });
  const errorText = pollError || state.error_message || "";
  updateElement(getElement("error-banner"), { textContent: errorText, hidden: !errorText });
  document.body.classList.toggle("loading", !config);
  document.body.classList.toggle("updating", Boolean(state.is_updating));
  if (!config) return renderLoadingScreen(state.progress);
  renderHeader();
  renderActivity();
  renderSaveStatus();
}

function renderLoadingScreen(progress) {
  updateElement(getElement("loading-description"), { textContent: progress?.description ?? "Starting" });
  updateElement(getElement("loading-count"), { textContent: progress ? formatProgress(progress) : "" });
  if (progress?.total) getElement("loading-progress").value = progress.done / progress.total;
  else getElement("loading-progress").removeAttribute("value");
}

function renderHeader() {
  const { state, counts } = server;
  const totals = `${formatCount(counts.pool, "image")}, ${formatNumber(counts.rejected)} set aside ·`;
  updateElement(getElement("totals"), { textContent: totals });
  const { expected, low, high, unknown_reason } = counts.pool_accuracy;
  const range = `${Math.round(100 * low)}–${formatPercent(high)}`;
  updateElement(getElement("accuracy"), {
    textContent: `Expected accuracy ${unknown_reason ? "unknown" : `${formatPercent(expected)} (${range})`}`,
    title: unknown_reason
      ? `Unknown, because ${unknown_reason}.`
      : "The model's own estimate of the fraction that is sorted correctly, with a 90% range. An audit measures it.",
  });
  for (const id of ["undo", "redo"]) updateElement(getElement(id), { disabled: !state[id], title: state[id] });
  for (const id of ["save-run", "sort-images"]) updateElement(getElement(id), { disabled: state.task.is_running });
}

function renderActivity() {
  const { task, progress, is_updating } = server.state;
  const activities = [
    task.is_running && `${task.message}…`,
    progress && `${progress.description} ${formatProgress(progress)}…`,
    is_updating && "Updating predictions…",
  ];
  const text = server.pollError ? "" : activities.filter(Boolean).join(" ");
  updateElement(getElement("activity"), { textContent: text, title: text });
}

export function renderSaveStatus() {
  const { state, config, pollError } = server;
  const changes = formatCount(editQueue.pendingCount, "change");
  const hasLostLabels = state.notices.some(({ actions }) => actions?.some(({ route }) => route === "restore"));
  let [textContent, className] = ["", ""];
  if (pollError)
    [textContent, className] = [editQueue.pendingCount ? `${changes} not saved yet` : "Not connected", "failed"];
  else if (editQueue.pendingCount) [textContent, className] = [`Saving ${changes}…`, "pending"];
  else if (state.undo && !state.error_message && !editQueue.hasLastEditFailed && !hasLostLabels)
    textContent = "Changes saved";
  updateElement(getElement("save-status"), {
    textContent,
    className,
    title: `Labels are written to ${config.table_name}`,
  });
}
