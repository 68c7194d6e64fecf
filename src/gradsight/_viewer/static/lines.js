// A line chart on the shared step axis, or on an axis of its own.

import { INF_COLOUR, NAN_COLOUR, seriesColour, themeColour } from "./colours.js";
import { el, exact, format, toNumber } from "./dom.js";
import { followPointer } from "./pointer.js";
import { state, subscribe } from "./state.js";
import { TICK_PIXELS, nearest, stepRange, ticks } from "./steps.js";
import uPlot from "./vendor/uPlot.esm.js";

const FONT = "11px system-ui, sans-serif";
const LEAST_SPAN = 1e-5; // of an axis, as a share of its values, at which its labels still differ

// Values that have no place on the y axis are marked along an edge.
const MARKS = [
  { label: "NaN", colour: NAN_COLOUR, test: (y) => Number.isNaN(y) },
  { label: "Inf", colour: INF_COLOUR, test: (y) => Math.abs(y) === Infinity },
  { label: "0 or less", colour: "#8a8f98", test: (y, log) => log && Number.isFinite(y) && y <= 0, below: true },
];

const key = (colour, label, dash) =>
  el("span", { class: "key" }, el("i", { class: "stroke", style: { borderTop: `3px ${dash ? "dotted" : "solid"} ${colour}` } }), label);

/** One x array and a y array for each line. uPlot draws across `undefined` and breaks at `null`. */
function aligned(lines, log) {
  const xs = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  const placed = (y) => (!Number.isFinite(y) || (log && y <= 0) ? null : log ? Math.log10(y) : y);
  const columns = lines.map((line) => {
    const byX = new Map(line.x.map((x, i) => [x, placed(line.y[i])]));
    return xs.map((x) => byX.get(x));
  });
  return [xs, ...columns];
}

/** Values that differ only by rounding are drawn as one level. */
function paddedRange(low, high, log) {
  if (low == null) return [0, 1];
  const isLevel = high - low <= LEAST_SPAN * (log ? 1 : Math.abs(high));
  const margin = isLevel ? (log ? 0.5 : Math.abs(high) * 0.1 || 1) : (high - low) * 0.06;
  return [low - margin, high + margin];
}

/** Ticks for an axis that holds logarithms: powers of ten, or finer round numbers when it spans few. */
function logTicks(low, high, most) {
  if (high - low > 2.5) return ticks(low, high, most);
  const within = ticks(low - 1, high).flatMap((power) => [power, power + Math.log10(3)]).filter((tick) => tick >= low && tick <= high);
  return within.length >= 2 ? within : ticks(10 ** low, 10 ** high, most, 0).map(Math.log10);
}

function drawMarks(plot, lines, log) {
  const { ctx, bbox } = plot;
  const unit = devicePixelRatio;
  ctx.save();
  ctx.clip(new Path2D(`M${bbox.left} ${bbox.top}h${bbox.width}v${bbox.height}h${-bbox.width}z`));
  for (const { colour, test, below } of MARKS) {
    ctx.fillStyle = colour;
    for (const line of lines) {
      for (const x of line.x.filter((_, i) => test(line.y[i], log))) {
        const top = below ? bbox.top + bbox.height - 4 * unit : bbox.top;
        ctx.fillRect(plot.valToPos(x, "x", true) - 2 * unit, top, 4 * unit, (below ? 4 : 9) * unit);
      }
    }
  }
  ctx.restore();
}

/**
 * Draw lines. The CSS variables --gutter and --margin fix where the plot starts and ends, so charts line up.
 * @param {HTMLElement} parent
 * @param {{title: string, yLabel: string, xLabel?: string, log?: boolean, height?: number, controls?: Node[],
 *   series: {label: string, x: number[], y: (number | string | null)[], colour?: string, dash?: number[] | boolean}[]}} options
 * @returns {{element: HTMLElement, destroy: () => void}}
 */
