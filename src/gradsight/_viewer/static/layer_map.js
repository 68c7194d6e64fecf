// The heat map of layers against steps: one for each run, on one colour scale.

import { el, exact } from "./dom.js";
import { heatMap, stepsOf } from "./heat.js";
import { arrange } from "./rows.js";
import { colourScale } from "./scale.js";
import { runs } from "./source.js";
import { linkTo, set, state } from "./state.js";

const METRICS = {
  activation_grad: { title: "Activation gradient", unit: "RMS" },
  weight_grad: { title: "Weight gradient", unit: "RMS" },
  update_ratio: { title: "Update / weight", unit: "ratio" },
};
const MOST_STACKED_ROWS = 60; // With more, only the chosen run's map is shown.
const HEIGHT = 340;

const has = (overview, metric, test) => overview.heat[metric]?.some((row) => row.some(test));

function chosenMetric(overview) {
  if (Object.hasOwn(METRICS, state.metric)) return state.metric;
  return Object.keys(METRICS).find((metric) => has(overview, metric, (value) => value !== null)) ?? "activation_grad";
}

function metricButtons(overview, chosen) {
  const buttons = Object.entries(METRICS).map(([metric, { title }]) =>
    el(
      "button",
      { "aria-pressed": String(metric === chosen), dataset: { metric, key: metric }, onclick: () => set({ metric }) },
      title,
      has(overview, metric, (value) => typeof value === "string") && el("span", { class: "alarming", title: "Has NaN or Inf" }, " ●"),
    ),
  );
  return el("div", { class: "segments", role: "group", "aria-label": "Colour by" }, buttons);
}

function toggle(group) {
  const others = state.folded.filter((name) => name !== group);
  set({ folded: state.folded.includes(group) ? others : [...others, group] });
}

function foldButton(group, isOpen) {
  const label = `${isOpen ? "Fold" : "Unfold"} ${group}`;
  const props = { title: label, "aria-label": label, "aria-expanded": String(isOpen), dataset: { group, key: `fold ${group}` } };
  return el("button", { ...props, onclick: () => toggle(group) });
}

function label({ name, members, isFolded, groups }, run, findings) {
  const blamed = findings.find(({ layer }) => members.some((member) => member.name === layer));
  return el(
    "div",
    { class: `layer-name ${blamed?.severity ?? ""}`, title: blamed ? `${name}: ${blamed.code}` : name },
    groups.map((group) => (group.starts ? foldButton(group.name, true) : el("i", { class: "guide" }))),
    isFolded && foldButton(name, false),
    isFolded
      ? el("span", { class: "name" }, name)
      : el("a", { ...linkTo({ run, layer: name }), class: "name", dataset: { layer: name, key: `${run} ${name}` } }, name),
    el("span", { class: "type" }, isFolded ? `${members.length} layers` : members[0].type),
  );
}

function rowsOf({ layers, heat }, metric) {
  const all = layers.map((layer, i) => ({ ...layer, values: heat[metric]?.[i] ?? [] }));
  return all.filter(({ weights }) => metric === "activation_grad" || weights.length);
}

/** Room for the longest name, with its type, but no more than 40% of the page. */
function gutter(rows, width) {
  const needs = rows.map(({ name, groups, members }) => 7.3 * name.length + 14 * groups.length + 6 * (members[0].type?.length ?? 0));
  return Math.round(Math.max(110, Math.min(Math.max(...needs) + 48, 0.4 * width)));
}

/**
 * Draw the maps, and set --gutter on `parent` so that the charts above line up with them.
 * @param {HTMLElement} parent
 * @param {(object | null | undefined)[]} overviews by run
 * @param {object[]} findings the chosen run's
 * @returns {{destroy: () => void}[]}
 */
export function showLayerMaps(parent, overviews, findings) {
  const metric = chosenMetric(overviews[state.run]);
  const { title, unit } = METRICS[metric];
  const maps = overviews
    .flatMap((overview, run) => (overview?.layers.length || run === state.run ? { run, overview, layers: rowsOf(overview, metric) } : []))
    .map((map) => ({ ...map, rows: arrange(map.layers, state.search, state.folded) }));
  const scale = colourScale(maps.flatMap(({ layers }) => layers.map(({ values }) => values)), true);
  const allRows = maps.flatMap(({ rows }) => rows);
  const shown = allRows.length <= MOST_STACKED_ROWS ? maps : maps.filter(({ run }) => run === state.run);
  parent.style.setProperty("--gutter", `${gutter(allRows, parent.clientWidth)}px`);

  return shown.map(({ run, overview, rows }, position) => {
    const { first, last } = overview;
    const chart = heatMap(parent, {
      title: runs.length > 1 ? `Layers of ${runs[run].name}` : "Layers",
      yLabel: "layers in forward order",
      legend: unit,
      controls: position === 0 && metricButtons(overviews[state.run], metric),
      rows: rows.map((row) => ({ label: label(row, run, run === state.run ? findings : []) })),
      rowHeight: Math.min(Math.max(Math.floor(HEIGHT / allRows.length), 16), 36),
      values: rows.map(({ values }) => values),
      run: runs[run],
      first,
      last,
      scale,
      describe(row, column) {
        const { name, isFolded, values } = rows[row];
        const value = values[column] == null ? "not recorded" : exact(values[column]);
        const isLargest = isFolded || first[column] < last[column];
        return `${name}\n${stepsOf(first[column], last[column])}\n${title}, ${isLargest ? "largest " : ""}${unit}: ${value}`;
      },
      onPick(row, _, byKey) {
        if (!byKey) return;
        if (rows[row].isFolded) toggle(rows[row].name);
        else set({ run, layer: rows[row].name });
      },
    });
    const nothing = state.search && !rows.length ? `No layer's name contains “${state.search}”.` : "None was recorded in these steps.";
    if (!rows.some(({ values }) => values.some((value) => value !== null))) chart.element.append(el("p", { class: "muted" }, nothing));
    return chart;
  });
}
