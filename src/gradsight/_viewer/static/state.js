// What the page shows, kept in the URL's hash so that a view can be shared and Back works.

const DEFAULTS = {
  run_name: null,
  run: null, // its place in the list of runs, which an older address gives in place of its name
  compared: null, // the names of the runs that are laid over it, once the reader has chosen
  optimizer: null,
  layer: null,
  metric: null,
  scalar: null,
  from: null,
  to: null,
  step: null,
  search: "",
  depth: null,
  folded: [],
  opened: [],
  kept: [], // steps whose curves through time stay in the chart
  theme: null,
};
const NUMBERS = ["run", "from", "to", "step", "depth"];
const LISTS = ["compared", "folded", "opened", "kept"];
const PLACES = ["run_name", "optimizer", "layer", "from", "to"]; // Back returns across a change of these.

// A page in a notebook lives at about:srcdoc, which has no URL to write to.
const hasUrl = /^(https?|file):$/.test(location.protocol);
const subscribers = new Set();
let pendingWrite;

/** @type {Record<string, any>} Read it freely; change it with `set`. Keys beyond the defaults hold strings. */
export const state = fromHash();

function fromHash() {
  const params = new URLSearchParams(hasUrl ? location.hash.slice(1) : "");
  const view = { ...DEFAULTS, ...Object.fromEntries(params) };
  for (const key of LISTS) view[key] = params.has(key) ? params.getAll(key) : DEFAULTS[key];
  for (const key of NUMBERS) view[key] = /^-?\d+$/.test(view[key]) ? Number(view[key]) : DEFAULTS[key];
  return view;
}

const same = (a, b) => JSON.stringify(a ?? null) === JSON.stringify(b ?? null);

/**
 * The hash of the present view with some changes.
 * @param {Record<string, any>} [changes]
 * @returns {string}
 */
export function hashOf(changes = {}) {
  const entries = Object.entries({ ...state, ...changes }).filter(([key, value]) => !same(value, DEFAULTS[key]));
  return `#${new URLSearchParams(entries.flatMap(([key, value]) => [value].flat().map((item) => [key, item])))}`;
}

function apply(changes) {
  const changed = Object.keys(changes).filter((key) => !same(state[key], changes[key]));
  Object.assign(state, changes);
  for (const subscriber of [...subscribers]) {
    const wanted = subscriber.keys.some((key) => changed.includes(key));
    if (wanted && subscribers.has(subscriber)) subscriber.callback(state);
  }
}

/**
 * Change the view and tell the subscribers.
 * @param {Record<string, any>} changes
 * @param {{isCorrection?: boolean}} [options] Back does not undo a correction
 */
export function set(changes, { isCorrection = false } = {}) {
  if (hasUrl) {
    const write = () => history.replaceState(null, "", hashOf());
    clearTimeout(pendingWrite);
    if (!isCorrection && PLACES.some((key) => key in changes && changes[key] !== state[key])) {
      write();
      history.pushState(null, "", hashOf(changes));
    }
    pendingWrite = setTimeout(write, 100); // Browsers limit how often a page may write its URL.
  }
  apply(changes);
}

/**
 * Call back whenever one of these keys changes.
 * @param {string[]} keys
 * @param {(state: Record<string, any>) => void} callback
 * @returns {() => void} unsubscribes
 */
export function subscribe(keys, callback) {
  const subscriber = { keys, callback };
  subscribers.add(subscriber);
  return () => subscribers.delete(subscriber);
}

/**
 * The props of a link to another view. A plain click stays in the page, so it works without a URL too.
 * @param {Record<string, any>} changes
 * @returns {Record<string, any>}
 */
export function linkTo(changes) {
  const refresh = ({ currentTarget }) => (currentTarget.href = hashOf(changes));
  const onclick = (event) => {
    if (hasUrl && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
    event.preventDefault();
    const endsSelection = event.detail > 0 && getSelection().containsNode(event.currentTarget, true) && String(getSelection());
    if (!endsSelection) set(changes);
  };
  return { href: hashOf(changes), draggable: false, onclick, onpointerenter: refresh, onfocus: refresh };
}

addEventListener("popstate", () => {
  const cleared = Object.fromEntries(Object.keys(state).map((key) => [key, null]));
  apply({ ...cleared, ...fromHash() });
});
