// How a recurrent layer's gradient fades or grows on its way back through a sequence.

import { seriesColour } from "./colours.js";
import { el, exact, format, toNumber } from "./dom.js";
import { heatMap } from "./heat.js";
import { atCursor, atStep, box, chooseTensor, columnOf, lacking, rowHeightFor, section, titleOf, twin } from "./layer_parts.js";
import { lineChart } from "./lines.js";
import { set, state } from "./state.js";
import { nearest } from "./steps.js";

const HEIGHT = 200; // aimed at, in pixels
const MOST_ROWS = 200;

const lineOf = ({ step, time, norm }, prefix) => ({ label: `${prefix}step ${step}`, x: time, y: norm });

/** This run at one step, each other run at its nearest, and this run at the steps that are kept. */
function seriesAt(column, kept, tensor, runs) {
  const now = runs.flatMap((run) => {
    const same = twin(run.layer, tensor);
    if (!same?.time?.step.length) return [];
    const its = same === tensor ? column : columnOf(same.time, nearest(same.time.step, column.step));
    return { ...lineOf(its, runs.length > 1 ? `${run.name}, ` : ""), colour: seriesColour(run.index) };
  });
  const others = kept.filter(({ step }) => step !== column.step);
  return [...now, ...others.map((each, i) => ({ ...lineOf(each, ""), colour: seriesColour(runs.length + i), dash: true }))];
}

function keepButtons(step) {
  const isKept = state.kept.includes(String(step));
  return [
    !isKept && el("button", { title: "Then move the cursor, to lay another step over it", onclick: () => set({ kept: [...state.kept, String(step)] }) }, "Keep this step"),
    state.kept.length > 0 && el("button", { onclick: () => set({ kept: [] }) }, "Clear"),
  ];
}

function ends(times, norms) {
  const at = (i) => `${format(norms.at(i))} at time ${times.at(i)}`;
  return times.length > 1 ? `The norm is ${at(0)}, and ${at(-1)}.` : "";
}

/** Rows of times, the latest on top. Each cell is the [time, norm] with the largest norm. */
function rowsOf({ time, norm }) {
  const times = [...new Set(time.flat())].sort((a, b) => b - a);
  const width = Math.ceil(times.length / MOST_ROWS);
  const rowOf = new Map(times.map((each, i) => [each, Math.floor(i / width)]));
  const rows = times.filter((_, i) => i % width === 0).map((each) => ({ label: `${each}`, cells: time.map(() => null) }));
  time.forEach((sequence, column) =>
    sequence.forEach((each, i) => {
      const [{ cells }, value] = [rows[rowOf.get(each)], toNumber(norm[column][i])];
      if (!cells[column] || Number.isNaN(value) || value > cells[column][1]) cells[column] = [each, value];
    }),
  );
  return rows;
}

/**
 * @param {Element} parent
 * @param {import("./layer_parts.js").View} view
 * @returns {import("./layer_parts.js").Drawn[]}
 */
export function showThroughTime(parent, view) {
  const { layer, runs } = view;
  const states = layer.tensors.filter(({ kind }) => kind.startsWith("state"));
  if (!states.length) return [];
  const { body, controls } = section(parent, "time", "Through time");
  const tensors = states.filter(({ time }) => time?.step.length);
  if (!tensors.length) {
    lacking(body, view, "norms through time");
    return [];
  }
  const tensor = chooseTensor(controls, layer, tensors, "time", "state_grad");
  const { step } = tensor.time;
  const title = titleOf(tensor, layer);
  const row = box(body, "layer-row");
  const [left, right] = [box(row, "layer-cell"), box(row, "layer-cell")];
  const [holder, words] = [box(left, ""), box(left, "layer-note")];

  const kept = Promise.all(state.kept.map((each) => atStep(tensor, "time", Number(each))));
  const curve = atCursor(tensor, "time", (column, when) => {
    words.textContent = ends(column.time, column.norm);
    const options = { title: `${title} at ${when}`, xLabel: "time", yLabel: "L2 norm", log: true, height: HEIGHT + 20 };
    const draw = (others) => lineChart(holder, { ...options, controls: keepButtons(column.step), series: seriesAt(column, others, tensor, runs) });
    let chart = draw([]);
    kept.then((others) => {
      if (!others.length || !chart.element.isConnected) return;
      chart.destroy();
      chart = draw(others.filter(Boolean));
    });
    return { destroy: () => chart.destroy() };
  });
  const rows = rowsOf(tensor.time);
  const map = heatMap(right, {
    title: `${title} over training`,
    yLabel: "time",
    legend: "L2 norm",
    rows,
    first: step,
    last: step,
    values: rows.map(({ cells }) => cells.map((cell) => cell?.[1] ?? null)),
    rowHeight: rowHeightFor(rows.length, HEIGHT),
    describe(row, column) {
      const cell = rows[row].cells[column];
      if (!cell) return `step ${step[column]}: the sequence is shorter`;
      return `time ${cell[0]}, step ${step[column]}: norm ${exact(cell[1])}`;
    },
  });
  return [curve, map];
}
