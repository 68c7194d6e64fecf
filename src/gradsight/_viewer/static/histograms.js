// A tensor's histograms over training, and beside them the one at the cursor's step.

import { barsOf, binsOf, chooseBands, deal } from "./bands.js";
import { counted, el, exact } from "./dom.js";
import { heatMap } from "./heat.js";
import { atCursor, box, chooseTensor, lacking, note, percent, rowHeightFor, section, titleOf } from "./layer_parts.js";
import { showTooltip } from "./pointer.js";

const HEIGHT = 220; // aimed at, in pixels
const UNLABELLED = 9; // higher rows would each get a reading, and a share is only an estimate
const CROWDED = 0.25; // beside a band with this share, the others need a log scale of colour
const TICKS = 5;
const SAMPLE = 4096; // as in _stats/histogram.py

function inWords({ low, high, count }, about = "") {
  const values = count ? `${about}${counted(count, "value")}` : "no values";
  return `${values} ${low === high ? `at ${exact(low)}` : `from ${exact(low)} to ${exact(high)}`}`;
}

/** Bars that the pointer or the arrow keys read out. A bar's area is its share of the values. */
function barChart(parent, { title, xLabel, bands, bins }) {
  const bars = barsOf(bins, bands);
  const total = bins.reduce((sum, { count }) => sum + count, 0);
  const heights = bars.map(({ count, left, right }) => count / (total || 1) / Math.max(right - left, 1));
  const tallest = Math.max(0, ...heights);
  const across = (place) => `${(100 * place) / bands.length}%`;
  const plot = el("div", { className: "layer-bars" });
  Object.assign(plot, { tabIndex: 0, role: "img", ariaLabel: `${title}. The arrow keys read the bars.` });

  let current = -1;
  const read = (place) => {
    if (!bars.length) return;
    plot.children[current]?.classList.remove("read");
    current = Math.min(Math.max(place, 0), bars.length - 1);
    plot.children[current].classList.add("read");
    const { right, top } = plot.children[current].getBoundingClientRect();
    showTooltip(inWords(bars[current]), right, top);
  };
  bars.forEach(({ low, high, left, right }, i) => {
    const bar = box(plot, low === 0 && high === 0 ? "layer-bar at-zero" : "layer-bar");
    Object.assign(bar.style, { left: across(left), width: across(right - left) });
    bar.style.setProperty("--height", heights[i] ? `max(1px, ${(100 * heights[i]) / tallest}%)` : "0");
    bar.onpointerenter = () => read(i);
  });
  const stride = Math.ceil(bands.length / TICKS);
  const anchor = Math.max(0, bands.findIndex(({ low }) => low === 0));
  const ticks = bands.flatMap(({ low, high, label }, i) => ((i - anchor) % stride ? [] : [[i + (low === high) / 2, label]]));
  if (ticks.length < 2 && bands.at(-1).high) ticks.push([bands.length, exact(bands.at(-1).high)]);
  plot.append(...ticks.map(([place, label]) => el("span", { style: { left: across(place) } }, label)));
  plot.onpointerleave = plot.onblur = () => showTooltip(null);
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    event.stopPropagation();
    read(current + move);
  };

  const scale = [percent(tallest), "share of values", "0"].map((words) => el("span", {}, words));
  const element = box(
    parent,
    "layer-histogram",
    el("h3", {}, tallest ? title : `${title}: no value is finite`),
    el("div", { className: "layer-scale" }, ...scale),
    plot,
    el("div", { className: "layer-axis" }, xLabel),
  );
  return { destroy: () => element.remove() };
}

/**
 * @param {Element} parent
 * @param {import("./layer_parts.js").View} view
 * @returns {import("./layer_parts.js").Drawn[]}
 */
export function showHistograms(parent, view) {
  const { layer } = view;
  const { body, controls } = section(parent, "histograms", "Histograms");
  const tensors = layer.tensors.filter(({ histograms }) => histograms?.step.length);
  if (!tensors.length) {
    lacking(body, view, "histograms");
    return [];
  }
  const tensor = chooseTensor(controls, layer, tensors, "histogram", "activation");
  const { step, edges, counts } = tensor.histograms;
  const title = titleOf(tensor, layer);
  const steps = step.map((_, i) => binsOf(edges[i], counts[i]));
  const { bands, log } = chooseBands(steps);
  if (!bands.length) {
    note(body, `No value of the ${title} is finite in these steps.`);
    return [];
  }

  const columns = steps.map((bins) => deal(bins, bands));
  const totals = counts.map((each) => each.reduce((sum, count) => sum + count, 0));
  const bandOf = (row) => bands.length - 1 - row; // the largest values on top
  const row = box(body, "layer-row layer-wide-first");
  const [left, right] = [box(row, "layer-cell"), box(row, "layer-cell")];
  const map = heatMap(left, {
    title: `${title} over training`,
    yLabel: log ? "value (±log)" : "value",
    legend: "share of values",
    log: columns.some((cells) => cells.some((share) => share > CROWDED)),
    rows: bands.toReversed(),
    first: step,
    last: step,
    values: bands.map((_, row) => columns.map((cells, i) => (steps[i].length ? cells[bandOf(row)] || null : NaN))),
    rowHeight: Math.min(rowHeightFor(bands.length, HEIGHT), UNLABELLED),
    describe(row, column) {
      const count = Math.round(columns[column][bandOf(row)] * totals[column]);
      return `step ${step[column]}: ${steps[column].length ? inWords({ ...bands[bandOf(row)], count }, "about ") : "no value is finite"}`;
    },
  });

  /** A step that was fetched for the cursor may lie outside the bands of the others. */
  function showBars(column, when) {
    const bins = binsOf(column.edges, column.counts);
    const own = step.includes(column.step) ? { bands, log } : chooseBands([...steps, bins]);
    const xLabel = own.log ? "value, log scale on each side of 0" : "value";
    return barChart(right, { title: `${title} at ${when}`, xLabel, bands: own.bands, bins });
  }

  const bars = atCursor(tensor, "histograms", showBars, steps.findLastIndex((bins) => bins.length));
  if (totals.some((total) => total > SAMPLE)) {
    note(body, `Counts are scaled up from a sample of ${counted(SAMPLE, "element")}. The extremes are exact.`);
  }
  return [map, bars];
}
