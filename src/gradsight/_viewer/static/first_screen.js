// The first screen: the findings, the loss and the map of layers, each drawn as its answer arrives.

import { hasBlocks, showBlocks } from "./blocks.js";
import { el } from "./dom.js";
import { findingsCard } from "./findings.js";
import { showProblem } from "./header.js";
import { inPlace, whenLetGo } from "./in_place.js";
import { markIncidents, storyCard } from "./incidents.js";
import { gutterFor, planMaps, showLayerMaps } from "./layer_map.js";
import { markPartings, partingCard } from "./parting.js";
import { showGradientNorm, showScalar } from "./scalars.js";
import { chosenRun, get, isLive, onNewRows, optimizerOf, shownRuns } from "./source.js";
import { state, subscribe } from "./state.js";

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
  const { optimizers } = run;
  if (optimizers.length < 2 || !report?.findings.some(({ layer }) => layer !== null)) return report;
  const overviews = await Promise.all(optimizers.map((optimizer) => ask("overview", run, { optimizer })));
  const having = (layer, metric) =>
    optimizers.find((_, i) => {
      const row = overviews[i]?.layers.findIndex(({ name }) => name === layer);
      return overviews[i]?.heat[metric][row]?.some((value) => value !== null);
    });
  const placed = (found) => ({ ...found, optimizer: having(found.layer, "weight_grad") ?? having(found.layer, "activation_grad") });
  return { ...report, findings: report.findings.map(placed) };
}

/** The scalar and the maps share the step axis. A model with blocks has those beside them. */
function showCharts(parent, views, incidents, compared) {
  const [main, side] = [el("div", { class: "along-steps" }), el("div", { class: "beside" })];
  const isWide = hasBlocks(views[0].overview);
  parent.replaceChildren(main, ...(isWide ? [side] : []));
  const maps = planMaps(views, compared);
  main.style.setProperty("--gutter", `${gutterFor(maps, main.clientWidth)}px`);
  const scalar = showScalar(main, views);
  const marks = scalar.flatMap(({ element }) => [markIncidents(element, incidents), markPartings(element, compared)]);
  const norm = showGradientNorm(isWide ? side : main, views);
  main.append(...storyCard(incidents), ...partingCard(compared));
  return [...scalar, ...marks, ...norm, ...showLayerMaps(main, maps), ...showBlocks(side, maps[0])];
}

/**
 * Draw the first screen, and keep it up to date.
 * @param {HTMLElement} parent
 * @returns {() => void} takes it down
 */
export function showFirstScreen(parent) {
  const top = el("div");
  const bottom = el("div", { class: "first-screen" }, el("p", { class: "card muted" }, "Reading the run…"));
  const [overviews, reports, comparisons] = [new Map(), new Map(), new Map()]; // by the run's name
  const parts = new Set(); // whose problems it has shown
  let charts = [];
  parent.append(top, bottom);

  const others = () => shownRuns().filter((run) => run !== chosenRun());

  function draw() {
    const run = chosenRun();
    if (!run || !bottom.isConnected) return;
    const verdicts = others().map((other) => ({ run: other, report: reports.get(other.name) }));
    inPlace(top, () => top.replaceChildren(findingsCard(run, reports.get(run.name), verdicts)));
    if (!overviews.get(run.name)) return;
    const views = [run, ...others()].map((each) => ({ run: each, overview: overviews.get(each.name), findings: reports.get(each.name)?.findings ?? [] }));
    const incidents = reports.get(run.name)?.incidents.filter(({ optimizer }) => optimizer === optimizerOf(run)) ?? [];
    const compared = others().map((other) => ({ run: other, comparison: comparisons.get(other.name) })).filter(({ comparison }) => comparison?.of === run.name);
    inPlace(bottom, () => {
      for (const chart of charts) chart.destroy();
      charts = showCharts(bottom, views.filter(({ overview }) => overview), incidents, compared);
    });
  }

  async function ask(what, run, params = {}) {
    const part = `${what} ${run.name}`;
    if (!bottom.isConnected) return null;
    parts.add(part);
    try {
      const answer = await get(what, { run_name: run.name, ...params });
      showProblem(part, null);
      return answer;
    } catch (error) {
      // A server that is away has its own notice.
      showProblem(part, error instanceof TypeError ? null : `Could not load the ${what} of ${run.name}: ${error.message}`);
      return null;
    }
  }

  /** Asks of each shown run, and redraws as each answer comes that is news. */
  const loader = (answers, fetch) =>
    oneAtATime(() =>
      Promise.all(
        shownRuns().map(async (run) => {
          const [before, answer] = [answers.get(run.name), await fetch(run)];
          await whenLetGo();
          answers.set(run.name, answer ?? before ?? null);
          if (answers === overviews && run.name === state.run_name) bottom.classList.remove("stale");
          if (answers === overviews || JSON.stringify(before) !== JSON.stringify(answers.get(run.name))) draw();
        }),
      ),
    );
  const loadCharts = loader(overviews, (run) => ask("overview", run, { optimizer: optimizerOf(run), from: state.from, to: state.to }));
  const loadFindings = loader(reports, async (run) => withOptimizers(await ask("findings", run), run, ask));
  const loadComparisons = loader(comparisons, async (other) => {
    const run = chosenRun();
    if (other === run || other.first_step === null) return null;
    const answer = await ask("comparison", run, { other: other.name, optimizer: optimizerOf(run), from: state.from, to: state.to });
    return answer && { ...answer, of: run.name };
  });

  function load() {
    loadCharts().then(loadComparisons); // They read every row, and must not hold up the first picture.
    loadFindings();
  }

  const subscriptions = [
    subscribe(["run_name", "optimizer"], () => bottom.classList.add("stale")),
    subscribe(["run_name", "compared", "optimizer"], load),
    subscribe(["from", "to"], isLive ? () => loadCharts().then(loadComparisons) : () => state.order && draw()),
    subscribe(["run_name", "metric", "scalar", "axis", "search", "folded", "opened", "depth", "order", "incident"], draw),
    onNewRows(load),
  ];
  addEventListener("resize", draw);
  draw();
  load();
  return () => {
    removeEventListener("resize", draw);
    for (const unsubscribe of subscriptions) unsubscribe();
    for (const chart of charts) chart.destroy();
    for (const part of parts) showProblem(part, null);
    top.remove();
    bottom.remove();
  };
}
