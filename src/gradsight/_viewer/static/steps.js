// The step axis that all charts share: its range, its zoom and its ticks.

import { shownRuns } from "./source.js";
import { set, state } from "./state.js";

export const TICK_PIXELS = 70; // The least room for a label on a horizontal axis.

function recorded() {
  const started = shownRuns().filter((run) => run.first_step !== null);
  if (!started.length) return [0, 1];
  return [Math.min(...started.map((run) => run.first_step)), Math.max(...started.map((run) => run.last_step))];
}

/** @type {() => [number, number]} The edges of the axis. A step is one unit wide, centred on its number. */
export function stepRange() {
  const [first, last] = recorded();
  const from = state.from ?? first;
  return [from - 0.5, Math.max(from, state.to ?? last) + 0.5];
}

/**
 * Show these steps. An end that reaches the run's own is left open, so that it follows a live run.
 * @param {number} from
 * @param {number} to
 * @param {{isCorrection?: boolean}} [options] as for `set`
 */
export function zoomTo(from, to, options) {
  const [first, last] = recorded();
  set({ from: from > first ? Math.round(from) : null, to: to < last ? Math.round(to) : null }, options);
}

/** @type {(factor: number) => void} Widen or narrow the range, about the cursor if that is in view. */
export function zoomBy(factor) {
  const [left, right] = stepRange();
  const centre = state.step !== null && state.step > left && state.step < right ? state.step : (left + right) / 2;
  const half = Math.max(1, Math.floor(((right - left) * factor) / 2));
  zoomTo(centre - half, centre + half);
}

/** @type {(step: number) => void} Put the cursor on a step, and pan if it is out of view. */
export function moveCursor(step) {
  const [left, right] = stepRange();
  const shift = Math.max(0, step + 0.5 - right) + Math.min(0, step - 0.5 - left);
  set({ step });
  if (shift) zoomTo(left + 0.5 + shift, right - 0.5 + shift, { isCorrection: true });
}

/**
 * Round numbers to label an axis with: two or more, if the axis holds two multiples of `finest`.
 * @param {number} low
 * @param {number} high
 * @param {number} [most]
 * @param {number} [finest] the least distance between two
 * @returns {number[]}
 */
export function ticks(low, high, most = 10, finest = 1) {
  const rough = Math.max(finest, (high - low) / Math.max(most, 2));
  const strides = [10, 5, 2, 1, 0.5, 0.2].map((n) => n * 10 ** Math.floor(Math.log10(rough))).filter((n) => n >= finest);
  const count = (stride) => Math.floor(high / stride) - Math.ceil(low / stride) + 1;
  const fitting = strides.findLast((n) => n >= rough) ?? strides[0];
  const stride = strides.find((n) => n <= fitting && count(n) >= 2) ?? strides.at(-1);
  return Array.from({ length: count(stride) }, (_, i) => (Math.ceil(low / stride) + i) * stride);
}

/** @type {(sorted: number[], x: number) => number} The index of the nearest value, or -1 if there is none. */
export function nearest(sorted, x) {
  const after = sorted.findIndex((value) => value >= x);
  if (after < 0) return sorted.length - 1;
  return after > 0 && x - sorted[after - 1] < sorted[after] - x ? after - 1 : after;
}
