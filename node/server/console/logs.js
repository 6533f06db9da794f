// The logs screen: a search, its histogram, and its rows, newest first or live.

import { query, tables, tail } from "./api.js";
import { barChart } from "./chart.js";
import { card, fill, h, reportIn, select } from "./dom.js";
import { count, identifier, literal, moment } from "./format.js";
import { logRow } from "./log-rows.js";
import { LEVEL_CLASSES, allOf, conditionsOfWords, levelClass, logTable } from "./search.js";
import { firstRow } from "./tables.js";

/** @typedef {import("./api.js").Row} Row */
/** @typedef {import("./main.js").View} View */
/** @typedef {import("./search.js").LogTable} LogTable */
/** @typedef {{table: LogTable, view: View, conditions: string[], show: (row: Row) => Node}} Search */

const [SECOND, MINUTE, HOUR, DAY] = [1e3, 6e4, 36e5, 864e5];
/** @type {[string, string, number][]} */
const RANGES = [
  ["15m", "Last 15 minutes", 15 * MINUTE],
  ["1h", "Last hour", HOUR],
  ["1d", "Last day", DAY],
  ["7d", "Last 7 days", 7 * DAY],
  ["30d", "Last 30 days", 30 * DAY],
  ["all", "All time", Infinity],
];
const BAR_WIDTHS = [
  1,
  10,
  100,
  SECOND,
  5 * SECOND,
  15 * SECOND,
  MINUTE,
  5 * MINUTE,
  15 * MINUTE,
  HOUR,
  3 * HOUR,
  12 * HOUR,
];
const MAX_BARS = 120;
const PAGE_ROWS = 100;
/** The most rows on the page at once. */
const MAX_ROWS = 5000;
const MAX_LIVE_ROWS = 1000;

/** @param {number} time */
const iso = (time) => new Date(time).toISOString();

/** @param {View} view */
export async function logs(view) {
  const { state, go } = view;
  const stored = await tables(view.signal);
  const all = stored.flatMap((table) => logTable(table) ?? []);
  if (!stored.length) return firstRow();
  const table = state.has("table") ? all.find(({ name }) => name === state.get("table")) : all[0];
  if (!table) throw new Error(`There is no table ${state.get("table") ?? ""} with a timestamp column.`);
  // A link must name its table, since the first one can change.
  state.set("table", table.name);
  history.replaceState(null, "", `#logs?${state}`);

  const [typed, filters, isSql, isLive] = [
    state.get("q") ?? "",
    state.getAll("f"),
    state.has("sql"),
    state.has("live"),
  ];
  const placeholder = isSql ? "level = 'error' AND attributes.user.id = 42" : 'disk  "out of memory"  conn*  -debug';
  const input = h("input", { type: "search", "aria-label": "Search", value: typed, placeholder, spellcheck: "false" });
  /** @type {View["go"]} */
  const change = (changes) => go({ q: input.value, ...changes });
  /** @type {[string, string][]} */
  const ranges = RANGES.map(([key, name]) => [key, name]);
  if (state.has("from")) ranges.unshift(["", "Chosen range"]);
  const range = state.has("from") ? "" : (state.get("range") ?? "1h");
  const form = h(
    "form",
    { class: "bar", submit: (event) => (event.preventDefault(), change({})) },
    select(
      "Table",
      all.map(({ name }) => [name, name]),
      table.name,
      (name) => change({ table: name, f: "" }),
    ),
    select(
      "Search with",
      [
        ["", "Words"],
        ["1", "SQL"],
      ],
      isSql ? "1" : "",
      (sql) => go({ sql, q: "" }),
    ),
    input,
    !isLive && select("Time range", ranges, range, (key) => change({ range: key, from: "", to: "" })),
    h("button", { class: "primary" }, "Search"),
    h(
      "button",
      {
        type: "button",
        "aria-label": "Live",
        "aria-pressed": String(isLive),
        click: () => change({ live: isLive ? "" : "1" }),
      },
      "Live",
    ),
  );
  const chips = filters.map((filter) => {
    const click = () => change({ f: filters.filter((other) => other !== filter) });
    return h("button", { class: "chip", title: "Remove this filter", click }, filter, " ×");
  });

  const results = h("div", { class: "stack" });
  const start = async () => {
    const conditions = [...(isSql ? [typed.trim()].filter(Boolean) : conditionsOfWords(table, typed)), ...filters];
    /** @param {Row} row */
    const show = (row) => logRow(table, row, (filter) => change({ f: [...new Set([...filters, filter])] }));
    await (isLive ? follow : browse)({ table, view, conditions, show }, results);
  };
  start().catch(reportIn(results));
  return h("div", { class: "stack" }, form, chips.length > 0 && h("div", { class: "bar" }, ...chips), results);
}

/**
 * The first millisecond of the time range, and the one after its last.
 * @param {Search} search
 */
async function timeRange({ table, view: { state, signal } }) {
  if (state.has("from")) {
    const ends = ["from", "to"].map((key) => Date.parse(state.get(key) ?? ""));
    if (ends[0] < ends[1]) return ends;
    throw new Error("The link's time range is not valid.");
  }
  const [length, now] = [RANGES.find(([key]) => key === state.get("range"))?.[2] ?? HOUR, Date.now()];
  // The margin is for a browser whose clock is behind.
  if (length < Infinity) return [now - length, now + MINUTE];
  const time = identifier(table.time);
  const [ends] = (await query(`SELECT min(${time}) AS a, max(${time}) AS z FROM ${identifier(table.name)}`, signal))
    .rows;
  return ends.a ? [Date.parse(ends.a), Date.parse(ends.z) + 1] : [now - HOUR, now];
}

/**
 * @param {Search} search
 * @param {Element} place
 */
