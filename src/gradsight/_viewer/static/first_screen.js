// The first screen: the findings, the loss and the map of layers, each drawn as its answer arrives.

import { el } from "./dom.js";
import { findingsCard } from "./findings.js";
import { showProblem } from "./header.js";
import { showLayerMaps } from "./layer_map.js";
import { showScalars } from "./scalars.js";
import { get, isLive, onNewRows, runs } from "./source.js";
import { state, subscribe } from "./state.js";

/** Redraw a part, and leave the scroll position, the focus and what was unfolded as they were. */
function inPlace(part, redraw) {
  const keyOf = (node) => node.closest("[data-key]")?.dataset.key ?? node.ariaLabel ?? node.closest("figure")?.ariaLabel;
  const focused = part.querySelector(":focus");
  const [key, tag] = focused ? [keyOf(focused), focused.tagName] : [];
  const wasOpen = new Map([...part.querySelectorAll("details")].map((node) => [keyOf(node), node.open]));
  part.style.minHeight = `${part.offsetHeight}px`;
  redraw();
  part.style.minHeight = "";
  for (const node of part.querySelectorAll("details")) node.open = wasOpen.get(keyOf(node)) ?? node.open;
  if (!focused) return;
  [...part.querySelectorAll(tag)].find((node) => node.tabIndex >= 0 && keyOf(node) === key)?.focus({ preventScroll: true });
}

/** Run one job at a time. Calls that come meanwhile lead to one more, so a slow server gets no backlog. */
function oneAtATime(job) {
  let [isRunning, isWanted] = [false, false];
  return async () => {
    isWanted = true;
    if (isRunning) return;
    isRunning = true;
    while (isWanted) {
      isWanted = false;
      await job();
    }
    isRunning = false;
  };
}

/** With several optimizers, a finding must lead to one that has its layer: the one that trains it, if any does. */
async function withOptimizers(report, run, ask) {
  const { optimizers } = runs[run];
  if (optimizers.length < 2 || !report?.findings.some(({ layer }) => layer !== null)) return report;
  const overviews = await Promise.all(optimizers.map((optimizer) => ask("overview", { run, optimizer })));
  const having = (layer, metric) =>
    optimizers.find((_, i) => {
      const row = overviews[i]?.layers.findIndex(({ name }) => name === layer);
      return overviews[i]?.heat[metric][row]?.some((value) => value !== null);
    });
  const placed = (found) => ({ ...found, optimizer: having(found.layer, "weight_grad") ?? having(found.layer, "activation_grad") });
  return { ...report, findings: report.findings.map(placed) };
}

/**
 * Draw the first screen, and keep it up to date.
 * @param {HTMLElement} parent
 * @returns {() => void} takes it down
 */
export function showFirstScreen(parent) {
  const top = el("div");
  const bottom = el("div", null, el("p", { class: "card muted" }, "Reading the run…"));
  const overviews = [];
  const reports = [];
  let charts = [];
  parent.append(top, bottom);

  function drawFindings() {
    inPlace(top, () => top.replaceChildren(findingsCard(runs[state.run], reports[state.run])));
  }

  function drawCharts() {
    if (!overviews[state.run] || !bottom.isConnected) return;
    inPlace(bottom, () => {
      for (const chart of charts) chart.destroy();
      bottom.replaceChildren();
      const maps = showLayerMaps(bottom, overviews, reports[state.run]?.findings ?? []);
      const scalars = showScalars(bottom, overviews);
      bottom.prepend(...scalars.map(({ element }) => element));
      charts = [...scalars, ...maps];
    });
  }

  async function ask(what, params) {
    const part = `${what} ${params.run}`;
    if (!bottom.isConnected) return null;
    try {
      const answer = await get(what, params);
      showProblem(part, null);
      return answer;
    } catch (error) {
      showProblem(part, `Could not load the ${what} of ${runs[params.run].name}: ${error.message}`);
      return null;
    }
  }

  const loadOverviews = runs.map((_, run) =>
    oneAtATime(async () => {
      const chosen = state.optimizer;
      const optimizer = runs[run].optimizers.includes(chosen) ? chosen : null;
      overviews[run] = (await ask("overview", { run, optimizer, from: state.from, to: state.to })) ?? overviews[run];
      if (run === state.run && chosen === state.optimizer) bottom.classList.remove("stale");
      drawCharts();
    }),
  );
  const loadCharts = () => loadOverviews.map((load) => load());
  const loadFindings = oneAtATime(async () => {
    const { run } = state;
    const before = JSON.stringify(reports[run]);
    reports[run] = (await withOptimizers(await ask("findings", { run }), run, ask)) ?? reports[run] ?? null;
    if (JSON.stringify(reports[run]) === before) return;
    drawFindings();
    if (reports[run]?.findings.length || before) drawCharts(); // The layers that are blamed get a mark.
  });

  // The findings take the server longest, so they are asked for once the charts are drawn.
  function load() {
    drawFindings();
    Promise.all(loadCharts()).then(loadFindings);
  }

  const subscriptions = [
    subscribe(["optimizer"], () => bottom.classList.add("stale")),
    subscribe(["run", "optimizer"], load),
    subscribe(isLive ? ["from", "to"] : [], loadCharts),
    subscribe(["metric", "scalar", "axis", "search", "folded"], drawCharts),
    onNewRows(load),
  ];
  load();
  return () => {
    for (const unsubscribe of subscriptions) unsubscribe();
    for (const chart of charts) chart.destroy();
    top.remove();
    bottom.remove();
  };
}
