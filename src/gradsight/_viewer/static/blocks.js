// A grid of a model's repeated blocks against their parts, at one step.

import { INF_COLOUR, NAN_COLOUR, ZERO_COLOUR, diverging } from "./colours.js";
import { el, exact, format, toNumber } from "./dom.js";
import { columnInView, stepsOf } from "./heat.js";
import { METRICS } from "./layer_map.js";
import { showTooltip } from "./pointer.js";
import { linkTo, state, subscribe } from "./state.js";

const FEWEST_BLOCKS = 3;
const MOST_COLUMNS = 96; // With more blocks, a column shows the oddest of several.
const DECADES = 1; // on each side of a part's median

function median(values) {
  const rising = values.filter((value) => Number.isFinite(value) && value > 0).sort((a, b) => a - b);
  return Math.sqrt(rising[(rising.length - 1) >> 1]) * Math.sqrt(rising[rising.length >> 1]);
}

/** Parts differ by decades, which would hide a trend within each. So a cell is set against its own part. */
function colourOf(value, usual) {
  if (value === null) return "none"; // Grey would pass for the median.
  if (!Number.isFinite(value)) return Number.isNaN(value) ? NAN_COLOUR : INF_COLOUR;
  return value === 0 ? ZERO_COLOUR : diverging(Math.log10(value / usual) / DECADES);
}

function cellsOf(places, { overview, metric, run }, column, width) {
  const values = places.map((place) => toNumber(overview.heat[metric][place]?.[column]));
  const usual = median(values);
  const oddity = (i) => (values[i] === null ? -1 : Number.isNaN(values[i]) ? Infinity : Math.abs(Math.log(values[i] / usual)) || 0);
  return Array.from({ length: Math.ceil(places.length / width) }, (_, cell) => {
    const own = [...places.keys()].slice(cell * width, (cell + 1) * width);
    const block = own.reduce((oddest, i) => (oddity(i) > oddity(oddest) ? i : oddest));
    const [name, value] = [overview.layers[places[block]]?.name, values[block]];
    const style = { background: colourOf(value, usual) };
    if (name === undefined) return el("i", { style });
    const words = `${name}\n${METRICS[metric].unit} ${exact(value)}${value > 0 && value < Infinity ? `, ${format(value / usual)} times the median of the blocks` : ""}`;
    const onpointermove = ({ clientX, clientY }) => showTooltip(words, clientX, clientY);
    return el("a", { ...linkTo({ run_name: run.name, layer: name }), style, tabIndex: -1, "aria-label": words, onpointermove });
  });
}

function legend() {
  const ramp = el("i", { class: "ramp", style: { background: `linear-gradient(to right, ${[-1, -0.5, 0, 0.5, 1].map(diverging)})` } });
  return el("div", { class: "legend" }, el("span", { class: "key" }, "against its row's median"), el("span", { class: "key" }, "÷10", ramp, "×10"));
}

function showGrid(parent, { pattern, blocks, parts }, map) {
  const { first, last, heat } = map.overview;
  const known = parts.filter(([, places]) => places.some((place) => heat[map.metric][place]?.some((value) => value !== null)));
  if (blocks.length < FEWEST_BLOCKS || !known.length) return [];
  const width = Math.ceil(blocks.length / MOST_COLUMNS);
  const title = `Blocks: ${pattern}`;
  const readAt = el("span", { class: "read-at" });
  const style = { gridTemplateColumns: `fit-content(45%) repeat(${Math.ceil(blocks.length / width)}, minmax(0, 1fr))` };
  const grid = el("div", { class: "block-grid", style, onpointerleave: () => showTooltip(null) });
  const stem = pattern.includes("*") ? pattern.slice(0, pattern.indexOf("*")).replace(/[^./]*$/, "") : "";
  const ends = el("div", { class: "block-ends" }, [blocks[0], blocks.at(-1)].map((name) => el("span", { title: name }, name.slice(stem.length))));
  const caption = el("figcaption", null, el("h3", { title }, title), readAt, legend());
  const element = parent.appendChild(el("figure", { class: "chart blocks", role: "figure", "aria-label": title }, caption, grid));

  function draw() {
    const column = columnInView(first, last, heat[map.metric]);
    readAt.textContent = column >= 0 ? stepsOf(first[column], last[column]) : `step ${state.step ?? ""}: no record`;
    const rows = known.flatMap(([part, places]) => [el("span", { title: part }, el("bdi", null, part)), ...cellsOf(places, map, column, width)]);
    grid.replaceChildren(...rows, el("span"), ends);
  }

  draw();
  const unsubscribe = subscribe(["step", "from", "to"], draw);
  return {
    destroy() {
      unsubscribe();
      if (grid.matches(":hover")) showTooltip(null);
      element.remove();
    },
  };
}

/** @type {(overview: object) => boolean} */
export const hasBlocks = ({ outline }) => Boolean(outline?.stacks.some(({ blocks }) => blocks.length >= FEWEST_BLOCKS));

/**
 * @param {HTMLElement} parent
 * @param {object} map the chosen run's, from `planMaps`
 * @returns {{destroy: () => void}[]}
 */
export function showBlocks(parent, map) {
  return (map.overview.outline?.stacks ?? []).flatMap((stack) => showGrid(parent, stack, map));
}
