// The picture of what a query did not have to read.

import { card, h } from "./dom.js";
import { bytes, count } from "./format.js";

/** In the order in which a scan applies them. */
const LAYERS = {
  fileZones: "File zones",
  rowGroupZones: "Row group zones",
  granuleZones: "Granule zones",
  bloom: "Bloom index",
  conditionCache: "Condition cache",
  textIndex: "Text index",
  projection: "Projection",
  topN: "Top-N threshold",
  masks: "Deleted or replaced",
  prewhere: "Filter, before other columns",
};

/**
 * @param {string} title
 * @param {[name: string, amount: number, color: string][]} parts
 * @param {(amount: number) => string} spell
 */
function meters(title, parts, spell) {
  const most = Math.max(1, ...parts.map(([, amount]) => amount));
  const lines = parts.map(([name, amount, color]) => {
    const bar = h("i", { class: color });
    bar.style.width = `${(100 * amount) / most}%`;
    return h("div", { class: "meter" }, h("span", {}, name), h("b", {}, spell(amount)), h("div", {}, bar));
  });
  return h("div", {}, h("h3", {}, title), ...lines);
}

/** @param {import("./api.js").Stats} stats */
export function why({ skippedRows, rowsRead, bytesRead, lazyBytesRead, lazyBytesAvoided }) {
  /** @type {[string, number, string][]} */
  const skipped = Object.entries(LAYERS).map(([key, name]) => [name, skippedRows[key], "series-0"]);
  const used = skipped.filter(([, rows]) => rows > 0);
  return card(
    "Why it was fast",
    h("p", {}, `It looked at ${count(rowsRead)} rows, and read ${bytes(bytesRead)}.`),
    used.length ? meters("Rows skipped", used, count) : h("p", { class: "muted" }, "No row could be skipped."),
    lazyBytesRead + lazyBytesAvoided > 0 &&
      meters(
        "Wide columns",
        [
          ["Read lazily", lazyBytesRead, "series-1"],
          ["Avoided", lazyBytesAvoided, "series-0"],
        ],
        bytes,
      ),
  );
}
