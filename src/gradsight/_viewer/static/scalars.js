// The chart of the loss, or of another scalar, and that of the gradient's norm. Each has a line for each run.

import { seriesColour } from "./colours.js";
import { menu } from "./dom.js";
import { lineChart } from "./lines.js";
import { shownRuns } from "./source.js";
import { set, state } from "./state.js";

const LOG_FROM_RATIO = 100;
const HEIGHT = 104;

function spansDecades(series) {
  const values = series.flatMap(({ y }) => y).filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));
  return low > 0 && high > LOG_FROM_RATIO * low;
}

/** Where it has next to no point in view, its line runs on to those outside. */
function lineOf(curve, label, run) {
  const parts = curve.step.length > 2 ? [curve] : [curve.before, curve, curve.after].filter(Boolean);
  const colour = seriesColour(shownRuns().findIndex(({ name }) => name === run.name));
  return { label, x: parts.flatMap(({ step }) => step), y: parts.flatMap(({ value }) => value), colour };
}

function linesOf(name, views) {
  const inOrder = shownRuns().flatMap((run) => views.filter((view) => view.run.name === run.name));
  return inOrder.flatMap(({ run, overview }) => (Object.hasOwn(overview.scalars, name) ? lineOf(overview.scalars[name], views.length > 1 ? run.name : name, run) : []));
}

/**
 * @param {HTMLElement} parent
 * @param {{run: object, overview: object}[]} views
 * @returns {{element: HTMLElement, destroy: () => void}[]} the chart, or none if no run has a scalar
 */
export function showScalar(parent, views) {
  const names = [...new Set(views.flatMap(({ overview }) => Object.keys(overview.scalars)))];
  const name = [state.scalar, "loss", ...names].find((candidate) => names.includes(candidate));
  if (name === undefined) return [];
  const series = linesOf(name, views);
  const log = state.axis ? state.axis === "log" : spansDecades(series);
  const controls = [
    menu("Scalar", names.map((each) => [each, each]), name, (scalar) => set({ scalar })),
    menu("Axis", [["linear", "linear"], ["log", "log"]], log ? "log" : "linear", (axis) => set({ axis })),
  ];
  return [lineChart(parent, { title: name, yLabel: name, height: HEIGHT, log, controls, series })];
}

/** @type {(parent: HTMLElement, views: object[]) => {destroy: () => void}[]} With what clipping left of the chosen run's. */
export function showGradientNorm(parent, views) {
  const series = linesOf("grad_norm", views);
  if (!series.length || state.scalar === "grad_norm") return [];
  const [{ run, overview }] = views;
  if (overview.clipped) series.push({ ...lineOf(overview.clipped, "after clipping", run), dash: true });
  return [lineChart(parent, { title: "grad_norm", yLabel: "norm", height: HEIGHT, log: spansDecades(series), series })];
}
