// The heat map of layers against steps: one for each run, on one colour scale.

import { el, exact, menu } from "./dom.js";
import { heatMap, stepsOf } from "./heat.js";
import { differenceView } from "./parting.js";
import { arrange, depthOf } from "./rows.js";
import { colourScale } from "./scale.js";
import { linkTo, set, state } from "./state.js";

export const METRICS = {
  activation_grad: { title: "Activation gradient", unit: "RMS" },
  weight_grad: { title: "Weight gradient", unit: "RMS" },
  update_ratio: { title: "Update / weight", unit: "ratio" },
  difference: { title: "Difference", unit: "relative error" },
};
const ORDERS = [[null, "forward"], ["largest", "largest first"], ["smallest", "smallest first"]];
const [LOWEST_ROW, HIGHEST_ROW] = [11, 36];
const FRAME_HEIGHT = 100; // of a map, besides its rows

const has = (overview, metric, test) => overview.heat[metric]?.some((row) => row.some(test));

/** @type {(overview: object) => string} */
export function chosenMetric(overview) {
  if (Object.hasOwn(overview.heat, state.metric)) return state.metric;
  return Object.keys(METRICS).find((metric) => has(overview, metric, (value) => value !== null)) ?? "activation_grad";
}

function metricButtons(overview, chosen, canCompare) {
  const offered = Object.entries(METRICS).filter(([metric]) => metric !== "difference" || canCompare);
  const buttons = offered.map(([metric, { title }]) =>
    el(
      "button",
      { "aria-pressed": String(metric === chosen), dataset: { metric, key: metric }, onclick: () => set({ metric }) },
      title,
      has(overview, metric, (value) => typeof value === "string") && el("span", { class: "alarming", title: "Has NaN or Inf" }, " ●"),
    ),
  );
  return el("div", { class: "segments", role: "group", "aria-label": "Colour by" }, buttons);
}

function toggle(group, isOpen) {
  const [folded, opened] = [state.folded, state.opened].map((names) => names.filter((name) => name !== group));
  set(isOpen ? { folded: [...folded, group], opened } : { folded, opened: [...opened, group] });
}

function foldButton(group, isOpen) {
  const label = `${isOpen ? "Fold" : "Unfold"} ${group}`;
  const props = { title: label, "aria-label": label, "aria-expanded": String(isOpen), dataset: { group, key: `fold ${group}` } };
  return el("button", { ...props, onclick: () => toggle(group, isOpen) });
}

function levelMenu({ outline }) {
  const depth = outline ? depthOf(outline.tree) : 0;
  if (depth < 2) return null;
  const levels = Array.from({ length: depth }, (_, i) => [i + 1, `level ${i + 1}`]);
  return menu("Rows", [[null, "outline"], ...levels, [depth + 1, "every layer"]], state.depth, (chosen) => set({ depth: chosen, folded: [], opened: [] }));
}

/** The name less what the rows around it show. */
function shortened({ name, within }, stem) {
  if (within && name.startsWith(`${within}.`)) return name.slice(within.length + 1);
  return stem && name.startsWith(stem) ? `…${name.slice(stem.length)}` : name;
}

/** A long start that most rows share, such as peft's "base_model.model.". */
function sharedStem(rows) {
  const stems = [...(rows[rows.length >> 1]?.name.matchAll(/[./]/g) ?? [])].map(({ index, input }) => input.slice(0, index + 1));
  const stem = stems.findLast((each) => rows.filter(({ name }) => name.startsWith(each)).length > 0.8 * rows.length && stems.at(-1) !== each);
  return stem?.length > 12 ? stem : null;
}

function label(row, { run, findings, stem, twins }) {
  const { name, members, isFolded, within, groups } = row;
  const blamed = findings.find(({ layer }) => members.some((member) => member.name === layer));
  const notes = [name, blamed?.code, within && !blamed && "unlike the same layer of other blocks", !isFolded && twins.get(members[0].place)];
  const link = { ...linkTo({ run_name: run.name, layer: name }), class: "name", dataset: { layer: name, key: `${run.name} ${name}` } };
  return el(
    "div",
    { class: `layer-name ${blamed?.severity ?? ""} ${within ? "picked" : ""}`, title: notes.filter(Boolean).join("\n") },
    groups.map((group) => (group.starts ? foldButton(group.name, true) : el("i", { class: "guide" }))),
    isFolded && foldButton(name, false),
    isFolded ? el("span", { class: "name" }, shortened(row, stem)) : el("a", link, shortened(row, stem)),
    el("span", { class: "type" }, isFolded ? `${members.length} layers` : members[0].type),
  );
}

