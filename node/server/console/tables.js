// The tables screen: sizes, streams, backlog, rejected rows, and the queries that run.

import { query, request } from "./api.js";
import { card, fill, h, reportIn, table } from "./dom.js";
import { bytes, count, identifier, literal, moment, text } from "./format.js";

/** @typedef {import("./api.js").Row} Row */

const REFRESH_MS = 2000;
const RUNNING = "SELECT id, caller, started_at, sql FROM system.queries WHERE state = 'running' ORDER BY started_at";

/** What the console shows while there is no table. */
export function firstRow() {
  const base = new URL(".", location.href).href;
  const command = `curl ${base}v1/elastic/logs/_bulk --data-binary '{"index": {}}\n{"level": "info", "message": "hello"}'`;
  const welcome = card(
    "Send your first row",
    h("p", {}, "There is no table yet. The first write creates one:"),
    h("pre", {}, command),
    h("p", {}, "Or point an OpenTelemetry SDK here:"),
    h("pre", {}, `export OTEL_EXPORTER_OTLP_ENDPOINT=${base}v1/otlp`),
    h("p", { class: "muted" }, "If the server has tokens, also send the header Authorization: Bearer TOKEN."),
    h("button", { class: "primary", click: () => location.reload() }, "Look again"),
  );
  return h("div", { class: "narrow" }, welcome);
}

/** @param {import("./main.js").View} view */
export async function tables({ state, signal }) {
  const { rows } = await query("SELECT * FROM system.tables ORDER BY name", signal);
  if (!rows.length) return firstRow();
  const byName = new Map(rows.map((row) => [row.name, row]));
  const chosen = byName.get(state.get("table")) ?? rows[0];
  const lines = rows.map((row) => {
    const link = h("a", { href: `#tables?table=${row.name}`, "aria-current": row === chosen && "true" }, row.name);
    if (row.error) return [link, h("span", { class: "failure" }, row.error)];
    const rejected = byName.get(`${row.name}_rejected`)?.rows ?? 0;
    return [
      link,
      count(row.rows),
      count(row.files),
      bytes(row.file_bytes),
      count(row.log_rows),
      bytes(row.log_bytes),
      count(rejected),
    ];
  });
  const headings = ["Name", "Rows", "Files", "Size", "Backlog rows", "Backlog size", "Rejected"];
  const [details, running] = [h("div"), h("div")];
  describe(chosen.name, byName.has(`${chosen.name}_rejected`), signal).then(
    (it) => fill(details, it),
    reportIn(details),
  );
  watchQueries(running, signal).catch(reportIn(running));
  const list = card("Tables", table("Tables", headings, lines, [1, 2, 3, 4, 5, 6]));
  return h("div", { class: "stack" }, list, details, card("Running queries", running));
}

/**
 * @param {string} name
 * @param {boolean} hasRejected
 * @param {AbortSignal} signal
 */
async function describe(name, hasRejected, signal) {
  /** @param {string} sql */
  const rows = async (sql) => (await query(sql, signal)).rows;
  const own = `WHERE table_name = ${literal(name)}`;
  const [columns, streams, rejected] = await Promise.all([
    rows(`SELECT * FROM system.columns ${own} ORDER BY position`),
    rows(`SELECT * FROM system.streams ${own} ORDER BY name LIMIT 200`),
    hasRejected ? rows(`SELECT * FROM ${identifier(`${name}_rejected`)} ORDER BY 1 DESC LIMIT 10`) : [],
  ]);
  /** @type {(title: string, headings: string[], lines: string[][], numeric: number[]) => Node} */
  const part = (title, headings, lines, numeric) =>
    card(
      `${title} of ${name}`,
      lines.length ? table(title, headings, lines, numeric) : h("p", { class: "muted" }, "None."),
    );
  const columnLines = columns.map((it) => [
    it.name,
    `${it.type}${it.nullable ? "" : " not null"}`,
    bytes(it.stored_bytes),
  ]);
  const streamLines = streams.map((it) => [it.name, it.type, it.state, count(it.next_offset)]);
  const rejectedLines = rejected.map((it) =>
    [it.at, it.column ?? "", it.reason, it.raw].map((cell) => text(cell ?? "").slice(0, 300)),
  );
  const halves = h(
    "div",
    { class: "columns even" },
    part("Columns", ["Name", "Type", "Size"], columnLines, [2]),
    part("Streams", ["Name", "Type", "State", "Next offset"], streamLines, [3]),
  );
  return h(
    "div",
    { class: "stack" },
    halves,
    part("Last rejected rows", ["At", "Column", "Reason", "Row"], rejectedLines, []),
  );
}

/**
 * @param {Element} place
 * @param {AbortSignal} signal
 */
async function watchQueries(place, signal) {
  /** @param {Row} row */
  const line = (row) => {
    const click = () => request(`queries/${row.id}`, { method: "DELETE" }).catch(reportIn(place));
    return [moment(row.started_at), row.caller, row.sql, h("button", { click }, "Kill")];
  };
  let drawn;
  while (!signal.aborted) {
    const rows = (await query(RUNNING, signal)).rows.filter((row) => row.sql !== RUNNING);
    // Drawing the same rows again would take the focus off a button.
    if (drawn !== text(rows)) {
      const list = table("Running", ["Started", "Caller", "SQL", ""], rows.map(line));
      fill(place, rows.length ? list : h("p", { class: "muted" }, "None."));
    }
    drawn = text(rows);
    do await new Promise((resume) => setTimeout(resume, REFRESH_MS));
    while (document.hidden && !signal.aborted);
  }
}
