// A tensor's histograms over training, and beside them the one at the cursor's step.

import { binsOf, chooseBands, deal } from "./bands.js";
import { el, exact } from "./dom.js";
import { heatMap } from "./heat.js";
import { atCursor, box, chooseTensor, counted, lacking, note, percent, rowHeightFor, section, titleOf } from "./layer_parts.js";
import { showTooltip } from "./pointer.js";

const HEIGHT = 220; // aimed at, in pixels
const UNLABELLED = 9; // higher rows would each get a reading, and a share is only an estimate
const CROWDED = 0.25; // beside a band with this share, the others need a log scale of colour
const TICKS = 5;
const SAMPLE = 4096; // as in _stats/histogram.py

function inWords({ stored }, band) {
  if (!stored) return `no values near ${band.label}`;
  const { low, high, count } = stored;
  return `${counted(count, "value")} ${low === high ? `at ${exact(low)}` : `from ${exact(low)} to ${exact(high)}`}`;
}

/** Bars that the pointer or the arrow keys read out. */
function barChart(parent, { title, xLabel, bands, cells }) {
  const tallest = Math.max(...cells.map(({ share }) => share));
  const plot = el("div", { className: "layer-bars" });
  Object.assign(plot, { tabIndex: 0, role: "img", ariaLabel: `${title}. The arrow keys read the bars.` });

  let current = -1;
  const read = (place) => {
    plot.children[current]?.classList.remove("read");
    current = Math.min(Math.max(place, 0), cells.length - 1);
    plot.children[current].classList.add("read");
    const { right, top } = plot.children[current].getBoundingClientRect();
    showTooltip(inWords(cells[current], bands[current]), right, top);
  };
  const stride = Math.ceil(bands.length / TICKS);
  const anchor = Math.max(0, bands.findIndex(({ low }) => low === 0));
  cells.forEach(({ share }, i) => {
    const bar = box(plot, bands[i].low === bands[i].high ? "layer-bar at-zero" : "layer-bar");
    bar.style.setProperty("--height", share ? `max(1px, ${(100 * share) / tallest}%)` : "0");
    if ((i - anchor) % stride === 0) bar.append(el("span", {}, bands[i].label));
    bar.onpointerenter = () => read(i);
  });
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
  const axis = log ? "value, log scale on each side of 0" : "value";
  const bandOf = (row) => bands.length - 1 - row; // the largest values on top
  const row = box(body, "layer-row layer-wide-first");
  const [left, right] = [box(row, "layer-cell"), box(row, "layer-cell")];
  const map = heatMap(left, {
    title: `${title} over training`,
    yLabel: log ? "value (±log)" : "value",
    legend: "share of values",
    log: columns.some((cells) => cells.some(({ share }) => share > CROWDED)),
    rows: bands.toReversed(),
    first: step,
    last: step,
    values: bands.map((_, row) => columns.map((cells, i) => (steps[i].length ? cells[bandOf(row)].share || null : NaN))),
    rowHeight: Math.min(rowHeightFor(bands.length, HEIGHT), UNLABELLED),
    describe: (row, column) =>
      `step ${step[column]}: ${steps[column].length ? inWords(columns[column][bandOf(row)], bands[bandOf(row)]) : "no value is finite"}`,
  });
  const bars = atCursor(
    step,
    (column) => barChart(right, { title: `${title} at step ${step[column]}`, xLabel: axis, bands, cells: columns[column] }),
    steps.findLastIndex((bins) => bins.length),
  );
  if (counts.some((each) => each.reduce((sum, count) => sum + count, 0) > SAMPLE)) {
    note(body, `Counts are scaled up from a sample of ${counted(SAMPLE, "element")}. The extremes are exact.`);
  }
  return [map, bars];
}
