// The colour scale of a heat map, and its legend.

import { INF_COLOUR, MISSING_COLOUR, NAN_COLOUR, ZERO_COLOUR, sequential } from "./colours.js";
import { el, format, toNumber } from "./dom.js";

// A cell's level picks its paint. Where cells share a pixel the highest wins, so trouble is never hidden.
const SHADES = 128;
const [MISSING, ZERO, FIRST_SHADE] = [0, 1, 2];
const [INF, NAN] = [FIRST_SHADE + SHADES, FIRST_SHADE + SHADES + 1];
const LEAST_DECADES = 4; // A narrower scale would make the noise of a healthy run look dramatic.

/** Stripes tell NaN and Inf from every shade, whatever colours the reader sees. */
function stripes(colour, stripe, path) {
  const context = el("canvas", { width: 8, height: 8 }).getContext("2d");
  Object.assign(context, { fillStyle: colour, strokeStyle: stripe });
  context.fillRect(0, 0, 8, 8);
  context.stroke(new Path2D(path));
  return context.createPattern(context.canvas, "repeat");
}

const shades = Array.from({ length: SHADES }, (_, i) => sequential(i / (SHADES - 1)));

/** @type {(string | CanvasPattern)[]} The fill of each level. */
export const PAINTS = [
  MISSING_COLOUR,
  ZERO_COLOUR,
  ...shades,
  stripes(INF_COLOUR, "#000", "M0 4.5h8"),
  stripes(NAN_COLOUR, "#fff", "M-1 1l2-2M0 8l8-8M7 9l2-2"),
];

/**
 * A scale that covers these values. On a log scale it goes by magnitude and ends on powers of ten.
 * @param {(number | string | null)[][]} values
 * @param {boolean} log
 * @returns {{level: (value: number | string | null) => number, legend: (label: string) => HTMLElement}}
 */
export function colourScale(values, log) {
  const position = (number) => (log ? Math.log10(Math.abs(number)) : number);
  let [low, high] = [Infinity, -Infinity];
  for (const row of values) {
    for (const value of row) {
      const at = value == null ? NaN : position(Number(value));
      if (Number.isFinite(at)) [low, high] = [Math.min(low, at), Math.max(high, at)];
    }
  }
  if (low > high) [low, high] = [0, 0];
  if (log) [low, high] = [Math.min(Math.floor(low), Math.ceil(high) - LEAST_DECADES), Math.ceil(high)];
  else if (low === high) high += 1;

  function level(value) {
    const number = toNumber(value);
    if (number === null) return MISSING;
    if (!Number.isFinite(number)) return Number.isNaN(number) ? NAN : INF;
    if (log && number === 0) return ZERO;
    return FIRST_SHADE + Math.round(((position(number) - low) / (high - low)) * (SHADES - 1));
  }

  function legend(label) {
    const end = (at) => format(log ? 10 ** at : at);
    const ramp = el("i", { class: "ramp", style: { background: `linear-gradient(to right, ${shades})` } });
    const key = (name, text, backgroundColor) =>
      el("span", { class: "key" }, el("i", { class: `swatch ${name}`, style: { backgroundColor } }), text);
    return el(
      "div",
      { class: "legend" },
      el("span", { class: "key" }, log && !/\blog\b/.test(label) ? `${label} (log)` : label),
      el("span", { class: "key colour-bar" }, end(low), ramp, end(high)),
      log && key("zero", "0", ZERO_COLOUR),
      key("nan", "NaN", NAN_COLOUR),
      key("inf", "Inf", INF_COLOUR),
      key("missing", "no data", MISSING_COLOUR),
    );
  }

  return { level, legend };
}
