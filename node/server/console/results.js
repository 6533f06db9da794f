// A query's result, as a table or a chart.

import { barChart } from "./chart.js";
import { h, table } from "./dom.js";
import { count, text } from "./format.js";

/** @typedef {import("./api.js").Result} Result */

const MAX_ROWS = 1000;
const MAX_SERIES = 5;

/** @param {import("./api.js").Column} column */
const isNumeric = ({ type }) => /^(u?int\d|float|decimal)/.test(type);

/** @param {Result} result */
function cutNote({ rows }) {
  return rows.length > MAX_ROWS && h("p", { class: "muted" }, `The first ${count(MAX_ROWS)} rows are shown.`);
}

/** @param {Result} result */
export function resultTable(result) {
  const { columns, rows } = result;
  const cells = rows
    .slice(0, MAX_ROWS)
    .map((row) =>
      columns.map(({ name }) => (row[name] === null ? h("span", { class: "muted" }, "NULL") : text(row[name]))),
    );
  const numeric = columns.flatMap((column, at) => (isNumeric(column) ? [at] : []));
  return h(
    "div",
    { class: "result" },
    table(
      "Result",
      columns.map(({ name }) => name),
      cells,
      numeric,
    ),
    cutNote(result),
  );
}

/**
 * The first column labels the bars, and each later one of numbers is a series.
 * @param {Result} result
 */
export function resultChart(result) {
  const [[label, ...others], rows] = [result.columns, result.rows.slice(0, MAX_ROWS)];
  const series = others
    .filter(isNumeric)
    .slice(0, MAX_SERIES)
    .map(({ name }, at) => ({
      name,
      color: `series-${at}`,
      values: rows.map((row) => Number(row[name])).map((value) => (Number.isFinite(value) ? value : 0)),
    }));
  if (!series.length || !rows.length) {
    return h("p", { class: "muted" }, "A chart needs rows with a label first, and numbers after it.");
  }
  const chart = barChart(
    "Chart of the result",
    rows.map((row) => text(row[label.name])),
    series,
  );
  return h("div", { class: "tall" }, chart, cutNote(result));
}
