// A heat map of a layer's neurons against steps, which can be sorted and marks the dead.

import { counted, el, exact, toNumber } from "./dom.js";
import { heatMap } from "./heat.js";
import { box, choice, chooseTensor, lacking, note, percent, rowHeightFor, section, titleOf } from "./layer_parts.js";
import { linkTo } from "./state.js";

const HEIGHT = 260; // aimed at, in pixels
const WORD_HEIGHT = 14;
const FEW_STEPS = 100;
const MOST_OPEN = 8; // steps at which neurons died, whose list needs no click

/** @type {(layer: import("./layer_parts.js").Layer) => number} 0 where it is not known. */
export const neuronCount = (layer) =>
  (layer.tensors.find(({ name, neurons }) => name === layer.name && neurons)?.neurons.total ?? 0);

/** The first and last of each run of consecutive numbers. */
function stretches(rising) {
  const found = [];
  for (const number of rising) {
    if (found.at(-1)?.[1] === number - 1) found.at(-1)[1] = number;
    else found.push([number, number]);
  }
  return found;
}

/** Such as "0–3, 7". */
function ranges(indices) {
  return stretches(indices).map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}

/** Low rows have no label of their own, so a bracket beside the map marks the dead. */
function markDead(plot, neurons, rowHeight) {
  for (const [first, last] of stretches(neurons.flatMap(({ dead }, row) => (dead ? row : [])))) {
    const height = (last - first + 1) * rowHeight;
    const style = { top: `${first * rowHeight}px`, height: `${height}px` };
    plot.append(el("div", { className: "layer-dead", style }, height >= WORD_HEIGHT && "dead"));
  }
}

function sayWhoIsDead(parent, layer) {
  const [dead, total] = [layer.dead.length, neuronCount(layer)];
  if (!dead) return total && !layer.no_gradient && note(parent, "No neuron is dead.");
  const count = total ? `${dead} of ${counted(total, "neuron")}` : counted(dead, "neuron");
  const share = total ? ` (${percent(dead / total)})` : "";
  const alarm = el("strong", { className: "layer-alarm" }, `${count} ${dead === 1 ? "is" : "are"} dead${share}`);
  note(parent, alarm, `: ${ranges(layer.dead)}. To the run's end, their output or gradient is exactly 0 for every example.`);
  const bySteps = [...Map.groupBy(layer.dead, (_, i) => layer.died[i])].sort(([a], [b]) => a - b);
  const items = bySteps.map(([step, neurons]) => el("li", null, el("a", linkTo({ step, from: null, to: null }), `from step ${step}`), `: ${ranges(neurons)}`));
  parent.append(el("details", { className: "layer-note deaths", open: items.length <= MOST_OPEN }, el("summary", null, "When each died"), el("ul", null, items)));
}

/** The mean RMS over the steps where it is finite. */
function size(row) {
  const finite = row.filter(Number.isFinite);
  return finite.reduce((sum, value) => sum + value, 0) / (finite.length || 1);
}

function sorted(neurons, order) {
  const bySize = (a, b) => b.size - a.size;
  const byLife = (a, b) => b.dead - a.dead || (a.dead ? a.died - b.died : bySize(a, b));
  return neurons.toSorted({ index: () => 0, size: bySize, dead: byLife }[order]);
}

/**
 * @param {Element} parent
 * @param {import("./layer_parts.js").View} view
 * @returns {import("./layer_parts.js").Drawn[]}
 */
export function showNeurons(parent, view) {
  const { layer } = view;
  const outputs = layer.tensors.filter(({ kind }) => kind.startsWith("activation"));
  if (!outputs.length) return [];
  const { body, controls } = section(parent, "neurons", "Neurons");
  sayWhoIsDead(body, layer);
  const tensors = outputs.filter(({ neurons }) => neurons?.step.length);
  if (!tensors.length) {
    lacking(body, view, "values by neuron");
    return [];
  }

  const dead = new Map(layer.dead.map((neuron, i) => [neuron, layer.died[i]]));
  // A dead ReLU has an output of 0 and may still be sent a gradient: show what tells.
  const isZeroNow = ({ index, rms }) => index.some((each, i) => dead.has(each) && rms[i].at(-1) === 0);
  const liked = tensors.find(({ neurons }) => isZeroNow(neurons))?.kind ?? "activation_grad";
  const tensor = chooseTensor(controls, layer, tensors, "neurons", liked);
  const orders = [["index", "index"], ["size", "size"], ["dead", "dead first"]];
  const order = choice(controls, "Sort by", "sort", orders, dead.size ? "dead" : "index");

  const { step, index, rms, mean, zeros, total } = tensor.neurons;
  const neurons = sorted(
    index.map((each, place) => {
      const values = rms[place].map(toNumber);
      const isDead = tensor.name === layer.name && dead.has(each);
      return { index: each, place, values, dead: isDead, died: dead.get(each), size: size(values) };
    }),
    order,
  );
  if (index.length < total) note(body, `The map shows ${index.length} of ${counted(total, "neuron")}.`);

  if (step.length < Math.min(tensor.histograms?.step.length ?? 0, FEW_STEPS) && !view.thinned) {
    note(body, "A wide layer has its neurons at few steps, to save disk. Recording with ", el("code", {}, "every=N"), " keeps them all.");
  }

  const label = (neuron) => `${neuron.index}${neuron.dead ? ` (dead from step ${neuron.died})` : ""}`;
  const rowHeight = rowHeightFor(neurons.length, HEIGHT);
  const chart = heatMap(box(body, "layer-cell"), {
    title: `${titleOf(tensor, layer)} by neuron`,
    yLabel: "neuron",
    legend: "RMS",
    rows: neurons.map((neuron) => ({ label: `${neuron.index}` })),
    first: step,
    last: step,
    values: neurons.map(({ values }) => values),
    rowHeight,
    describe(row, column) {
      const { place, values } = neurons[row];
      const share = zeros[place][column];
      return (
        `neuron ${label(neurons[row])}, step ${step[column]}: RMS ${exact(values[column])}, ` +
        `mean ${exact(mean[place][column])}, ${percent(share)} zeros`
      );
    },
  });
  markDead(chart.element.querySelector(".plot"), neurons, rowHeight);
  return [chart];
}
