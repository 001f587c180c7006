// Lines and dots over two axes. The drawing stretches to its box, and the labels keep their size.

import { h } from "./dom.js";
import { short } from "./format.js";
import { percent } from "./parts.js";
import { extent, needsLog, scale } from "./scale.js";

const SIZE = 10000;

// Each of `series` has `points`, a `look`, and maybe `dots`.
export function chart(series, label, across) {
  const all = series.flatMap((each) => each.points);
  const heights = all.map((point) => point[1]);
  const x = scale(extent(all.map((point) => point[0])), { whole: true });
  const y = scale(extent(heights), { log: needsLog(heights) });
  const spot = (point) => `${Math.round(SIZE * x.at(point[0]))} ${Math.round(SIZE * (1 - y.at(point[1])))}`;
  const shape = ({ points, look, dots = points.length === 1 }) =>
    h("path", { class: `${look} ${dots ? "dots" : ""}`, d: points.map((each, at) => (dots ? `M${spot(each)}h.1` : `${at ? "L" : "M"}${spot(each)}`)).join("") });
  return h(
    "div",
    { class: "chart" },
    h(
      "div",
      { class: "plot" },
      y.ticks.map((tick) => h("span", { class: "y", style: `bottom:${percent(y.at(tick), 1)}` }, h("span", {}, short(tick)))),
      x.ticks.map((tick) => h("span", { class: "x", style: `left:${percent(x.at(tick), 1)}` }, short(tick))),
      h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": label }, series.map(shape)),
    ),
    h("span", { class: "across" }, across, y.log && " (values on a log scale)"),
  );
}
