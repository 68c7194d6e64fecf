// The page of one layer: fetches it, and puts its sections in order, the most telling first.

import { el } from "./dom.js";
import { showElements } from "./elements.js";
import { showHistograms } from "./histograms.js";
import { box, KINDS, note } from "./layer_parts.js";
import { neuronCount, showNeurons } from "./neurons.js";
import { get, isLive, onNewRows, runs } from "./source.js";
import { set, state, subscribe } from "./state.js";
import { showStatistics } from "./statistics.js";
import { showThroughTime } from "./through_time.js";

const CHOICES = ["statistic", "gates", "sort", "elements", "theme"].concat(
  ["neurons", "histogram", "time"].flatMap((key) => [`${key}Of`, `${key}Kind`]),
);
const MANY_DEAD = 0.25; // from this share on, the neurons come first

async function fetchLayer(run) {
  const { optimizers } = runs[run];
  const optimizer = optimizers.includes(state.optimizer) ? state.optimizer : optimizers[0];
  if (optimizer === undefined) return null;
  const layer = await get("layer", { run, optimizer, name: state.layer, from: state.from, to: state.to });
  const place = ({ kind }) => Object.keys(KINDS).indexOf(kind);
  return layer && { ...layer, tensors: layer.tensors.toSorted((a, b) => place(a) - place(b)) };
}

async function fetchView() {
  const own = Number(state.run ?? 0);
  const layers = await Promise.all(runs.map((_, run) => fetchLayer(run)));
  return {
    layer: layers[own],
    runs: runs.map(({ name }, index) => ({ index, name, layer: layers[index] })).filter(({ layer }) => layer),
    thinned: runs[own].thinned,
  };
}

function showHeading(parent, layer) {
  const output = layer?.tensors.find(({ name, kind }) => name === layer.name && kind === "activation");
  const facts = [layer?.facts.type, output?.shape && `output ${output.shape.join(" × ") || "scalar"}`];
  box(parent, "layer-heading", el("h2", {}, state.layer), el("span", {}, facts.filter(Boolean).join(", ")));
}

function showFindings(parent, findings) {
  for (const { code, severity, name, step, message, fix } of findings) {
    const head = el("div", {}, el("strong", {}, `${severity}: ${code}`), el("code", {}, name ?? ""));
    if (step != null) {
      const button = head.appendChild(el("button", { type: "button" }, `step ${step}`));
      button.onclick = () => set({ step });
    }
    box(parent, `layer-finding layer-${severity}`, head, el("p", {}, message), el("p", { className: "layer-note" }, fix ?? ""));
  }
}

function sectionsFor(layer, findings) {
  const isBroken = layer.tensors.some(({ stats }) => stats.nans.some(Boolean) || stats.infs.some(Boolean));
  const isDying =
    findings.some(({ code }) => code === "dead-neurons") ||
    layer.dead.length >= MANY_DEAD * (neuronCount(layer) || Infinity);
  const first = isBroken ? [showStatistics] : isDying ? [showNeurons] : [];
  return new Set([...first, showThroughTime, showStatistics, showNeurons, showHistograms, showElements]);
}

function showAll(parent, view, findings) {
  showHeading(parent, view.layer);
  showFindings(parent, findings);
  if (view.layer?.tensors.some(({ stats }) => stats.step.length)) {
    return [...sectionsFor(view.layer, findings)].flatMap((show) => show(parent, view));
  }
  if (!view.layer && view.thinned) {
    note(parent, "This exported page was thinned, and lacks this layer. See it with ", el("code", {}, "gradsight view"), ".");
  } else note(parent, "This run recorded nothing for this layer in these steps.");
  return [];
}

/** Replace what a page holds, and leave the reader's scroll position and focus where they were. */
function inPlace(page, replace) {
  const stops = (within) => [...(within?.querySelectorAll("button, [tabindex]") ?? [])];
  const section = document.activeElement.closest(".layer-section");
  const focused = stops(section).indexOf(document.activeElement);
  page.style.minHeight = `${page.offsetHeight}px`;
  replace();
  page.style.minHeight = "";
  if (section) stops(page.querySelector(`#${section.id}`))[focused]?.focus({ preventScroll: true });
}

/**
 * Draw `state.layer` for `state.run`, and keep it up to date.
 * @param {Element} parent
 * @returns {() => void} Takes the page down.
 */
export function showLayer(parent) {
  const page = box(parent, "layer-page");
  let charts = [];
  let view = null;
  let findings = [];
  let latest = 0; // an answer to any earlier request is stale
  let awaited = 0;

  const clear = () => {
    for (const chart of charts.splice(0)) chart.destroy();
    page.replaceChildren();
  };
  const draw = () =>
    view &&
    inPlace(page, () => {
      clear();
      charts = showAll(page, view, findings.filter(({ layer }) => layer === state.layer));
    });

  async function load() {
    if (state.layer == null) return;
    const request = ++latest;
    page.ariaBusy = "true";
    awaited += 1;
    const [fetched, report] = await Promise.allSettled([fetchView(), get("findings", { run: state.run ?? 0 })]);
    awaited -= 1;
    if (request !== latest) return;
    page.ariaBusy = "false";
    view = fetched.value ?? view;
    findings = report.value?.findings ?? [];
    if (view?.layer && view.layer.name !== state.layer) view = null;
    if (view) draw();
    else clear();
    const failure = fetched.reason ?? report.reason;
    if (failure) page.prepend(el("p", { className: "layer-alarm" }, `Could not load all of ${state.layer}: ${failure.message}`));
  }

  const subscriptions = [
    subscribe(["run", "optimizer", "layer", ...(isLive ? ["from", "to"] : [])], load),
    subscribe(CHOICES, draw),
    // Rows may come faster than answers, and each new request would make the last one stale.
    onNewRows(async () => {
      while (awaited) await new Promise((resume) => setTimeout(resume, 100));
      if (page.isConnected) load();
    }),
  ];
  load();
  return () => {
    latest += 1;
    for (const unsubscribe of subscriptions) unsubscribe();
    clear();
    page.remove();
  };
}
