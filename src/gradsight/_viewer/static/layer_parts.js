// What the sections of a layer's page share: headings, choices, and words for tensors.

import { el } from "./dom.js";
import { chosenRun, get, isLive, optimizerOf } from "./source.js";
import { set, state, subscribe } from "./state.js";
import { nearest } from "./steps.js";

/**
 * @typedef {{name: string, kind: string, shape: number[], stats: object, histograms: ?object,
 *   neurons: ?object, time: ?object, elements: ?object, first_non_finite: ?object}} Tensor
 * @typedef {{name: string, facts: object, tensors: Tensor[], gates: object[], measures: object,
 *   dead: number[], died: number[], no_gradient: ?{since: ?number}}} Layer
 * @typedef {{destroy: () => void}} Drawn
 * @typedef {object} View What a section is drawn from.
 * @property {Layer} layer
 * @property {{index: number, name: string, layer: Layer}[]} runs The runs that have this layer.
 * @property {?string} thinned What an exported page says that it left out.
 */

/** Each kind in words, in the order of the page. */
export const KINDS = {
  activation: "output",
  activation_grad: "output gradient",
  state: "state",
  state_grad: "state gradient",
  weight: "value",
  weight_grad: "gradient",
  update: "update",
};

/** @type {(name: string, layer: Layer) => string} The name less its layer's. */
export const shortName = (name, layer) =>
  [`${layer.name}/`, `${layer.name}.`].some((start) => name.startsWith(start))
    ? name.slice(layer.name.length + 1)
    : name;

/** @type {(tensor: Tensor, layer: Layer) => string} Such as "kernel gradient". */
export const titleOf = ({ name, kind }, layer) =>
  name === layer.name && !["weight", "weight_grad", "update"].includes(kind)
    ? KINDS[kind]
    : `${shortName(name, layer)} ${KINDS[kind]}`;

/** @type {(share: number) => string} */
export const percent = (share) => `${Number((share * 100).toPrecision(3))}%`;

/** @type {(parent: Element, className: string, ...children: (Node|string)[]) => HTMLElement} */
export const box = (parent, className, ...children) =>
  parent.appendChild(el("div", { className }, ...children));

/** @type {(parent: Element, ...words: (Node|string)[]) => HTMLElement} */
export const note = (parent, ...words) =>
  parent.appendChild(el("p", { className: "layer-note" }, ...words));

/** @type {(parent: Element, view: View, what: string) => void} Say why a part is not drawn. */
export function lacking(parent, view, what) {
  const thinned = `This exported page was thinned, and holds no ${what} for this layer.`;
  if (view.thinned) note(parent, thinned, " See them with ", el("code", {}, "gradsight view"), ".");
  else note(parent, `No ${what} were recorded for this layer in these steps.`);
}

/**
 * @param {Element} parent
 * @param {string} id
 * @param {string} heading
 * @returns {{body: HTMLElement, controls: HTMLElement}}
 */
export function section(parent, id, heading) {
  const controls = el("div", { className: "layer-controls" }, el("h3", {}, heading));
  const body = el("section", { id: `layer-${id}`, className: "layer-section" }, controls);
  return { body: parent.appendChild(body), controls };
}

/**
 * Buttons that set one key of the state, and so of the URL.
 * @param {Element} parent
 * @param {string} label
 * @param {string} key
 * @param {[string, string][]} options Each value with its words.
 * @param {string} [usual] Stands where the state holds none of the values.
 * @returns {string} The chosen value.
 */
export function choice(parent, label, key, options, usual = options[0][0]) {
  const chosen = options.find(([value]) => value === String(state[key]))?.[0] ?? usual;
  if (options.length === 1) return chosen;
  const group = box(parent, "layer-choice", el("span", {}, label));
  Object.assign(group, { role: "group", ariaLabel: label });
  for (const [value, words] of options) {
    const button = group.appendChild(el("button", { type: "button" }, words));
    button.ariaPressed = String(value === chosen);
    button.onclick = () => set({ [key]: value });
  }
  return chosen;
}

