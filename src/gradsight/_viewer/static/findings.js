// What the checks found, what they could not check, and what the recording lacks.

import { counted, el } from "./dom.js";
import { stepsOf } from "./heat.js";
import { linkTo } from "./state.js";

const LISTED = 3; // Any more would push the charts off the screen.

/** @type {(finding: object) => HTMLElement | string} A link to its layer and step. It drops the zoom, which might hide the step. */
export function placeOf({ layer, name, step, optimizer }) {
  const words = [layer !== null && `layer ${layer}`, name !== layer && name, step !== null && `step ${step}`].filter(Boolean).join(", ");
  if (layer === null && step === null) return words;
  const changes = { layer, step, from: null, to: null, ...(optimizer && { optimizer }) };
  return el("a", linkTo(changes), `${words} →`);
}

function finding(found, index) {
  const { code, severity, message, fix } = found;
  return el(
    "details",
    { class: `finding ${severity}`, open: index === 0, dataset: { code, key: `${code} ${found.name} ${found.step}` } },
    el("summary", null, el("span", { class: "severity" }, severity), " ", el("b", null, code), " ", placeOf(found)),
    el("p", null, message),
    fix && el("p", null, el("b", null, "Fix: "), fix),
  );
}

function folded(key, summary, content) {
  return el("details", { class: key, dataset: { key } }, el("summary", { class: "muted" }, summary), content);
}

function caveats({ warnings, gaps, thinned }) {
  const caveat = (label, text) => el("p", { class: "caveat" }, el("span", { class: "severity" }, label), " ", text);
  const warned = warnings.map((warning) => caveat("recording", warning));
  return [
    warned.length > 0 && folded("warnings", `${counted(warned.length, "warning")} from the recording`, warned),
    gaps.length > 0 && caveat("gaps", `The run lacks ${gaps.map(([from, to]) => stepsOf(from, to)).join(", ")}.`),
    thinned && folded("warnings thinned", "This page is thinned", caveat("thinned", thinned)),
  ];
}

/** Why a run without findings cannot be called healthy, if that is so. */
const doubtOf = ({ unchecked = [] }) => unchecked.find((line) => line.startsWith("all: "))?.slice("all: ".length);

/** The worst of a report, as the name of a tone. */
const toneOf = (report) => report?.findings[0]?.severity ?? (report && !doubtOf(report) ? "clear" : "");

function verdict({ run, report }) {
  const [worst, ...others] = report?.findings ?? [];
  const quiet = !report ? "being checked…" : doubtOf(report) ? "no verdict yet" : "no problems found";
  const words = worst ? `${worst.severity}, ${worst.code}${others.length ? `, and ${others.length} more` : ""}` : quiet;
  return el("p", { class: `verdict ${toneOf(report)}` }, el("a", linkTo({ run_name: run.name }), run.name), `: ${words}`);
}

/**
 * The findings card.
 * @param {object} run an entry of `runs`
 * @param {{findings: object[], unchecked: string[]} | null | undefined} report undefined while it is awaited
 * @param {{run: object, report: ?object}[]} [others] the runs that are laid over it
 * @returns {HTMLElement}
 */
export function findingsCard(run, report, others = []) {
  const { findings = [], unchecked = [] } = report ?? {};
  const items = findings.map(finding);
  const isAllClear = others.every((other) => toneOf(other.report) === "clear");
  const tone = toneOf(report) === "clear" && !isAllClear ? "" : toneOf(report);
  const quiet = report && (doubtOf(report) ? `No verdict on ${run.name} yet: ${doubtOf(report)}` : `No problems found in ${run.name}`);
  return el(
    "section",
    { class: `card findings ${tone}`, "aria-label": "Findings", "aria-busy": String(report === undefined) },
    !report && el("p", { class: "muted" }, report === undefined ? "Checking the run…" : "The findings are not available."),
    report && (!items.length || (doubtOf(report) && tone === "note")) && el("h2", null, quiet),
    items.length > 0 && others.length > 0 && el("h3", null, `In ${run.name}`),
    items.slice(0, LISTED),
    others.map(verdict),
    el(
      "div",
      { class: "asides" },
      items.length > LISTED && folded("more", `${items.length - LISTED} more`, items.slice(LISTED)),
      unchecked.length > 0 && folded("unchecked", `Not checked (${unchecked.length})`, el("ul", null, unchecked.map((line) => el("li", null, line)))),
      caveats(run),
    ),
  );
}
