// What the sections of a layer's page share: headings, choices, and words for tensors.

import { el } from "./dom.js";
import { set, state, subscribe } from "./state.js";
import { nearest } from "./steps.js";

/**
 * @typedef {{name: string, kind: string, shape: number[], stats: object, histograms: ?object,
 *   neurons: ?object, time: ?object, elements: ?object}} Tensor
 * @typedef {{name: string, facts: object, tensors: Tensor[], dead: number[]}} Layer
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

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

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

/**
 * Keep a chart at the recorded step nearest to the cursor, or with no cursor to the zoom's end.
 * @param {number[]} steps
 * @param {(column: number) => Drawn} draw
 * @param {number} [resting] The column to show with neither.
 * @returns {Drawn}
 */
export function atCursor(steps, draw, resting = steps.length - 1) {
  let column, drawn;
  const follow = () => {
    const step = state.step ?? state.to;
    const wanted = step == null ? resting : nearest(steps, step);
    if (wanted === column) return;
    drawn?.destroy();
    drawn = draw((column = wanted));
  };
  const unsubscribe = subscribe(["step", "to"], follow);
  follow();
  return {
    destroy() {
      unsubscribe();
      drawn.destroy();
    },
  };
}
