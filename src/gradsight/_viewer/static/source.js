// Where the numbers come from: the server, or the data inside an exported page.

import { whenLetGo } from "./in_place.js";
import { state } from "./state.js";

const POLL_MS = 2000;
const MOST_COMPARED_UNASKED = 3;
const embedded = JSON.parse(document.getElementById("gradsight-data")?.textContent ?? "null");
const listeners = new Set();
let known = null; // the names and versions that the listeners were last told of

/** @type {boolean} Whether a server answers. An exported page has only the whole range. */
export const isLive = embedded === null;

/** @type {object[]} The latest answer of `runs`, updated in place. */
export const runs = [];

/** @type {() => object | undefined} The entry of `runs` that the page is about. */
export const chosenRun = () => runs.find(({ name }) => name === state.run_name);

/** @type {() => object[]} The chosen run and those that are laid over it, in the order of `runs`. */
export function shownRuns() {
  const isCompared = (name) => state.compared?.includes(name) ?? runs.length <= MOST_COMPARED_UNASKED;
  return runs.filter(({ name }) => name === state.run_name || isCompared(name));
}

/** @type {(run: object) => string | undefined} The chosen optimizer if the run has it, else its first. */
export const optimizerOf = ({ optimizers }) => (optimizers.includes(state.optimizer) ? state.optimizer : optimizers[0]);

/**
 * Ask for data. Absent parameters take their defaults.
 * @param {"runs" | "findings" | "overview" | "layer"} what
 * @param {Record<string, any>} [params]
 * @returns {Promise<any>} null if an exported page lacks it
 */
export async function get(what, params = {}) {
  if (!isLive) return lookUp(what, params);
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
  const response = await fetch(`api/${what}?${query}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function lookUp(what, { optimizer, name }) {
  if (what === "runs") return embedded.runs;
  const within = what === "findings" ? [] : [optimizer ?? embedded.runs[0].optimizers[0], name];
  return embedded.answers[[what, 0, ...within].filter((part) => part != null).join("/")] ?? null;
}

/**
 * Call back whenever a run has changed. The next poll waits for a promise that the callback returns.
 * @param {() => any} callback
 * @returns {() => void} unsubscribes
 */
export function onNewRows(callback) {
  listeners.add(callback);
  return () => listeners.delete(callback);
}

/**
 * Load the runs, and keep them up to date while there is a server.
 * @param {(error: Error | null) => void} onContact told how each poll went
 */
export async function followRuns(onContact) {
  try {
    const latest = await get("runs");
    await whenLetGo();
    runs.splice(0, runs.length, ...latest);
    const versions = JSON.stringify(latest.map(({ name, version }) => [name, version]));
    if (versions !== known) {
      known = versions;
      await Promise.all([...listeners].map((callback) => listeners.has(callback) && callback()));
    }
    onContact(null);
  } catch (error) {
    known = null; // What failed meanwhile must be asked for again.
    onContact(error);
  }
  if (isLive) setTimeout(followRuns, POLL_MS, onContact);
}
