// The latest state of the server, which is polled.

import { ConnectionError, sendRequest } from "./api.js";

const POLL_INTERVAL_MS = { busy: 250, idle: 1000 };

/** Dispatches "change" after each poll, and "reconnect" after the first successful one that follows a failure. */
class ServerState extends EventTarget {
  state = { is_ready: false, version: "", task: {} };
  counts = null;
  config = null; // set once the server is ready
  pollError = ""; // why `state` may be out of date
  #failureCount = 0;
  #timer = 0;
  #isPolling = false;
  #shouldRepeat = false;

  /** Polls now or, if a request is in flight, as soon as it ends. */
  async pollState() {
    clearTimeout(this.#timer);
    this.#shouldRepeat = this.#isPolling;
    if (this.#isPolling) return;
    this.#isPolling = true;
    await this.#fetchState();
    this.#isPolling = false;
    const { is_updating, task, progress } = this.state;
    const isBusy = is_updating || task?.is_running || progress || !this.config || this.#failureCount === 1;
    const intervalMs = isBusy && !this.pollError ? POLL_INTERVAL_MS.busy : POLL_INTERVAL_MS.idle;
    this.#timer = setTimeout(() => this.pollState(), this.#shouldRepeat ? 0 : intervalMs);
    this.dispatchEvent(new Event("change"));
  }

  async #fetchState() {
    try {
      const state = await sendRequest("state", { version: this.state.version ?? "" });
      if (state.is_ready !== false) this.config ??= await sendRequest("config", {});
      [this.state, this.counts] = [state, state.counts ?? this.counts];
      if (this.#failureCount) this.dispatchEvent(new Event("reconnect"));
      [this.#failureCount, this.pollError] = [0, ""];
    } catch (error) {
      this.#failureCount += 1;
      const isSingleDroppedRequest =
        error instanceof ConnectionError && error.reason === "network" && this.#failureCount === 1;
      if (!isSingleDroppedRequest) this.pollError = error.message;
    }
  }
}

export const server = new ServerState();