/** For each layer that stands for others, their names. */
function twinsOf({ outline, layers }) {
  const groups = Map.groupBy(outline?.twins ?? [], ([, kept]) => kept);
  return new Map([...groups].map(([kept, pairs]) => [kept, `the same tensor as ${pairs.map(([place]) => layers[place].name).join(", ")}`]));
}

/**
 * The maps' rows, the chosen run's first. Another run has no map if it has no row.
 * @param {{run: object, overview: object, findings: object[]}[]} views the chosen run's first
 * @param {import("./parting.js").Compared[]} compared
 * @returns {object[]}
 */
export function planMaps(views, compared) {
  const comparable = compared.filter(({ comparison }) => comparison.heat);
  const shown = state.metric === "difference" && comparable.length ? comparable.map((each) => differenceView(views[0], each)) : views;
  const metric = chosenMetric(shown[0].overview);
  const maps = shown.map((view) => {
    const { layers, heat } = view.overview;
    const all = layers.map((layer, place) => (["activation_grad", "difference"].includes(metric) || layer.weights.length ? { ...layer, place, values: heat[metric][place] } : undefined));
    const blamed = view.findings.map(({ layer }) => layers.findIndex(({ name }) => name === layer));
    const rows = arrange(view.overview, all, blamed);
    return { ...view, metric, canCompare: comparable.length > 0, layers: all.filter(Boolean), rows, stem: sharedStem(rows), twins: twinsOf(view.overview) };
  });
  return maps.filter(({ rows }, position) => position === 0 || rows.length);
}

/** @type {(maps: object[], width: number) => number} Room for the longest name, with its type, but no more than 40% of the width. */
export function gutterFor(maps, width) {
  const need = (row, stem) => 7 * shortened(row, stem).length + 14 * row.groups.length + 6 * (row.isFolded ? 11 : (row.members[0].type?.length ?? 0));
  const most = maps.flatMap(({ rows, stem }) => rows.map((row) => need(row, stem))).reduce((a, b) => Math.max(a, b), 0);
  return Math.round(Math.max(110, Math.min(most + 40, 0.4 * width)));
}

function whatIsHidden({ rows, layers }) {
  const hidden = layers.length - rows.filter(({ isFolded }) => !isFolded).length;
  return hidden && !state.search ? `; ${hidden.toLocaleString("en")} of ${layers.length.toLocaleString("en")} are hidden` : "";
}

/**
 * Draw the maps, with rows as high as lets them fit the window.
 * @param {HTMLElement} parent
 * @param {object[]} maps from `planMaps`
 * @returns {{destroy: () => void}[]}
 */
export function showLayerMaps(parent, maps) {
  const { title, unit } = METRICS[maps[0].metric];
  const scale = colourScale(maps.flatMap(({ layers }) => layers.map(({ values }) => values)), true);
  const room = innerHeight - (parent.getBoundingClientRect().bottom + scrollY) - FRAME_HEIGHT * maps.length - document.querySelector("body > footer").offsetHeight;
  const rowHeight = Math.min(Math.max(Math.floor(room / maps.flatMap(({ rows }) => rows).length), LOWEST_ROW), HIGHEST_ROW);

  return maps.map((map, position) => {
    const { run, overview, rows, metric } = map;
    const { first, last } = overview;
    const order = menu("Order", ORDERS, state.order ?? null, (chosen) => set({ order: chosen }));
    const chart = heatMap(parent, {
      title: map.against ? `Layers against ${map.against.name}` : maps.length > 1 ? `Layers of ${run.name}` : "Layers",
      yLabel: `layers${state.order ? `, ${state.order} first` : " in forward order"}${whatIsHidden(map)}`,
      legend: unit,
      log: !map.against, // No difference at all is no cause for alarm.
      controls: position === 0 && [metricButtons(map.own ?? overview, metric, map.canCompare), levelMenu(overview), order],
      rows: rows.map((row) => ({ label: label(row, map) })),
      rowHeight,
      values: rows.map(({ values }) => values),
      run,
      first,
      last,
      scale,
      describe(row, column) {
        const { name, isFolded, values } = rows[row];
        const value = values[column] == null ? "not recorded" : exact(values[column]);
        const isLargest = isFolded || first[column] < last[column];
        return `${name}\n${stepsOf(first[column], last[column])}\n${title}, ${isLargest ? "largest " : ""}${unit}: ${value}`;
      },
      onPick: (row) => (rows[row].isFolded ? toggle(rows[row].name, false) : set({ run_name: run.name, layer: rows[row].name })),
    });
    chart.element.classList.add("layers");
    const nothing = state.search && !rows.length ? `No layer's name or type contains “${state.search}”.` : "None was recorded in these steps.";
    if (!rows.some(({ values }) => values.some((value) => value !== null))) chart.element.append(el("p", { class: "muted" }, nothing));
    return chart;
  });
}