export function lineChart(parent, { title, yLabel, xLabel = "step", log = false, height = 170, controls, series }) {
  const lines = series.map((line, i) => ({ ...line, colour: line.colour ?? seriesColour(i), y: line.y.map(toNumber) }));
  const data = aligned(lines, log);
  const range = xLabel === "step" ? undefined : [(data[0][0] ?? 0) - 0.5, (data[0].at(-1) ?? 0) + 0.5];
  const marks = MARKS.filter(({ test }) => lines.some((line) => line.y.some((y) => test(y, log))));
  const keys = [...lines, ...marks].map(({ colour, label, dash }) => key(colour, label, dash));
  const reading = el("span", { class: "reading" });
  const body = el("div", { class: "lines", style: { height: `${height}px` } }, el("span", { class: "x-label" }, xLabel), reading);
  const caption = el("figcaption", null, el("h3", null, title), controls, el("div", { class: "legend" }, keys));
  const element = parent.appendChild(el("figure", { class: "chart", role: "figure", "aria-label": title }, caption, body));

  const pixels = (name) => parseFloat(getComputedStyle(element).getPropertyValue(name)) || 0;
  const axis = { font: FONT, stroke: () => themeColour("muted"), grid: { stroke: () => themeColour("grid"), width: 1 }, ticks: { show: false } };
  const yTick = (y) => exact(Number((log ? 10 ** y : y).toPrecision(7)));
  const size = () => ({ width: Math.max(body.clientWidth, 240), height });
  const labels = [];
  const labelled = (place, write) => (_, splits) => (labels[place] = splits.map(write));
  const describeAxes = () => (body.ariaDescription = `${xLabel}: ${labels[0]?.join(" ")}; ${yLabel}: ${labels[1]?.join(" ")}`);
  const options = {
    ...size(),
    padding: [6, () => pixels("--margin"), 0, () => pixels("--gutter") - 80],
    cursor: { show: false },
    legend: { show: false },
    scales: { x: { time: false, range: () => range ?? stepRange() }, y: { range: (_, low, high) => paddedRange(low, high, log) } },
    axes: [
      {
        ...axis,
        size: 22,
        splits: (plot, _, left, right) => ticks(left, right, plot.bbox.width / devicePixelRatio / TICK_PIXELS),
        values: labelled(0, (x) => x.toLocaleString("en")),
      },
      {
        ...axis,
        splits: (_, __, low, high) => (log ? logTicks(low, high, (height - 28) / 20) : ticks(low, high, (height - 28) / 20, 0)),
        label: log && !/\blog\b/.test(yLabel) ? `${yLabel} (log)` : yLabel,
        labelFont: FONT,
        labelSize: 18,
        size: 62,
        space: 1,
        filter: (_, splits) => splits,
        values: labelled(1, yTick),
      },
    ],
    series: [{}, ...lines.map(({ colour, dash }) => ({
      stroke: colour,
      width: 1.5,
      dash: dash === true ? [5, 4] : dash || undefined,
      points: { size: 4, fill: colour, filter: lonePoints },
    }))],
    hooks: { draw: [(plot) => drawMarks(plot, lines, log), describeAxes] },
  };
  const plot = new uPlot(options, data, body);

  function describe(x) {
    const at = data[0][nearest(data[0], x)];
    if (at === undefined) return null;
    const rows = lines.filter((line) => line.x.length).map((line) => {
      const i = nearest(line.x, at);
      const elsewhere = line.x[i] === at ? "" : ` (${xLabel} ${line.x[i]})`;
      return el("div", null, key(line.colour, `${line.label}: ${exact(line.y[i])}${elsewhere}`, line.dash));
    });
    return el("div", null, el("b", null, `${xLabel} ${at}`), rows);
  }

  /** The numbers at the cursor, which need no hovering. */
  function read() {
    const parts = lines.filter((line) => !range && state.step !== null && line.x.length).map((line) => {
      const i = nearest(line.x, state.step);
      return key(line.colour, `${format(line.y[i])}${line.x[i] === state.step ? "" : ` at ${line.x[i]}`}`, line.dash);
    });
    reading.replaceChildren(...(parts.length ? [`step ${state.step}`, ...parts] : []));
  }

  read();
  const pointer = followPointer(plot.over, { describe, stops: data[0], range });
  const subscriptions = [subscribe(["from", "to", "theme"], () => plot.setData(data)), subscribe(["step"], read)];
  const resizes = new ResizeObserver(() => plot.setSize(size()));
  resizes.observe(body);
  return {
    element,
    destroy() {
      resizes.disconnect();
      for (const unsubscribe of subscriptions) unsubscribe();
      pointer.destroy();
      plot.destroy();
      element.remove();
    },
  };
}

/** A point with no neighbour makes no line, so it needs a dot even where the other points have none. */
function lonePoints(plot, series, allShown) {
  if (allShown) return null;
  const ys = plot.data[series];
  const own = [...ys.keys()].filter((i) => ys[i] !== undefined);
  const lone = own.filter((i, n) => ys[i] !== null && ys[own[n - 1]] == null && ys[own[n + 1]] == null);
  return lone.length ? lone : null;
}
