// Spells values for people, and for SQL.

/** @param {number | bigint} number */
export function count(number) {
  return number.toLocaleString("en");
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${(size / 1024 ** power).toFixed(power && 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * A string is itself, and any other value is JSON.
 * @param {any} value
 * @returns {string}
 */
export function text(value) {
  return typeof value === "string" ? value : json(value);
}

/**
 * @param {any} value
 * @returns {string}
 */
function json(value) {
  if (typeof value === "bigint") return String(value);
  if (Array.isArray(value)) return `[${value.map(json).join(",")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([key, member]) => `${JSON.stringify(key)}:${json(member)}`)
    .join(",")}}`;
}

/**
 * In UTC, to the millisecond.
 * @param {string | number} time
 */
export function moment(time) {
  return new Date(time).toISOString().replace("T", " ").slice(0, -1);
}

/** @param {string} name */
export function identifier(name) {
  return `"${name.replaceAll('"', '""')}"`;
}

/** @param {string} value */
export function literal(value) {
  return `'${value.replaceAll("'", "''")}'`;
}
