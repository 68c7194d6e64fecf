// Curves of the single weights that `elements=` chose.

import { seriesColour } from "./colours.js";
import { el } from "./dom.js";
import { box, choice, note, section, shortName, titleOf, twin } from "./layer_parts.js";
import { lineChart } from "./lines.js";

const AT_ONCE = 6; // more curves than this cannot be told apart by colour

function seriesOf(tensor, elements, runs) {
  const own = runs.findIndex(({ layer }) => layer.tensors.includes(tensor));
  return runs.flatMap((run, place) => {
    const same = twin(run.layer, tensor);
    return elements.flatMap((element, i) => {
      const curve = same?.elements?.[element];
      if (!curve) return [];
      return {
        label: runs.length > 1 ? `${element} ${run.name}` : element,
        x: curve.step,
        y: curve.value,
        colour: seriesColour(i),
        dash: place === own ? undefined : [2 + 3 * place, 4],
      };
    });
  });
}

/** The elements to draw, a few at a time. */
function chooseElements(parent, name, all) {
  const pages = [];
  for (let i = 0; i < all.length; i += AT_ONCE) pages.push(all.slice(i, i + AT_ONCE));
  const options = pages.map((page) => [page[0], page.length > 1 ? `${page[0]} to ${page.at(-1)}` : page[0]]);
  const first = choice(parent, name, "elements", options);
  return pages.find((page) => page[0] === first);
}

/**
 * @param {Element} parent
 * @param {import("./layer_parts.js").View} view
 * @returns {import("./layer_parts.js").Drawn[]}
 */
export function showElements(parent, { layer, runs, thinned }) {
  const weight = layer.tensors.find(({ kind }) => kind === "weight");
  if (!weight) return [];
  const { body } = section(parent, "elements", "Single weights");
  const tensors = layer.tensors.filter(({ elements }) => Object.keys(elements ?? {}).length);
  if (!tensors.length) {
    const index = weight.shape?.length ? `[${weight.shape.map(() => 0).join(", ")}]` : "";
    const call = `gs.watch(model, elements=${JSON.stringify(weight.name + index)})`;
    const start = thinned ? "This thinned page holds none. " : "";
    note(body, `${start}To follow single weights, record them with `, el("code", {}, call), ".");
  }
  return [...Map.groupBy(tensors, ({ name }) => name)].flatMap(([name, kinds]) => {
    const elements = chooseElements(body, shortName(name, layer), Object.keys(kinds[0].elements));
    const row = box(body, "layer-row");
    const cells = kinds.map(() => box(row, "layer-cell"));
    return kinds.map((tensor, i) =>
      lineChart(cells[i], {
        title: titleOf(tensor, layer),
        yLabel: "value",
        log: false,
        series: seriesOf(tensor, elements, runs),
      }),
    );
  });
}
