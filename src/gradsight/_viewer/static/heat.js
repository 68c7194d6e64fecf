// A heat map of rows against the shared step axis.

import { el, exact, format, toNumber } from "./dom.js";
import { followPointer } from "./pointer.js";
import { colourScale, paintLevels } from "./scale.js";
import { chosenRun } from "./source.js";
import { state, subscribe } from "./state.js";
import { TICK_PIXELS, nearest, stepRange, ticks } from "./steps.js";

const LEAST_WIDTH = 2; // CSS pixels, so that a one-step spike shows at any zoom.
const REACH_PIXELS = 3;
const LABEL_HEIGHT = 10; // Lower rows get only a few labels.
const TALLEST_CANVAS = 16000;
const keyedRows = new Map(); // The row that the arrow keys are on, by title, so that it outlasts a redraw.

/**
 * Each column's edges in steps. A column covers the steps that it has, and a few pixels if that is less. Only where the
 * next one is no further than that does it reach to it, and never across rows that were lost.
 */
function columnEdges(first, last, { gaps = [] }, width) {
  const [left, right] = stepRange();
  const reach = (REACH_PIXELS * (right - left)) / width;
  const margin = (i) => {
    const between = first[i + 1] - last[i];
    const isLost = gaps.some(([from]) => from > last[i] && from < first[i + 1]);
    return between <= 2 * reach + 1 && !isLost ? between / 2 : Math.max(0.5, isLost ? 0 : reach / 2);
  };
  return first.map((start, i) => [start - margin(i - 1), last[i] + margin(i)]);
}

function paint(canvas, levels, edges, rowHeight) {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const rowPixels = Math.max(1, Math.floor(Math.min(rowHeight * devicePixelRatio, TALLEST_CANVAS / levels.length)));
  Object.assign(canvas, { width, height: rowPixels * levels.length });
  const context = canvas.getContext("2d");
  const [left, right] = stepRange();
  const least = Math.ceil(LEAST_WIDTH * devicePixelRatio);
  const pixel = (step) => Math.round(((step - left) / (right - left)) * width);
  const spans = edges.map(([from, to]) => {
    if (to <= left || from >= right) return [0, 0];
    const start = Math.max(0, Math.min(pixel(from), width - least));
    return [start, Math.min(width, Math.max(pixel(to), start + least))];
  });
  const grid = new Uint8Array(width * levels.length);
  levels.forEach((row, y) => {
    spans.forEach(([start, end], column) => {
      for (let at = y * width + start; at < y * width + end; at++) grid[at] = Math.max(grid[at], row[column]);
    });
  });
  if (grid.length) paintLevels(context, grid, width, rowPixels);
  if (rowHeight >= 14) levels.forEach((_, y) => context.clearRect(0, (y + 1) * rowPixels - 1, width, 1));
}

function stepTicks(width) {
  const [left, right] = stepRange();
  const tick = (step) => el("span", { style: { left: `${((step - left) / (right - left)) * 100}%` } }, step.toLocaleString());
  return ticks(left, right, width / TICK_PIXELS).map(tick);
}

/**
 * Draw a heat map, with each row's value at the cursor beside it.
 * @param {HTMLElement} parent
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.yLabel
 * @param {string} options.legend what the colour means
 * @param {{label: string | Element}[]} options.rows
 * @param {number[]} options.first each column's first step
 * @param {number[]} options.last each column's last step
 * @param {(number | string | null)[][]} options.values by row, then by column
 * @param {boolean} [options.log]
 * @param {number} [options.rowHeight]
 * @param {object} [options.scale] a `colourScale` to share with other maps
 * @param {object} [options.run] the entry of `runs` that it shows, if not the chosen one
 * @param {Node[]} [options.controls] shown beside the title
 * @param {(row: number, column: number) => string} [options.describe] the tooltip
 * @param {(row: number) => void} [options.onPick] on a click, or on Enter
 * @returns {{element: HTMLElement, destroy: () => void}}
 */
