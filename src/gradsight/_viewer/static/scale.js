// The colour scale of a heat map, and its legend.

import { INF_COLOUR, MISSING_COLOUR, NAN_COLOUR, ZERO_COLOUR, sequential } from "./colours.js";
import { el, format, toNumber } from "./dom.js";

// A cell's level picks its paint. Where cells share a pixel the highest wins, so trouble is never hidden.
const SHADES = 128;
const [MISSING, ZERO, FIRST_SHADE] = [0, 1, 2];
const [INF, NAN] = [FIRST_SHADE + SHADES, FIRST_SHADE + SHADES + 1];
const LEAST_DECADES = 4; // A narrower scale would make the noise of a healthy run look dramatic.

/** A texture tells zero, NaN and Inf from every shade, whatever colours the reader sees. */
function texture(colour, ink, path) {
  const context = el("canvas", { width: 8, height: 8 }).getContext("2d");
  Object.assign(context, { fillStyle: colour, strokeStyle: ink });
  context.fillRect(0, 0, 8, 8);
  context.stroke(new Path2D(path));
  return context.createPattern(context.canvas, "repeat");
}

const shades = Array.from({ length: SHADES }, (_, i) => sequential(i / (SHADES - 1)));

const PAINTS = [
  MISSING_COLOUR,
  texture(ZERO_COLOUR, "#777", "M3 3.5h1"),
  ...shades,
  texture(INF_COLOUR, "#000", "M0 4.5h8"),
  texture(NAN_COLOUR, "#fff", "M-1 1l2-2M0 8l8-8M7 9l2-2"),
];

function pixelOfEachLevel() {
  const context = el("canvas", { width: PAINTS.length, height: 1 }).getContext("2d");
  PAINTS.forEach((paint, level) => Object.assign(context, { fillStyle: paint }).fillRect(level, 0, 1, 1));
  return new Uint32Array(context.getImageData(0, 0, PAINTS.length, 1).data.buffer);
}

const PIXELS = pixelOfEachLevel();

/**
 * Paint a grid as one stretched image, which is far quicker than a rectangle a cell, and then its textures.
 * @param {CanvasRenderingContext2D} context
 * @param {Uint8Array} grid a level for each pixel across, row after row
 * @param {number} width
 * @param {number} rowPixels
 */
export function paintLevels(context, grid, width, rowPixels) {
  const image = new ImageData(width, grid.length / width);
  const pixels = new Uint32Array(image.data.buffer);
  for (let at = 0; at < grid.length; at++) pixels[at] = PIXELS[grid[at]];
  const flat = el("canvas", { width, height: image.height });
  flat.getContext("2d").putImageData(image, 0, 0);
  context.imageSmoothingEnabled = false;
  context.drawImage(flat, 0, 0, width, image.height * rowPixels);

  for (let start = 0, at = 1; at <= grid.length; at++) {
    if (grid[at] === grid[start] && at % width) continue;
    if (typeof PAINTS[grid[start]] !== "string") {
      context.fillStyle = PAINTS[grid[start]];
      context.fillRect(start % width, Math.floor(start / width) * rowPixels, at - start, rowPixels);
    }
    start = at;
  }
}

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
      if (!Number.isFinite(at)) continue;
      low = Math.min(low, at);
      high = Math.max(high, at);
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
