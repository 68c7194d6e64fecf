// The page of one layer: fetches it, and puts its sections in order, the most telling first.

import { el } from "./dom.js";
import { showElements } from "./elements.js";
import { findingsCard } from "./findings.js";
import { showHistograms } from "./histograms.js";
import { inPlace, whenLetGo } from "./in_place.js";
import { box, KINDS, lacking, note } from "./layer_parts.js";
import { showAttention, showExperts, showGates } from "./measures.js";
import { neuronCount, showNeurons } from "./neurons.js";
import { chosenRun, get, isLive, onNewRows, optimizerOf, shownRuns } from "./source.js";
import { state, subscribe } from "./state.js";
import { showStatistics } from "./statistics.js";
import { showThroughTime } from "./through_time.js";

const CHOICES = ["statistic", "sort", "elements", "gatesOf", "kept"].concat(
  ["neurons", "histogram", "time"].flatMap((key) => [`${key}Of`, `${key}Kind`]),
);
const MANY_DEAD = 0.25; // from this share on, the neurons come first

async function fetchLayer(run) {
  const optimizer = optimizerOf(run);
  if (optimizer === undefined) return null;
  const layer = await get("layer", { run_name: run.name, optimizer, name: state.layer, from: state.from, to: state.to });
  const place = ({ kind }) => Object.keys(KINDS).indexOf(kind);
  return layer && { ...layer, tensors: layer.tensors.toSorted((a, b) => place(a) - place(b)) };
}

/** Another run may well lack this layer, which is no reason to show none. */
async function fetchView() {
  const runs = shownRuns();
  const own = runs.indexOf(chosenRun());
  const answers = await Promise.allSettled(runs.map(fetchLayer));
  const all = runs.map(({ name }, index) => ({ index, name, layer: answers[index].value }));
  return {
    layer: all[own].layer,
    runs: all.filter(({ layer }) => layer),
    absent: all.filter(({ layer }) => !layer).map(({ name }) => name),
    thinned: runs[own].thinned,
    failure: answers[own].reason,
  };
}

function showHeading(parent, layer) {
  const output = layer?.tensors.find(({ name, kind }) => name === layer.name && kind === "activation");
  const facts = [layer?.facts.type, output?.shape && `output ${output.shape.join(" × ") || "scalar"}`];
  box(parent, "layer-heading", el("h2", {}, state.layer), el("span", {}, facts.filter(Boolean).join(", ")));
  if (layer?.facts.side_pass) note(parent, "It lies inside compiled code, so its output and that gradient come from an eager side pass.");
  if (!layer?.no_gradient) return;
  const { since } = layer.no_gradient;
  const evidence = since === null ? "none was recorded at any step" : `it is exactly 0 from step ${since} on`;
  box(parent, "layer-alarm", `No gradient reaches this layer: ${evidence}.`);
}

/** The card of this layer's findings. Diagnosis may be slow, so the charts do not wait for it. */
async function fetchFindings() {
  const report = await get("findings", { run_name: state.run_name }).catch(() => null);
  const findings = report?.findings.filter(({ layer }) => layer === state.layer);
  if (findings?.length === 0) return "";
  return findingsCard({ ...chosenRun(), warnings: [], thinned: null }, report && { findings });
}

function sectionsFor(layer) {
  const isBroken = layer.tensors.some((tensor) => tensor.first_non_finite);
  const isDying = layer.dead.length >= MANY_DEAD * (neuronCount(layer) || Infinity);
  const first = isBroken ? [showStatistics] : isDying ? [showNeurons] : [];
  return new Set([...first, showThroughTime, showAttention, showExperts, showStatistics, showGates, showNeurons, showHistograms, showElements]);
}

function showAll(parent, view, findings, sections) {
  showHeading(parent, view.layer);
  parent.append(findings);
  if (view.thinned) note(parent, view.thinned);
  if (view.layer?.tensors.length) {
    if (view.absent.length) note(parent, `Not laid over, for lack of this layer: ${view.absent.join(", ")}.`);
    return [...sections].flatMap((show) => show(parent, view));
  }
  if (view.failure) box(parent, "layer-alarm", view.failure.message);
  else if (view.thinned) lacking(parent, view, "numbers");
  else note(parent, "This run recorded nothing for this layer in these steps.");
  return [];
}

/**
 * Draw `state.layer` of the chosen run, and keep it up to date.
 * @param {Element} parent
 * @returns {() => void} Takes the page down.
 */
export function showLayer(parent) {
  const page = box(parent, "layer-page");
  const findings = el("div");
  let charts = [];
  let view = null;
  let sections = null; // in the order that they had when the layer was opened
  let latest = 0; // an answer to any earlier request is stale

  const clear = () => {
    for (const chart of charts.splice(0)) chart.destroy();
    page.replaceChildren();
  };
  const draw = () =>
    view &&
    inPlace(page, () => {
      clear();
      charts = showAll(page, view, findings, sections);
    });

  async function load() {
    if (state.layer == null || !chosenRun()) return;
    const request = ++latest;
    page.ariaBusy = "true";
    const card = fetchFindings();
    const fetched = await fetchView();
    await whenLetGo();
    const isAway = fetched.failure instanceof TypeError; // The server, which has its own notice.
    if (request !== latest || (isAway && view)) return;
    if (fetched.layer?.name !== view?.layer?.name) {
      findings.replaceChildren();
      sections = null;
    }
    sections ??= fetched.layer?.tensors.length ? sectionsFor(fetched.layer) : null;
    view = fetched;
    draw();
    const found = await card;
    await whenLetGo();
    if (request !== latest) return;
    // An unchanged card stays, with whatever the reader has opened in it.
    if ((found.textContent ?? "") !== findings.textContent) inPlace(page, () => findings.replaceChildren(found));
    page.ariaBusy = "false";
  }

  const subscriptions = [
    subscribe(["run_name", "compared", "optimizer", "layer", ...(isLive ? ["from", "to"] : [])], load),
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
