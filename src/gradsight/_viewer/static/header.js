// The bar above every page: the run, the optimizer, the zoom, the search and the theme.

import { el, menu } from "./dom.js";
import { isLive, onNewRows, runs } from "./source.js";
import { linkTo, set, state, subscribe } from "./state.js";

const byId = (id) => document.getElementById(id);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const problems = new Map();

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

function showRun() {
  const run = runs[state.run];
  if (!run) return;
  const focused = byId("runs").querySelector(":focus")?.ariaLabel;
  const parts = [
    state.layer !== null && el("a", linkTo({ layer: null }), "← All layers"),
    runs.length > 1
      ? menu("Run", runs.map(({ name }, i) => [i, name]), state.run, (chosen) => set({ run: chosen }))
      : el("b", null, run.name),
    run.optimizers.length > 1 &&
      menu("Optimizer", run.optimizers.map((name) => [name, name]), state.optimizer, (optimizer) => set({ optimizer })),
    run.first_step !== null && el("span", { class: "muted" }, `steps ${run.first_step}–${run.last_step}`),
    isLive && !run.closed && el("span", { class: "live", title: "The run is open. New steps appear by themselves." }, "live"),
  ];
  byId("runs").replaceChildren(...parts.filter(Boolean));
  if (focused) byId("runs").querySelector(`[aria-label="${focused}"]`)?.focus();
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
  byId("search").onkeydown = ({ key }) => {
    if (key === "Enter") document.querySelector("[data-layer]")?.click();
  };
  // Charts redraw on a change of `theme`, so a change of the system's passes through it.
  prefersDark.onchange = () => {
    if (state.theme !== null) return;
    set({ theme: prefersDark.matches ? "dark" : "light" });
    set({ theme: null });
  };
  subscribe(["theme"], showTheme);
  subscribe(["from", "to", "search"], showControls);
  subscribe(["run", "optimizer", "layer"], showRun);
  onNewRows(showRun);
  showTheme();
  showControls();
}
