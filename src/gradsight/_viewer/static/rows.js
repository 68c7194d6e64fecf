// Which rows the map of layers has, after searching and folding.

import { toNumber } from "./dom.js";

/** "a.b/c" is in "a", "a.b" and "a.b/c", since a container may have a row of its own. */
const prefixes = (name) => [...name.matchAll(/[./]|$/g)].map(({ index }) => name.slice(0, index)).filter(Boolean);

/** NaN beats Inf, which beats any number, which beats nothing. */
function largest(values) {
  const present = values.map(toNumber).filter((value) => value !== null);
  return present.length ? Math.max(...present) : null;
}

/**
 * @typedef {object} Row
 * @property {string} name a layer's, or a folded group's
 * @property {object[]} members the layer, or those of the folded group
 * @property {boolean} isFolded
 * @property {{name: string, starts: boolean}[]} groups the open groups around it, outermost first
 * @property {(number | string | null)[]} values
 */

/**
 * A search looks inside folded groups too.
 * @param {{name: string, values: (number | string | null)[]}[]} layers in forward order
 * @param {string} search
 * @param {string[]} folded
 * @returns {Row[]}
 */
export function arrange(layers, search, folded) {
  const wanted = search.trim().toLowerCase();
  const matches = layers.filter(({ name, weights }) => [name, ...weights].some((text) => text.toLowerCase().includes(wanted)));
  const membersOf = new Map();
  for (const layer of wanted ? [] : matches) {
    for (const prefix of prefixes(layer.name)) membersOf.set(prefix, [...(membersOf.get(prefix) ?? []), layer]);
  }
  const size = (group) => membersOf.get(group)?.length ?? 0;

  return matches.flatMap((layer) => {
    // A prefix is a group if it holds several layers, and more than the next longer one does.
    const around = prefixes(layer.name).filter((group, i, all) => size(group) > Math.max(1, size(all[i + 1])));
    const shut = around.find((group) => folded.includes(group));
    const members = shut ? membersOf.get(shut) : [layer];
    if (members[0] !== layer) return [];
    const open = shut ? around.slice(0, around.indexOf(shut)) : around;
    return {
      name: shut ?? layer.name,
      members,
      isFolded: Boolean(shut),
      groups: open.map((name) => ({ name, starts: membersOf.get(name)[0] === layer })),
      values: shut ? layer.values.map((_, i) => largest(members.map(({ values }) => values[i]))) : layer.values,
    };
  });
}
