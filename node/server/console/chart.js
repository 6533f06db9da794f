// Stacked bars, for the histogram of logs and for a query's result.

import { fill, h, svg } from "./dom.js";
import { count } from "./format.js";

/** @typedef {{name: string, color: string, values: number[]}} Series */

/**
 * With `zoom`, bars can be chosen by dragging, or by the arrow keys and Enter.
 * @param {string} title
 * @param {string[]} labels One for each bar.
 * @param {Series[]} series
 * @param {(first: number, last: number) => void} [zoom]
 */
export function barChart(title, labels, series, zoom) {
  /** @type {(bar: number, bound: (value: number) => number) => number} */
  const sum = (bar, bound) => series.reduce((total, { values }) => total + bound(values[bar]), 0);
  const top = Math.max(0, ...labels.map((_, bar) => sum(bar, (value) => Math.max(value, 0))));
  const bottom = Math.min(0, ...labels.map((_, bar) => sum(bar, (value) => Math.min(value, 0))));
  /** @param {number} value */
  const y = (value) => (100 * (top - value)) / (top - bottom || 1);
  const bars = labels.flatMap((_, bar) => {
    const ends = [0, 0];
    return series
      .filter(({ values }) => values[bar])
      .map(({ color, values }) => {
        const side = Number(values[bar] < 0);
        const [from, to] = [y(ends[side]), y((ends[side] += values[bar]))];
        return svg("rect", {
          class: color,
          x: bar + 0.08,
          width: 0.84,
          y: Math.min(from, to),
          height: Math.abs(from - to),
        });
      });
  });
  const brush = svg("rect", { class: "brush", y: 0, height: 100, width: 0 });
  const drawing = svg("svg", { viewBox: `0 0 ${labels.length} 100`, preserveAspectRatio: "none" }, ...bars, brush);
  const legend = h("div", { class: "legend", "aria-live": "polite" });

  /** @type {number?} */
  let anchor = null;
  let current = labels.length - 1;
  /** @param {number?} bar `null` describes all bars. */
  const point = (bar) => {
    current = bar ?? current;
    const first = Math.min(current, anchor ?? current);
    brush.setAttribute("x", String(first));
    brush.setAttribute("width", String(bar === null ? 0 : Math.max(current, anchor ?? current) - first + 1));
    const keys = series.map(({ name, color, values }) => {
      const value = bar === null ? values.reduce((total, it) => total + it, 0) : values[bar];
      return h("span", {}, h("i", { class: color }), `${name} `, h("b", {}, count(value)));
    });
    fill(legend, ...keys, bar !== null && h("span", { class: "muted" }, labels[bar]));
  };
  /** @param {number} bar */
  const clamp = (bar) => Math.max(0, Math.min(labels.length - 1, bar));
  /** @param {PointerEvent} event */
  const barAt = ({ clientX }) => {
    const { left, width } = drawing.getBoundingClientRect();
    return clamp(Math.floor(((clientX - left) / width) * labels.length));
  };
  const choose = () => zoom?.(Math.min(current, anchor ?? current), Math.max(current, anchor ?? current));
  const plot = h("div", {
    class: zoom ? "plot zooms" : "plot",
    role: "img",
    tabindex: 0,
    "aria-label": title,
    pointerdown: (event) => {
      if (!zoom || event.button !== 0) return;
      plot.setPointerCapture(event.pointerId);
      point((anchor = barAt(event)));
    },
    pointermove: (event) => point(barAt(event)),
    pointerup: () => anchor === null || choose(),
    pointerleave: () => point((anchor = null)),
    keydown: (event) => {
      const step = Number(event.key === "ArrowRight") - Number(event.key === "ArrowLeft");
      if (event.key === "Enter") choose();
      if (!step) return;
      anchor = event.shiftKey ? (anchor ?? current) : null;
      point(clamp(current + step));
    },
  });
  fill(plot, drawing, h("span", { class: "top" }, count(top)));
  point(null);
  const axis = h("div", { class: "axis" }, h("span", {}, labels[0]), h("span", {}, labels.at(-1)));
  return h("figure", {}, legend, plot, axis);
}
