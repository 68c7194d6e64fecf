// Where the chosen run parts from those that are laid over it: a line for each, and the map of their difference.

import { el } from "./dom.js";
import { linkTo, set, subscribe } from "./state.js";
import { stepRange } from "./steps.js";

/** @typedef {{run: object, comparison: object}} Compared Another run, and the answer about it. */

function line({ run, comparison: { parting, message, heat } }) {
  const place = parting?.layer != null && el("a", linkTo({ layer: parting.layer, step: parting.step }), "Open the layer");
  return el("p", { class: heat ? "" : "muted" }, el("b", null, `With ${run.name} as b: `), message, " ", place);
}

/** @type {(compared: Compared[]) => HTMLElement[]} */
export const partingCard = (compared) => (compared.length ? [el("section", { class: "card partings", "aria-label": "Comparison" }, compared.map(line))] : []);

/**
 * @param {HTMLElement} chart
 * @param {Compared[]} compared
 * @returns {{destroy: () => void}}
 */
export function markPartings(chart, compared) {
  const parted = compared.filter(({ comparison }) => comparison.parting);
  const marks = parted.map(({ run, comparison: { parting } }) => {
    const label = `Parts from ${run.name} at step ${parting.step}, at ${parting.name}`;
    return el("button", { class: "parting", title: label, "aria-label": label, onclick: () => set({ step: parting.step }) });
  });
  const place = () => {
    const [left, right] = stepRange();
    parted.forEach(({ comparison: { parting } }, i) => {
      marks[i].hidden = parting.step < left || parting.step > right;
      marks[i].style.left = `${((parting.step - left) / (right - left)) * 100}%`;
    });
  };
  chart.querySelector(".lines").append(el("div", { class: "parting-marks" }, marks));
  place();
  return { destroy: subscribe(["from", "to"], place) };
}

/** @type {(view: object, compared: Compared) => object} The chosen run's view, with the difference for its map. */
export function differenceView(view, { run, comparison: { first, last, heat, parting } }) {
  const rows = new Map(heat);
  const difference = view.overview.layers.map(({ name }) => rows.get(name) ?? first.map(() => null));
  const findings = parting ? [{ layer: parting.layer, code: "parts here", severity: "warning" }] : [];
  return { ...view, findings, against: run, own: view.overview, overview: { ...view.overview, first, last, heat: { difference } } };
}
