// The server's public API, called with the user's token.

/** @typedef {Record<string, any>} Row */
/** @typedef {{name: string, type: string}} Column */
/**
 * @typedef {object} Stats
 * @property {number} elapsedMs
 * @property {number} rowsRead
 * @property {number} bytesRead
 * @property {number} lazyBytesRead
 * @property {number} lazyBytesAvoided
 * @property {Record<string, number>} skippedRows
 */
/** @typedef {{columns: Column[], rows: Row[], stats: Stats}} Result */
/** @typedef {{columns: Column[], clusterBy?: string[], indexes?: {column: string, type: string}[]}} Spec */
/** @typedef {{name: string, spec: Spec}} Table */

const MAX_RESULT_BYTES = 32 << 20;

/** The token lasts as long as the tab, and is never in a URL. */
export const token = {
  get: () => sessionStorage.getItem("token"),
  /** @param {string} value */
  set: (value) => sessionStorage.setItem("token", value),
  clear: () => sessionStorage.removeItem("token"),
};

/**
 * Dispatches `unauthenticated` on the window if the server wants another token.
 * @param {string} path
 * @param {RequestInit} options
 */
export async function request(path, options) {
  const headers = new Headers(options.headers);
  if (token.get()) headers.set("Authorization", `Bearer ${token.get()}`);
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthenticated"));
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

/**
 * An integer beyond 2⁵³ becomes a `bigint`, and keeps its digits.
 * @param {string} json
 */
function parse(json) {
  /** @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
  const exact = (_, value, { source = "" } = {}) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? BigInt(source) : value;
  return JSON.parse(json, exact);
}

/** @param {Response} response */
async function* pieces(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) yield piece.value;
  } finally {
    reader?.cancel().catch(() => {});
  }
}

/**
 * @param {string} sql
 * @param {string} accept
 * @param {AbortSignal} signal
 */
export function run(sql, accept, signal) {
  return request("query", { method: "POST", body: JSON.stringify({ sql }), headers: { Accept: accept }, signal });
}

/**
 * @param {string} sql
 * @param {AbortSignal} signal Cancels the query on the server too.
 * @returns {Promise<Result>}
 */
export async function query(sql, signal) {
  let json = "";
  for await (const piece of pieces(await run(sql, "application/json", signal))) {
    json += piece;
    if (json.length > MAX_RESULT_BYTES) throw new Error("The result is over 32 MiB. Add a LIMIT, or download it.");
  }
  signal.throwIfAborted();
  return parse(json);
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<Table[]>}
 */
export async function tables(signal) {
  return (await (await request("tables", { signal })).json()).tables;
}

/**
 * Yields an empty batch once the tail has begun, and then the new rows. Ends only by throwing.
 * @param {string} table
 * @param {string} filter
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Row[]>}
 */
export async function* tail(table, filter, signal) {
  const path = `tables/${encodeURIComponent(table)}/tail?${new URLSearchParams({ filter })}`;
  const response = await request(path, { signal });
  yield [];
  let [unread, hasEnded] = ["", false];
  for await (const piece of pieces(response)) {
    const lines = (unread + piece).split("\n");
    unread = lines.pop() ?? "";
    // An empty line comes between the rows and the error that ends them.
    const end = hasEnded ? 0 : lines.indexOf("");
    hasEnded = end >= 0;
    yield (hasEnded ? lines.slice(0, end) : lines).map(parse);
    const error = hasEnded && lines.slice(end).find(Boolean);
    if (error) throw new Error(parse(error).error.message);
  }
  throw new Error("The connection broke.");
}