async function browse(search, place) {
  const [from, to] = await timeRange(search);
  const time = identifier(search.table.time);
  const where = allOf([`${time} >= ${literal(iso(from))} AND ${time} < ${literal(iso(to))}`, ...search.conditions]);
  const source = `FROM ${identifier(search.table.name)} WHERE ${where}`;
  const [chart, list] = [h("div", { class: "card histogram" }), h("div", { class: "lines" })];
  const end = h("div", { class: "end", role: "status" }, "Searching…");
  fill(place, chart, h("section", { class: "card flush", "aria-label": "Rows" }, list, end));
  await Promise.all([
    histogram(search, source, from, to).then((it) => fill(chart, ...it)),
    scroll(search, source, list, end),
  ]);
}

/**
 * @param {Search} search
 * @param {string} source
 * @param {number} from
 * @param {number} to
 */
async function histogram({ table, view }, source, from, to) {
  const width = BAR_WIDTHS.find((it) => (to - from) / it <= MAX_BARS) ?? Math.ceil((to - from) / MAX_BARS / DAY) * DAY;
  const first = Math.floor(from / width) * width;
  const starts = Array.from({ length: Math.ceil((to - first) / width) }, (_, bar) => first + bar * width);
  const bin = `date_bin(INTERVAL '${width} milliseconds', ${identifier(table.time)}, TIMESTAMPTZ ${literal(iso(first))})`;
  const level = table.level ? `${identifier(table.level)} AS level, ` : "";
  const { rows, stats } = await query(
    `SELECT ${bin} AS start, ${level}count(*) AS n ${source} GROUP BY 1${level && ", 2"}`,
    view.signal,
  );
  const series = LEVEL_CLASSES.map((name) => ({
    name: level ? name : "rows",
    color: name,
    values: starts.map(() => 0),
  }));
  for (const row of rows) {
    series[LEVEL_CLASSES.indexOf(levelClass(row.level))].values[(Date.parse(row.start) - first) / width] += row.n;
  }
  /** @type {(from: number, to: number) => void} */
  const zoom = (start, end) => view.go({ from: iso(start), to: iso(end), range: "" });
  const total = rows.reduce((sum, row) => sum + row.n, 0);
  const head = h(
    "div",
    { class: "bar" },
    h(
      "h2",
      {},
      `${count(total)} ${total === 1 ? "row" : "rows"} `,
      h("span", { class: "muted" }, `in ${Math.ceil(stats.elapsedMs)} ms · UTC`),
    ),
    view.state.has("from") &&
      h("button", { class: "quiet", click: () => zoom(2 * from - to, 2 * to - from) }, "Zoom out"),
  );
  const labels = starts.map((start) => moment(start).slice(0, width < SECOND ? undefined : -4));
  const present = series.filter(({ values }) => values.some(Boolean));
  return [head, barChart("Rows over time", labels, present, (one, last) => zoom(starts[one], starts[last] + width))];
}

/**
 * Adds a page of rows to `list` whenever `end` comes into sight.
 * @param {Search} search
 * @param {string} source
 * @param {Element} list
 * @param {Element} end
 */
async function scroll({ table, view: { signal }, show }, source, list, end) {
  const time = identifier(table.time);
  let older = "true";
  const addPage = async () => {
    let { rows } = await query(`SELECT * ${source} AND ${older} ORDER BY ${time} DESC LIMIT ${PAGE_ROWS + 1}`, signal);
    // Rows of one time have no order among themselves, so a page never ends within them.
    const cut = rows[PAGE_ROWS]?.[table.time];
    if (cut && rows[0][table.time] === cut) {
      ({ rows } = await query(`SELECT * ${source} AND ${time} = ${literal(cut)} LIMIT ${MAX_ROWS}`, signal));
      older = `${time} < ${literal(cut)}`;
    } else if (cut) {
      rows = rows.filter((row) => row[table.time] !== cut);
      older = `${time} <= ${literal(cut)}`;
    }
    list.append(...rows.map(show));
    if (list.childElementCount >= MAX_ROWS) fill(end, "These are the newest rows. Narrow the search to see others.");
    else if (cut) sight.observe(end);
    else fill(end, list.childElementCount ? "No more rows in this range." : "No rows match in this range.");
  };
  /** @type {IntersectionObserverCallback} */
  const onSight = (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    sight.disconnect();
    addPage().catch(reportIn(end));
  };
  const sight = new IntersectionObserver(onSight, { rootMargin: "600px" });
  signal.addEventListener("abort", () => sight.disconnect());
  await addPage();
}

/**
 * @param {Search} search
 * @param {Element} place
 */
async function follow({ table, view, conditions, show }, place) {
  const [list, status] = [h("div", { class: "lines" }), h("div", { role: "status" }, "Connecting…")];
  fill(place, card("Live", status), h("section", { class: "card flush", "aria-label": "Rows" }, list));
  let total = 0;
  try {
    for await (const rows of tail(table.name, allOf(conditions), view.signal)) {
      total += rows.length;
      rows.sort((one, other) => Date.parse(one[table.time]) - Date.parse(other[table.time]));
      list.prepend(...rows.slice(-MAX_LIVE_ROWS).reverse().map(show));
      while (list.childElementCount > MAX_LIVE_ROWS) list.lastChild?.remove();
      const kept = total > MAX_LIVE_ROWS ? ` The last ${count(MAX_LIVE_ROWS)} are shown.` : "";
      fill(status, h("i", { class: "pulse" }), total ? `${count(total)} new so far.${kept}` : "Waiting for new rows.");
    }
  } catch (error) {
    if (!view.signal.aborted)
      reportIn(status)(new Error(`The tail has ended: ${/** @type {Error} */ (error).message}`));
  }
}
