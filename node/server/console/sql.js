// The SQL screen. A link fills the editor, and never runs its statement.

import { query, run } from "./api.js";
import { fill, h, reportIn, select } from "./dom.js";
import { count } from "./format.js";
import { resultChart, resultTable } from "./results.js";
import { why } from "./why.js";

const MAX_HISTORY = 50;
const MAX_REMEMBERED_LENGTH = 20_000;
/** A download runs the statement again, so only a query may be downloaded. */
const QUERY = /^(\s|--.*\n|\()*(select|with|values|from|table|show|describe)\b/i;

/** @returns {string[]} */
const remembered = () => JSON.parse(localStorage.getItem("history") ?? "[]");

/** @param {string} statement */
function remember(statement) {
  if (statement.length > MAX_REMEMBERED_LENGTH) return;
  localStorage.setItem("history", JSON.stringify([...new Set([statement, ...remembered()])].slice(0, MAX_HISTORY)));
}

/**
 * The part of `statement` that an error's message is about, if it tells.
 * @param {string} statement
 * @param {string} message
 * @returns {[number, number]?}
 */
function placeOf(statement, message) {
  const [, line, column] = (/Line: (\d+), Column: (\d+)/.exec(message) ?? []).map(Number);
  if (line) {
    const lines = statement.split("\n");
    const before = [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column - 1).join("")].join("\n");
    return [before.length, before.length + (/^(\w+|.)/u.exec(statement.slice(before.length))?.[0].length ?? 0)];
  }
  if (message.includes("found: EOF")) return [statement.trimEnd().search(/\S+$/), statement.trimEnd().length];
  const name = /there is no (?:function |\w+ ")([^"(]+)/.exec(message)?.[1].replace(/[^\p{L}\p{N}_]/gu, ".");
  const found = name && new RegExp(`(?<![\\p{L}\\p{N}_'])${name}(?![\\p{L}\\p{N}_])`, "iu").exec(statement);
  return found ? [found.index, found.index + found[0].length] : null;
}

/**
 * @param {string} statement
 * @param {AbortSignal} signal
 */
async function download(statement, signal) {
  const href = URL.createObjectURL(await (await run(statement, "text/csv", signal)).blob());
  h("a", { href, download: "result.csv" }).click();
  URL.revokeObjectURL(href);
}

/** @param {import("./api.js").Result} result */
function shown(result) {
  const body = h("div", {}, resultTable(result));
  /** @param {string} kind */
  const choose = (kind) => fill(body, kind ? resultChart(result) : resultTable(result));
  const rows = `${count(result.rows.length)} ${result.rows.length === 1 ? "row" : "rows"} `;
  const title = h("h2", {}, rows, h("span", { class: "muted" }, `in ${result.stats.elapsedMs.toFixed(1)} ms`));
  const head = h(
    "div",
    { class: "bar" },
    title,
    select(
      "Show as",
      [
        ["", "Table"],
        ["chart", "Chart"],
      ],
      "",
      choose,
    ),
  );
  return h("div", { class: "columns" }, h("section", { class: "card" }, head, body), why(result.stats));
}

/** @param {import("./main.js").View} view */
export async function sql({ state, signal }) {
  const [output, past] = [h("div"), h("span", { class: "history" })];
  /** @type {AbortController?} */
  let running = null;
  signal.addEventListener("abort", () => running?.abort());

  /** @param {(statement: string, signal: AbortSignal) => Promise<void>} work */
  const start = async (work) => {
    const statement = editor.value;
    if (running || !statement.trim()) return;
    running = new AbortController();
    [runButton.disabled, cancel.disabled] = [true, false];
    remember(statement);
    listHistory();
    history.replaceState(null, "", `#sql?${new URLSearchParams({ q: statement })}`);
    await work(statement, running.signal).catch((error) => fail(statement, error));
    [running, runButton.disabled, cancel.disabled] = [null, false, true];
  };
  /** @type {(statement: string, error: Error) => void} */
  const fail = (statement, error) => {
    if (error.name === "AbortError") return fill(output, h("p", { role: "status" }, "Cancelled."));
    reportIn(output)(error);
    const [from, to] = placeOf(statement, error.message) ?? [];
    if (from === undefined || to === undefined) return;
    const [before, after] = [statement.slice(0, from).split("\n").at(-1), statement.slice(to).split("\n")[0]];
    output.append(h("pre", {}, before, h("mark", {}, statement.slice(from, to)), after));
    editor.focus();
    editor.setSelectionRange(from, to);
  };
  const execute = () =>
    start(async (statement, cancelled) => {
      fill(output, h("p", { role: "status" }, "Running…"));
      fill(output, shown(await query(statement, cancelled)));
    });
  const save = () =>
    start(async (statement, cancelled) => {
      if (!QUERY.test(statement)) throw new Error("Only a query can be downloaded.");
      await download(statement, cancelled);
    });
  const listHistory = () => {
    /** @type {[string, string][]} */
    const options = remembered().map((statement) => [statement, statement.replace(/\s+/g, " ").slice(0, 100)]);
    fill(
      past,
      select("History", [["", "History"], ...options], "", (statement) => (editor.value = statement || editor.value)),
    );
  };

  const editor = h("textarea", {
    "aria-label": "SQL",
    rows: 7,
    spellcheck: "false",
    placeholder: "SELECT * FROM system.tables",
    keydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && execute(),
  });
  editor.value = state.get("q") ?? remembered()[0] ?? "";
  const runButton = h("button", { class: "primary", title: "Ctrl+Enter", click: execute }, "Run");
  const cancel = h("button", { disabled: true, click: () => running?.abort() }, "Cancel");
  listHistory();
  const actions = h("div", { class: "bar" }, runButton, cancel, h("button", { click: save }, "Download CSV"), past);
  return h("div", { class: "stack" }, editor, actions, output);
}
