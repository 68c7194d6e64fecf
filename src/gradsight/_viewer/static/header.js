// The bar above every page: the runs, the optimizer, the zoom, the search and the theme.

import { el, menu } from "./dom.js";
import { inPlace } from "./in_place.js";
import { chosenRun, isLive, onNewRows, runs, shownRuns } from "./source.js";
import { linkTo, set, state, subscribe } from "./state.js";

const byId = (id) => document.getElementById(id);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const problems = new Map();
const written = el("span");
const LIVE_SECONDS = 10;

/**
 * Say what went wrong with one part of the page, or that it works again.
 * @param {string} part
 * @param {string | null} message
 */
export function showProblem(part, message) {
  problems.set(part, message);
  const text = [...problems.values()].filter(Boolean).join("\n");
  if (byId("problem").textContent !== text) Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

function ago(seconds) {
  const [length, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([each]) => seconds >= each) ?? [1, "second"];
  return new Intl.RelativeTimeFormat("en").format(-Math.floor(seconds / length), unit);
}

/** @type {(hasContact: boolean) => void} A run that was killed is never closed, so only its last write tells. */
export function showWhenWritten(hasContact) {
  const { closed = true, idle_seconds: idle } = chosenRun() ?? {};
  const isWriting = hasContact && idle != null && idle < LIVE_SECONDS;
  const words = isWriting ? "live" : isLive && hasContact && idle != null ? `not closed, last wrote ${ago(idle)}` : "not closed";
  Object.assign(written, { hidden: closed, className: isWriting ? "live" : "muted", textContent: words });
}

function comparisonMenu() {
  const shown = shownRuns().map(({ name }) => name);
  const box = ({ name }) => {
    // The empty name stands for a choice of none.
    const onchange = ({ target }) => set({ compared: ["", ...shown.filter((each) => each !== name), ...(target.checked ? [name] : [])] });
    const props = { type: "checkbox", checked: shown.includes(name), disabled: name === state.run_name, tabIndex: 0, onchange };
    return el("label", { dataset: { key: name } }, el("input", props), name);
  };
  const summary = el("summary", null, shown.length > 1 ? `Compared with ${shown.length - 1}` : "Compare with…");
  return el("details", { class: "compared" }, summary, el("div", { class: "card" }, runs.map(box)));
}

function showRun() {
  const run = chosenRun();
  const onChoose = (name) => {
    showProblem("address", null);
    set({ run_name: name });
  };
  const parts = run && [
    state.layer !== null && el("a", linkTo({ layer: null }), "← All layers"),
    runs.length > 1 ? [menu("Run", runs.map(({ name }) => [name, name]), run.name, onChoose), comparisonMenu()] : el("b", null, run.name),
    run.optimizers.length > 1 &&
      menu("Optimizer", run.optimizers.map((name) => [name, name]), state.optimizer, (optimizer) => set({ optimizer })),
    run.first_step !== null && el("span", { class: "muted" }, `steps ${run.first_step}–${run.last_step}`),
    written,
  ];
  inPlace(byId("runs"), () => byId("runs").replaceChildren(...(parts ?? []).flat().filter(Boolean)));
  showWhenWritten(true);
}

/** Enter opens the layer of that very name, else the first that was found. Either way the keys are free again. */
function leaveSearch({ key, target }) {
  if (key !== "Enter" && key !== "ArrowDown") return;
  target.blur();
  const found = [...(document.querySelector(".layers")?.querySelectorAll("[data-layer]") ?? [])];
  const best = found.find(({ dataset }) => dataset.layer === target.value.trim()) ?? found[0];
  if (key === "Enter" && target.value.trim()) best?.click();
}

function showTheme() {
  const dark = state.theme === null ? prefersDark.matches : state.theme === "dark";
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").textContent = dark ? "Light" : "Dark";
  byId("theme").onclick = () => set({ theme: dark ? "light" : "dark" });
}

function showControls() {
  byId("whole").hidden = state.from === null && state.to === null;
  byId("search").value = state.search;
}

/** Fill in the bar and keep it up to date. */
export function showHeader() {
  Object.assign(byId("home"), linkTo({ layer: null }));
  byId("whole").onclick = () => set({ from: null, to: null });
  byId("search").oninput = ({ target }) => set({ search: target.value, layer: null });
  byId("search").onkeydown = leaveSearch;
  const header = document.querySelector("body > header");
  new ResizeObserver(() => document.body.style.setProperty("--header", `${header.offsetHeight}px`)).observe(header);
  // Charts redraw on a change of `theme`, so a change of the system's passes through it.
  prefersDark.onchange = () => {
    if (state.theme !== null) return;
    set({ theme: prefersDark.matches ? "dark" : "light" });
    set({ theme: null });
  };
  subscribe(["theme"], showTheme);
  subscribe(["from", "to", "search"], showControls);
  subscribe(["run_name", "compared", "optimizer", "layer"], showRun);
  onNewRows(showRun);
  showTheme();
  showControls();
}
