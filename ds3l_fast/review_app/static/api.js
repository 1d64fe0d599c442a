// Requests to the server. One that gets no response is retried, and the server applies a repeated edit only once.

const INITIAL_TIMEOUT_MS = 3000;
const RETRY_DELAY_MS = { initial: 200, max: 2000 };
const CONNECTION_MESSAGES = {
  timeout: "ds3l review is not responding. If it is paused or busy, the page continues when it responds.",
  network: "Cannot connect to ds3l review, still trying. If it was stopped, start it again and open its new address.",
  forbidden: "ds3l review was restarted. Open the new address that it printed.",
};

// Identifies this tab's undo stack. A reload keeps it; a duplicated tab, which copies sessionStorage, does not.
const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
const tabId = (isReload && sessionStorage.getItem("tab_id")) || crypto.randomUUID();
sessionStorage.setItem("tab_id", tabId);

export class ConnectionError extends Error {
  constructor(reason) {
    super(CONNECTION_MESSAGES[reason]);
    this.reason = reason;
  }
}

/** POSTs `body` to the route `name` once. Rejects with a ConnectionError, or with the server's error message. */
export async function sendRequest(name, body, timeoutMs = INITIAL_TIMEOUT_MS) {
  let response, result;
  try {
    response = await fetch(`api/${name}`, {
      method: "POST",
      body: JSON.stringify({ ...body, tab_id: tabId }),
      signal: AbortSignal.timeout(timeoutMs),
    });
    result = await response.json();
  } catch (error) {
    if (response?.status === 403) throw new ConnectionError("forbidden");
    throw new ConnectionError(["TimeoutError", "AbortError"].includes(error.name) ? "timeout" : "network");
  }
  if (!response.ok) throw new Error(result.error);
  return result;
}

/** Like `sendRequest`, but retries with exponential backoff until the server responds. */
export async function callApi(name, body = {}) {
  for (let timeoutMs = INITIAL_TIMEOUT_MS, delayMs = RETRY_DELAY_MS.initial; ;) {
    try {
      return await sendRequest(name, body, timeoutMs);
    } catch (error) {
      if (!(error instanceof ConnectionError)) throw error;
      if (error.reason === "timeout") timeoutMs *= 2;
    }
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    delayMs = Math.min(2 * delayMs, RETRY_DELAY_MS.max);
  }
}

/** Sends edits one at a time, in the order of the user's actions. Dispatches "change" when `pendingCount` changes. */
class EditQueue extends EventTarget {
  pendingCount = 0;
  hasLastEditFailed = false;
  #tail = Promise.resolve();
  #sequenceNumber = 0;

  /** Resolves to the result of the route `name`. `body` may be a promise. */
  sendEdit(name, body = {}) {
    this.#addPendingCount(1);
    const result = Promise.allSettled([this.#tail, body]).then(async () => {
      this.#sequenceNumber = Math.max(this.#sequenceNumber + 1, Date.now()); // also increases across reloads
      const sequence_number = this.#sequenceNumber;
      return callApi(name, { ...(await body), sequence_number });
    });
    this.#tail = Promise.allSettled([result]).then(([{ status }]) => {
      this.hasLastEditFailed = status === "rejected";
      this.#addPendingCount(-1);
    });
    return result;
  }

  waitUntilEmpty() {
    return this.#tail;
  }

  #addPendingCount(offset) {
    this.pendingCount += offset;
    this.dispatchEvent(new Event("change"));
  }
}

export const editQueue = new EditQueue();
addEventListener("beforeunload", (event) => editQueue.pendingCount && event.preventDefault());
