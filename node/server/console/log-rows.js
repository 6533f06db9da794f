// One row of logs: its line, its fields, and the lines around it.

import { query } from "./api.js";
import { fill, h, reportIn } from "./dom.js";
import { identifier, literal, moment, text } from "./format.js";
import { allOf, conditionOfField, levelClass } from "./search.js";

/** @typedef {import("./api.js").Row} Row */
/** @typedef {import("./search.js").LogTable} LogTable */

const LINES_AROUND = 15;
const MAX_LINE_LENGTH = 1000;

/**
 * @param {LogTable} table
 * @param {Row} row
 */
function cells({ time, level, service, message }, row) {
  return [
    h("time", {}, row[time] && moment(row[time])),
    level && h("span", { class: `level ${levelClass(row[level])}` }, row[level]),
    service && h("span", { class: "service" }, row[service]),
    h("span", { class: "message" }, text((message && row[message]) ?? row).slice(0, MAX_LINE_LENGTH)),
  ];
}

/**
 * The scalars and arrays within `value`, each with its path.
 * @param {string[]} path
 * @param {any} value
 * @returns {[string[], any][]}
 */
function leaves(path, value) {
  const members = value && typeof value === "object" && !Array.isArray(value) ? Object.entries(value) : [];
  return members.length ? members.flatMap(([key, member]) => leaves([...path, key], member)) : [[path, value]];
}

/**
 * @param {LogTable} table
 * @param {Row} row
 * @param {(condition: string) => void} narrow
 */
function fields(table, row, narrow) {
  /** @type {[string[], any][]} */
  const all = Object.entries(row).flatMap(([name, value]) =>
    table.types.get(name) === "json" ? leaves([name], value) : [[[name], value]],
  );
  return all.flatMap(([path, value]) => {
    const name = path.join(".");
    const isScalar =
      value === null || (typeof value !== "object" && (path.length > 1 || table.types.get(name) !== "json"));
    /** @type {(sign: string, verb: string, suffix: string) => Node} */
    const button = (sign, verb, suffix) => {
      const condition = conditionOfField(table, path, value);
      const click = () => narrow(suffix ? `(${condition})${suffix}` : condition);
      return h("button", { class: "tiny", "aria-label": `${verb} ${name}`, title: `${verb} this value`, click }, sign);
    };
    const buttons = isScalar ? [button("+", "Filter by", ""), button("−", "Exclude", " IS NOT TRUE")] : [];
    const shown = h("span", { class: value === null && "muted" }, text(value));
    return [h("dt", {}, name), h("dd", {}, h("span", { class: "actions" }, ...buttons), shown)];
  });
}

/**
 * Shows the rows before and after `row`, of the same service and without the search's conditions.
 * @param {LogTable} table
 * @param {Row} row
 */
async function showAround(table, row) {
  const [lines, closing] = [h("div", { class: "lines" }), new AbortController()];
  const close = () => {
    closing.abort();
    dialog.remove();
  };
  const head = h(
    "div",
    { class: "bar" },
    h("h2", {}, "Lines around"),
    h("button", { click: () => dialog.close() }, "Close"),
  );
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": "Lines around", close }, head, lines);
  document.querySelector("main")?.append(dialog);
  dialog.showModal();

  const [time, source] = [
    identifier(table.time),
    table.service ? [conditionOfField(table, [table.service], row[table.service])] : [],
  ];
  /** @type {(comparison: string, order: string) => Promise<Row[]>} */
  const side = async (comparison, order) => {
    const where = allOf([`${time} ${comparison} ${literal(row[table.time])}`, ...source]);
    const sql = `SELECT * FROM ${identifier(table.name)} WHERE ${where} ORDER BY ${time} ${order} LIMIT ${LINES_AROUND}`;
    return (await query(sql, closing.signal)).rows;
  };
  try {
    const [earlier, later] = await Promise.all([side("<", "DESC"), side(">=", "ASC")]);
    const own = later.findIndex((other) => text(other) === text(row));
    const all = [...later.filter((_, at) => at !== own).reverse(), row, ...earlier];
    fill(lines, ...all.map((it) => h("div", { class: it === row ? "line chosen" : "line" }, ...cells(table, it))));
    lines.querySelector(".chosen")?.scrollIntoView({ block: "center" });
  } catch (error) {
    reportIn(lines)(/** @type {Error} */ (error));
  }
}

/**
 * @param {LogTable} table
 * @param {Row} row
 * @param {(condition: string) => void} narrow Adds a condition to the search.
 */
export function logRow(table, row, narrow) {
  const toggle = () => {
    if (details.childElementCount > 1) return;
    const around = row[table.time] && h("button", { click: () => showAround(table, row) }, "Lines around");
    details.append(h("div", { class: "fields" }, h("dl", {}, ...fields(table, row, narrow)), around));
  };
  const details = h("details", { toggle }, h("summary", { class: "line" }, ...cells(table, row)));
  return details;
}