export function heatMap(parent, options) {
  const { title, yLabel, legend, rows, first, last, values, log = true, rowHeight = 18, controls, onPick } = options;
  const { scale = colourScale(values, log), run = chosenRun() ?? {}, describe = describeCell } = options;
  const levels = values.map((row) => row.map(scale.level));
  let edges = [];
  const paintedAt = (x) => edges.findIndex(([from, to]) => x >= from && x < to);
  const rowAt = (down) => Math.floor(down * rows.length);
  const labelled = rowHeight >= LABEL_HEIGHT;

  const beside = (content, row) =>
    el("div", { style: { top: `${(row + 0.5) * rowHeight}px`, lineHeight: `${Math.max(rowHeight, 12)}px` } }, content);
  const every = labelled ? 1 : Math.ceil(28 / rowHeight);
  const labels = el("div", { class: "row-labels" }, rows.map(({ label }, row) => row % every === 0 && beside(label, row)));
  const readings = el("div", { class: "readings" }, labelled && rows.map((_, row) => beside("", row)));
  const readAt = el("span", { class: "read-at" });
  const canvas = el("canvas", { role: "img", "aria-label": `${title}: ${legend}, by ${yLabel} and step` });
  const area = el("div", { style: { height: `${rows.length * rowHeight}px` } }, canvas);
  const axis = el("div", { class: "ticks" });
  const element = el(
    "figure",
    { class: "chart", role: "figure", "aria-label": title },
    el(
      "figcaption",
      { class: "heat-caption" },
      el("h3", null, title),
      controls,
      el("div", { class: "heat-key" }, el("span", { class: "y-label" }, yLabel), scale.legend(legend), readAt),
    ),
    el("div", { class: "heat" }, labels, area, readings),
    el("div", { class: "heat foot" }, el("span"), axis, el("span", { class: "x-label" }, "step")),
  );
  parent.append(element);

  function describeCell(row, column) {
    const { label } = rows[row];
    return `${label.textContent ?? label}\n${stepsOf(first[column], last[column])}\n${legend}: ${exact(values[row][column])}`;
  }

  function read() {
    const column = columnInView(first, last, values);
    const missing = state.step === null ? "" : `step ${state.step}: no record`;
    readAt.textContent = column >= 0 ? stepsOf(first[column], last[column]) : missing;
    [...readings.children].forEach((reading, row) => {
      const value = toNumber(values[row][column]);
      reading.textContent = format(value);
      reading.className = value !== null && (!Number.isFinite(value) || (log && value === 0)) ? "alarming" : "";
    });
  }

  function draw() {
    edges = columnEdges(first, last, run, area.clientWidth);
    paint(canvas, levels, edges, rowHeight);
    axis.replaceChildren(...stepTicks(area.clientWidth));
    read();
  }

  const pointer = followPointer(area, {
    stops: first,
    describe(x, down) {
      if (!rows.length) return null;
      return paintedAt(x) >= 0 ? describe(rowAt(down), paintedAt(x)) : `step ${Math.round(x)}: no record`;
    },
    snap(x) {
      const column = paintedAt(x) >= 0 ? paintedAt(x) : nearest(first, x);
      return column < 0 ? Math.round(x) : Math.min(Math.max(Math.round(x), first[column]), last[column]);
    },
    onClick: onPick && ((_, down) => rows.length && onPick(rowAt(down))),
  });
  area.addEventListener("keydown", (event) => {
    let keyedRow = Math.min(keyedRows.get(title) ?? 0, rows.length - 1);
    if (event.key === "Enter" && rows.length) onPick?.(keyedRow);
    const direction = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: 0, ArrowRight: 0 }[event.key];
    if (direction === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    keyedRow = Math.min(Math.max(keyedRow + direction, 0), rows.length - 1);
    keyedRows.set(title, keyedRow);
    if (direction) readings.children[keyedRow]?.scrollIntoView({ block: "nearest" });
    pointer.describeCursor((keyedRow + 0.5) / rows.length);
  });
  const resizes = new ResizeObserver(draw); // It also fires once at the start, before the first frame.
  resizes.observe(area);
  const endings = [subscribe(["from", "to"], draw), subscribe(["step"], read), pointer.destroy];
  return {
    element,
    destroy() {
      resizes.disconnect();
      for (const end of endings) end();
      element.remove();
    },
  };
}

/** @type {(first: number, last: number) => string} A column's steps, in words. */
export const stepsOf = (first, last) => (first === last ? `step ${first}` : `steps ${first}–${last}`);

/**
 * The column at the cursor, or with no cursor the last in view that has any value. -1 if there is none.
 * @param {number[]} first
 * @param {number[]} last
 * @param {(number | string | null)[][]} values
 * @returns {number}
 */
export function columnInView(first, last, values) {
  if (state.step !== null) return first.findIndex((start, i) => start <= state.step && state.step <= last[i]);
  return first.findLastIndex((start, i) => start < stepRange()[1] && values.some((row) => row[i] != null));
}
