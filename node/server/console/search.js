// Turns what the user typed and clicked on the logs screen into SQL.

import { identifier, literal } from "./format.js";

/**
 * The columns of a table that the logs screen gives a role.
 * @typedef {{name: string, time: string, message?: string, level?: string, service?: string, types: Map<string, string>}} LogTable
 */

/**
 * `null` for a table without a timestamp.
 * @param {import("./api.js").Table} table
 * @returns {LogTable?}
 */
export function logTable({ name, spec }) {
  /** @param {string} type */
  const ofType = (type) => spec.columns.filter((column) => column.type === type).map((column) => column.name);
  /** @type {(columns: string[], wanted: string[]) => string | undefined} */
  const first = (columns, wanted) =>
    wanted.flatMap((it) => columns.filter((column) => column.toLowerCase() === it.toLowerCase()))[0];
  const [times, texts] = [ofType("timestamp"), ofType("string")];
  const indexed = (spec.indexes ?? []).filter((index) => index.type === "text").map((index) => index.column);
  const time = first(times, [...(spec.clusterBy ?? []), ...times]);
  const message = first(texts, [...indexed, "message", "msg", "body", "line", "log", "raw", ...texts.slice(-1)]);
  const [level, service] = [first(texts, ["level", "severity"]), first(texts, ["service", "app", "host"])];
  const types = new Map(spec.columns.map((column) => [column.name, column.type]));
  return time ? { name, time, message, level, service, types } : null;
}

/**
 * A condition for each word, `"phrase"`, `prefix*` and `-excluded` one of those.
 * @param {LogTable} table
 * @param {string} words
 */
export function conditionsOfWords({ message }, words) {
  return [...words.matchAll(/(-?)(?:"([^"]*)"?|(\S+))/g)].map(([, minus, phrase, word]) => {
    if (!message) throw new Error("This table has no text to search. Type a condition in SQL instead.");
    const prefix = /^([\p{L}\p{N}]+)\*$/u.exec(word ?? "")?.[1];
    const [test, wanted] = prefix ? ["has_token_prefix", prefix] : ["has_phrase", phrase ?? word];
    if (!/[\p{L}\p{N}]/u.test(wanted)) throw new Error(`Only letters and digits are searched, and ${wanted} has none.`);
    return `${test}(${identifier(message)}, ${literal(wanted)})${minus && " IS NOT TRUE"}`;
  });
}

/**
 * @param {LogTable} table
 * @param {string[]} path A column, and then keys into its JSON.
 * @param {string | number | bigint | boolean | null} value
 */
export function conditionOfField({ types }, [column, ...keys], value) {
  const [type, given] = [value === null ? "" : types.get(column), literal(String(value))];
  if (type === "float32") return `${identifier(column)} = ${given}::real`;
  if (type === "bytes") return `${identifier(column)} = decode(${given}, 'base64')`;
  if (typeof value !== "string" && value !== null) return `${[column, ...keys].map(identifier).join(".")} = ${value}`;
  const steps = keys.map((key, at) => ` ${at === keys.length - 1 ? "->>" : "->"} ${literal(key)}`).join("");
  const field = steps ? `(${identifier(column)}${steps})` : identifier(column);
  return value === null ? `${field} IS NULL` : `${field} = ${literal(value)}`;
}

/**
 * The line breaks keep a comment in one condition from swallowing the next.
 * @param {string[]} conditions
 */
export function allOf(conditions) {
  return conditions.map((condition) => `(${condition}\n)`).join(" AND ") || "true";
}

/** @type {[string, RegExp][]} */
const LEVELS = [
  ["error", /^(err|fatal|crit|alert|emerg|panic|severe)/i],
  ["warn", /^warn/i],
  ["info", /^(info|notice)/i],
];
export const LEVEL_CLASSES = [...LEVELS.map(([name]) => name), "other"];

/** @param {unknown} level */
export function levelClass(level) {
  return LEVELS.find(([, spelling]) => spelling.test(String(level)))?.[0] ?? "other";
}
