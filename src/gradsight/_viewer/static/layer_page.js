// The page of one layer: fetches it, and puts its sections in order, the most telling first.

import { el } from "./dom.js";
import { showElements } from "./elements.js";
import { findingsCard } from "./findings.js";
import { showHistograms } from "./histograms.js";
import { box, KINDS, lacking, note } from "./layer_parts.js";
import { neuronCount, showNeurons } from "./neurons.js";
import { get, isLive, onNewRows, runs } from "./source.js";
import { state, subscribe } from "./state.js";
import { showStatistics } from "./statistics.js";
import { showThroughTime } from "./through_time.js";

const CHOICES = ["statistic", "sort", "elements"].concat(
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

/** Another run may well lack this layer, which is no reason to show none. */
async function fetchView() {
  const answers = await Promise.allSettled(runs.map((_, run) => fetchLayer(run)));
  const all = runs.map(({ name }, index) => ({ index, name, layer: answers[index].value }));
  return {
    layer: all[state.run].layer,
    runs: all.filter(({ layer }) => layer),
    absent: all.filter(({ layer }) => !layer).map(({ name }) => name),
    thinned: runs[state.run].thinned,
    failure: answers[state.run].reason,
  };
}

function showHeading(parent, layer) {
  const output = layer?.tensors.find(({ name, kind }) => name === layer.name && kind === "activation");
  const facts = [layer?.facts.type, output?.shape && `output ${output.shape.join(" × ") || "scalar"}`];
  box(parent, "layer-heading", el("h2", {}, state.layer), el("span", {}, facts.filter(Boolean).join(", ")));
}

/** The card of this layer's findings. Diagnosis may be slow, so the charts do not wait for it. */
async function fetchFindings() {
  const report = await get("findings", { run: state.run }).catch(() => null);
  const findings = report?.findings.filter(({ layer }) => layer === state.layer);
  if (findings?.length === 0) return "";
  return findingsCard({ ...runs[state.run], warnings: [], thinned: null }, report && { findings });
}

function sectionsFor(layer) {
  const isBroken = layer.tensors.some(({ stats }) => stats.nans.some(Boolean) || stats.infs.some(Boolean));
  const isDying = layer.dead.length >= MANY_DEAD * (neuronCount(layer) || Infinity);
  const first = isBroken ? [showStatistics] : isDying ? [showNeurons] : [];
  return new Set([...first, showThroughTime, showStatistics, showNeurons, showHistograms, showElements]);
}

function showAll(parent, view, findings) {
  showHeading(parent, view.layer);
  parent.append(findings);
  if (view.thinned) note(parent, view.thinned);
  if (view.layer?.tensors.length) {
    if (view.absent.length) note(parent, `Not laid over, for lack of this layer: ${view.absent.join(", ")}.`);
    return [...sectionsFor(view.layer)].flatMap((show) => show(parent, view));
  }
  if (view.failure) box(parent, "layer-alarm", view.failure.message);
  else if (view.thinned) lacking(parent, view, "numbers");
  else note(parent, "This run recorded nothing for this layer in these steps.");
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
  const findings = el("div");
  let charts = [];
  let view = null;
  let latest = 0; // an answer to any earlier request is stale

  const clear = () => {
    for (const chart of charts.splice(0)) chart.destroy();
    page.replaceChildren();
  };
  const draw = () =>
    view &&
    inPlace(page, () => {
      clear();
      charts = showAll(page, view, findings);
    });

  async function load() {
    if (state.layer == null) return;
    const request = ++latest;
    page.ariaBusy = "true";
    const card = fetchFindings();
    const fetched = await fetchView();
    if (request !== latest) return;
    if (fetched.layer?.name !== view?.layer?.name) findings.replaceChildren();
    view = fetched;
    draw();
    const found = await card;
    if (request !== latest) return;
    // An unchanged card stays, with whatever the reader has opened in it.
    if ((found.textContent ?? "") !== findings.textContent) findings.replaceChildren(found);
    page.ariaBusy = "false";
  }

  const subscriptions = [
    subscribe(["run", "optimizer", "layer", ...(isLive ? ["from", "to"] : [])], load),
    subscribe(CHOICES, draw),
    onNewRows(load),
  ];
  load();
  return () => {
    latest += 1;
    for (const unsubscribe of subscriptions) unsubscribe();
    clear();
    page.remove();
  };
}
