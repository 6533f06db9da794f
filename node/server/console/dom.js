// Builds elements. A string always becomes a text node, so no value can turn into markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/**
 * A function among `attributes` listens to the event of its name.
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export function select(label, options, chosen, choose) {
  const list = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { "aria-label": label, change: (event) => choose(event.target.value) }, ...list);
}

/**
 * @param {string} label
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @param {number[]} numeric The positions of the columns to align right.
 */
export function table(label, headings, rows, numeric = []) {
  /** @type {(tag: "th" | "td", cells: Child[]) => Node} */
  const line = (tag, cells) =>
    h("tr", {}, ...cells.map((cell, at) => h(tag, { class: numeric.includes(at) && "number" }, cell)));
  const body = h("tbody", {}, ...rows.map((cells) => line("td", cells)));
  const grid = h("table", { "aria-label": label }, h("thead", {}, line("th", headings)), body);
  return h("div", { class: "scroller", tabindex: 0 }, grid);
}

/**
 * @param {string} title
 * @param {Child[]} children
 */
export function card(title, ...children) {
  return h("section", { class: "card", "aria-label": title }, h("h2", {}, title), ...children);
}

/**
 * Shows a failure in `place`, unless the request was only given up.
 * @param {Element} place
 * @returns {(error: Error) => void}
 */
export function reportIn(place) {
  return (error) => {
    if (error.name !== "AbortError") fill(place, h("p", { class: "failure", role: "alert" }, error.message));
  };
}
