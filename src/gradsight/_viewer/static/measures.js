// What only some layers have: attention by head, load by expert, and a recurrent weight's gates.

import { seriesColour } from "./colours.js";
import { exact, toNumber } from "./dom.js";
import { heatMap } from "./heat.js";
import { box, choice, KINDS, percent, rowHeightFor, section, shortName } from "./layer_parts.js";
import { lineChart } from "./lines.js";

const HEIGHT = 200; // aimed at, in pixels

function byUnit(parent, { title, unit, legend, step, values, write = exact }) {
  return heatMap(parent, {
    title,
    yLabel: unit,
    legend,
    log: false,
    rows: values.map((_, i) => ({ label: `${i}` })),
    first: step,
    last: step,
    values,
    rowHeight: rowHeightFor(values.length, HEIGHT),
    describe: (row, column) => `${unit} ${row}, step ${step[column]}: ${legend} ${write(values[row][column])}`,
  });
}

/** @type {(parent: Element, view: import("./layer_parts.js").View) => import("./layer_parts.js").Drawn[]} */
export function showAttention(parent, { layer }) {
  const { max_logit: logits, entropy } = layer.measures;
  if (!logits || !entropy) return [];
  const row = box(section(parent, "attention", "Attention").body, "layer-row");
  const [left, right] = [box(row, "layer-cell"), box(row, "layer-cell")];
  return [
    byUnit(left, { title: "largest logit by head", unit: "head", legend: "logit", ...logits }),
    byUnit(right, { title: "entropy by head", unit: "head", legend: "nats", ...entropy }),
  ];
}

/** @type {(parent: Element, view: import("./layer_parts.js").View) => import("./layer_parts.js").Drawn[]} */
export function showExperts(parent, { layer }) {
  const { load } = layer.measures;
  if (!load) return [];
  const totals = load.step.map((_, i) => load.values.reduce((sum, tokens) => sum + toNumber(tokens[i]), 0));
  const values = load.values.map((tokens) => tokens.map((count, i) => count / totals[i]));
  const cell = box(section(parent, "experts", "Experts").body, "layer-cell");
  return [byUnit(cell, { title: "load by expert", unit: "expert", legend: "share", step: load.step, values, write: percent })];
}

/** @type {(parent: Element, view: import("./layer_parts.js").View) => import("./layer_parts.js").Drawn[]} */
export function showGates(parent, { layer }) {
  if (!layer.gates.length) return [];
  const { body, controls } = section(parent, "gates", "Gates");
  const names = [...new Set(layer.gates.map(({ name }) => name))];
  const name = choice(controls, "Of", "gatesOf", names.map((each) => [each, shortName(each, layer)]));
  const kinds = [...Map.groupBy(layer.gates.filter((gate) => gate.name === name), ({ kind }) => kind)];
  const row = box(body, "layer-row");
  const cells = kinds.map(() => box(row, "layer-cell"));
  return kinds.map(([kind, gates], i) =>
    lineChart(cells[i], {
      title: `${shortName(name, layer)} ${KINDS[kind]} by gate`,
      yLabel: "RMS",
      log: gates.some(({ value }) => value.some((each) => each > 0)),
      height: 150,
      series: gates.map(({ gate, step, value }, place) => ({ label: gate, x: step, y: value, colour: seriesColour(place) })),
    }),
  );
}
