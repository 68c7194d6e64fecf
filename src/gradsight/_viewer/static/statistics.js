// A statistic of each of a layer's tensors against steps, with the other runs laid over.

import { seriesColour } from "./colours.js";
import { counted, el } from "./dom.js";
import { box, choice, section, titleOf, twin } from "./layer_parts.js";
import { lineChart } from "./lines.js";

const STATISTICS = {
  rms: { words: "RMS", columns: ["rms"], log: true },
  mean: { words: "mean", columns: ["mean"] },
  std: { words: "std", columns: ["std"], log: true },
  range: { words: "min and max", columns: ["max", "min"] },
  zeros: { words: "share of zeros", columns: ["zeros"] },
  broken: { words: "NaN and Inf count", columns: ["nans", "infs"] },
};

function seriesOf(tensor, runs, { words, columns }) {
  return runs.flatMap((run) => {
    const same = twin(run.layer, tensor);
    if (!same) return [];
    return columns.map((column, i) => ({
      label: [runs.length > 1 && run.name, columns.length > 1 && column].filter(Boolean).join(" ") || words,
      x: same.stats.step,
      y: same.stats[column],
      colour: seriesColour(run.index),
      dash: i ? [5, 4] : undefined,
    }));
  });
}

function sayWhatIsNotFinite(parent, { first_non_finite: first }) {
  if (!first) return;
  const counts = [[first.nans, "NaN"], [first.infs, "Inf"]].filter(([count]) => count);
  const words = counts.map((pair) => counted(...pair)).join(" and ");
  parent.append(el("p", { className: "layer-alarm" }, `First seen: ${words} at step ${first.step}`));
}

/**
 * @param {Element} parent
 * @param {import("./layer_parts.js").View} view
 * @returns {import("./layer_parts.js").Drawn[]}
 */
export function showStatistics(parent, { layer, runs }) {
  const { body, controls } = section(parent, "statistics", "Statistics");
  const options = Object.entries(STATISTICS).map(([key, { words }]) => [key, words]);
  const statistic = STATISTICS[choice(controls, "Statistic", "statistic", options)];

  const rowOf = ({ name, kind }) => `${kind.startsWith("state")} ${name}`;
  const rows = Map.groupBy(layer.tensors, rowOf);
  return [...rows.values()].flatMap((tensors) => {
    const row = box(body, "layer-row");
    const cells = tensors.map(() => box(row, "layer-cell")); // all first, so each knows its width
    return tensors.map((tensor, i) => {
      const series = seriesOf(tensor, runs, statistic);
      const chart = lineChart(cells[i], {
        title: titleOf(tensor, layer),
        yLabel: statistic.words,
        log: Boolean(statistic.log) && series.some(({ y }) => y.some((value) => value > 0)),
        height: 150,
        series,
      });
      sayWhatIsNotFinite(cells[i], tensor);
      return chart;
    });
  });
}
