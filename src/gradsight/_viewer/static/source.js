// Where the numbers come from: the server, or the data inside an exported page.

const POLL_MS = 2000;
const embedded = JSON.parse(document.getElementById("gradsight-data")?.textContent ?? "null");
const listeners = new Set();

/** @type {boolean} Whether a server answers. An exported page has only the whole range. */
export const isLive = embedded === null;

/** @type {object[]} The latest answer of `runs`, updated in place. */
export const runs = [];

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

function lookUp(what, { run = 0, optimizer, name }) {
  if (what === "runs") return embedded.runs;
  const within = what === "findings" ? [] : [optimizer ?? embedded.runs[run].optimizers[0], name];
  return embedded.answers[[what, run, ...within].filter((part) => part != null).join("/")] ?? null;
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
    const isBusy = document.querySelector(":is(.plot:active, select:open)"); // A redraw would end a drag or shut a menu.
    if (!isBusy && JSON.stringify(latest) !== JSON.stringify(runs)) {
      runs.splice(0, runs.length, ...latest);
      await Promise.all([...listeners].map((callback) => callback()));
    }
    onContact(null);
  } catch (error) {
    onContact(error);
  }
  if (isLive) setTimeout(followRuns, POLL_MS, onContact);
}