/**
 * Choose among tensors, by name and then by kind.
 * @param {Element} parent
 * @param {Layer} layer
 * @param {Tensor[]} tensors
 * @param {string} key The state's keys are this with "Of" and "Kind".
 * @param {string} liked The kind to show until another is chosen.
 * @returns {Tensor}
 */
export function chooseTensor(parent, layer, tensors, key, liked) {
  const names = [...new Set(tensors.map(({ name }) => name))];
  const words = (name) => (name === layer.name ? "layer" : shortName(name, layer));
  const name = choice(parent, "Of", `${key}Of`, names.map((each) => [each, words(each)]));
  const named = tensors.filter((tensor) => tensor.name === name);
  const usual = named.find(({ kind }) => kind === liked) ?? named[0];
  const kinds = named.map(({ kind }) => [kind, KINDS[kind]]);
  const kind = choice(parent, "Show", `${key}Kind`, kinds, usual.kind);
  return named.find((tensor) => tensor.kind === kind);
}

/** @type {(layer: Layer, tensor: Tensor) => Tensor | undefined} The same tensor in another run. */
export const twin = (layer, tensor) =>
  layer.tensors.find(({ name, kind }) => name === tensor.name && kind === tensor.kind);

/** @type {(rows: number, height: number) => number} The row height that about fills `height`. */
export const rowHeightFor = (rows, height) => Math.min(20, Math.max(1, Math.round(height / rows)));

/** @type {(part: object, column: number) => object} One step of a tensor's `histograms` or `time`. */
export const columnOf = (part, column) => Object.fromEntries(Object.entries(part).map(([key, values]) => [key, values[column]]));

/**
 * A tensor's `histograms` or `time` at one step. A page has them at some steps, and the server has the rest.
 * @param {Tensor} tensor
 * @param {"histograms" | "time"} part
 * @param {number} step
 * @returns {Promise<object | null>} null if it cannot be had
 */
export async function atStep(tensor, part, step) {
  if (tensor[part].step.includes(step)) return columnOf(tensor[part], tensor[part].step.indexOf(step));
  const run = chosenRun();
  const question = { run_name: run.name, optimizer: optimizerOf(run), name: state.layer, from: step, to: step };
  const layer = isLive ? await get("layer", question).catch(() => null) : null;
  const found = layer && twin(layer, tensor)?.[part];
  return found?.step.length ? columnOf(found, 0) : null;
}

/**
 * Keep a chart at the cursor's step, or with no cursor near the zoom's end.
 * @param {Tensor} tensor
 * @param {"histograms" | "time"} part
 * @param {(column: object, when: string) => Drawn} draw `when` names the step, and any that it stands in for
 * @param {number} [resting] The column to show with neither.
 * @returns {Drawn}
 */
export function atCursor(tensor, part, draw, resting = tensor[part].step.length - 1) {
  const steps = tensor[part].step;
  let [drawn, request] = [null, 0];
  const show = (column, aside = "") => {
    drawn?.destroy();
    drawn = draw(column, `step ${column.step}${aside}`);
  };
  async function follow() {
    const [own, { step }] = [++request, state];
    const near = columnOf(tensor[part], (step ?? state.to) === null ? resting : nearest(steps, step ?? state.to));
    if (step === null || near.step === step) return show(near);
    if (!drawn) show(near);
    const exact = await atStep(tensor, part, step);
    const isRecorded = tensor.stats.step.includes(step);
    if (own === request) show(exact ?? near, exact ? "" : ` (${step} ${isLive && !isRecorded ? "was not recorded" : "is not in this page"})`);
  }
  const unsubscribe = subscribe(["step", "to"], follow);
  follow();
  return {
    destroy() {
      request += 1;
      unsubscribe();
      drawn.destroy();
    },
  };
}
