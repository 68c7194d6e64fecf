// Which rows the map of layers has, after searching, folding and sorting.

import { toNumber } from "./dom.js";
import { state } from "./state.js";
import { stepRange } from "./steps.js";

/**
 * @typedef {{name: string, type: ?string, weights: string[], values: (number | string | null)[], place: number}} Layer
 * @typedef {number | {name: string, open: boolean, children: Node[]}} Node A layer's place, or a group.
 * @typedef {object} Row
 * @property {string} name a layer's, or a folded group's
 * @property {Layer[]} members the layer, or those of the folded group
 * @property {boolean} [isFolded]
 * @property {string} [within] the folded group that it was picked out of
 * @property {{name: string, starts: boolean}[]} groups the open groups around it, outermost first
 * @property {(number | string | null)[]} values
 */

/** NaN beats Inf, which beats any number, which beats nothing. */
function largest(values) {
  return values.reduce((most, value) => (value === null ? most : Math.max(most ?? -Infinity, toNumber(value))), null);
}

const placesIn = (node) => (node.children ? node.children.flatMap(placesIn) : [node]);

/** @type {(node: Node) => number} How many levels of rows it has. */
export const depthOf = (node) => (node.children ? 1 + node.children.reduce((most, child) => Math.max(most, depthOf(child)), 0) : 0);

function isOpen({ name, open }, level) {
  if (state.folded.includes(name)) return false;
  return state.opened.includes(name) || (state.depth === null ? open : level < state.depth);
}

const rowOf = (layer, groups = [], within = undefined) => ({ name: layer.name, members: [layer], groups, within, values: layer.values });

/** `layers` has a gap for each that lacks the figure. */
function rowsIn(parent, layers, picked, around) {
  return parent.children.flatMap((node) => {
    const members = placesIn(node).flatMap((place) => layers[place] ?? []);
    if (members.length <= 1) return members.map((layer) => rowOf(layer, around));
    if (isOpen(node, around.length + 1)) return rowsIn(node, layers, picked, [...around, node.name]);
    const values = members[0].values.map((_, i) => largest(members.map((member) => member.values[i])));
    const shown = state.folded.includes(node.name) ? [] : members.filter(({ place }) => picked.has(place));
    return [{ name: node.name, members, isFolded: true, groups: around, values }, ...shown.map((layer) => rowOf(layer, around, node.name))];
  });
}

function outlined({ tree, odd, twins, plumbing }, layers, blamed) {
  const picked = new Set([...odd, ...blamed]);
  const isWhole = state.depth !== null && state.depth > depthOf(tree);
  const leftOut = [...twins.map(([place]) => place), ...plumbing].filter((place) => layers[place] && (isWhole || picked.has(place)));
  const start = ({ members }) => members.reduce((least, { place }) => Math.min(least, place), Infinity);
  const rows = [...rowsIn(tree, layers, picked, []), ...leftOut.map((place) => rowOf(layers[place]))].sort((a, b) => start(a) - start(b));
  const begun = new Set();
  return rows.map((row) => ({ ...row, groups: row.groups.map((name) => ({ name, starts: !begun.has(name) && Boolean(begun.add(name)) })) }));
}

/** By the largest value in the steps in view. Rows without one come last. */
function sorted(rows, { first, last }) {
  const sign = { largest: -1, smallest: 1 }[state.order];
  if (!sign) return rows;
  const [left, right] = stepRange();
  const size = ({ values }) => {
    const most = largest(values.filter((_, i) => last[i] > left && first[i] < right));
    return most === null ? Infinity : sign * (Number.isFinite(most) ? most : Number.MAX_VALUE);
  };
  const sizes = new Map(rows.map((row) => [row, size(row)]));
  return rows.toSorted((a, b) => sizes.get(a) - sizes.get(b) || 0).map((row) => ({ ...row, groups: [], within: undefined }));
}

/**
 * A search goes by name and by type, and looks inside folded groups too.
 * @param {object} overview
 * @param {(Layer | undefined)[]} layers by place
 * @param {number[]} blamed the places of those that findings name
 * @returns {Row[]}
 */
export function arrange(overview, layers, blamed) {
  const wanted = state.search.trim().toLowerCase();
  if (!wanted && overview.outline) return sorted(outlined(overview.outline, layers, blamed), overview);
  const matches = (layer) => layer && [layer.name, layer.type ?? "", ...layer.weights].some((text) => text.toLowerCase().includes(wanted));
  return sorted(layers.filter(matches).map((layer) => rowOf(layer)), overview);
}
