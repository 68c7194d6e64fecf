// The loss, or another scalar, with a line for each run.

import { seriesColour } from "./colours.js";
import { menu } from "./dom.js";
import { lineChart } from "./lines.js";
import { runs } from "./source.js";
import { set, state } from "./state.js";

const LOG_FROM_RATIO = 100;

function wantsLog(series) {
  if (state.axis) return state.axis === "log";
  const values = series.flatMap(({ y }) => y).filter(Number.isFinite);
  return values.length > 0 && Math.min(...values) > 0 && Math.max(...values) > LOG_FROM_RATIO * Math.min(...values);
}

/**
 * @param {HTMLElement} parent
 * @param {(object | null | undefined)[]} overviews by run
 * @returns {{element: HTMLElement, destroy: () => void}[]} the chart, or none if no run has a scalar
 */
export function showScalars(parent, overviews) {
  const names = [...new Set(overviews.flatMap((overview) => Object.keys(overview?.scalars ?? {})))];
  const name = [state.scalar, "loss", ...names].find((candidate) => names.includes(candidate));
  if (name === undefined) return [];
  const series = overviews.flatMap((overview, run) => {
    const curve = overview?.scalars[name];
    return curve ? { label: runs.length > 1 ? runs[run].name : name, x: curve.step, y: curve.value, colour: seriesColour(run) } : [];
  });
  const log = wantsLog(series);
  const controls = [
    menu("Scalar", names.map((each) => [each, each]), name, (scalar) => set({ scalar })),
    menu("Axis", [["linear", "linear"], ["log", "log"]], log ? "log" : "linear", (axis) => set({ axis })),
  ];
  return [lineChart(parent, { title: name, yLabel: name, height: 140, log, controls, series })];
}
