// What the checks found, what they could not check, and what the recording lacks.

import { el } from "./dom.js";
import { stepsOf } from "./heat.js";
import { linkTo } from "./state.js";

const LISTED = 4; // Any more would push the charts off the screen.

/** A link to a finding's layer and step. It drops the zoom, which might hide the step. */
function place({ layer, name, step, optimizer }) {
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
    el("summary", null, el("span", { class: "severity" }, severity), " ", el("b", null, code), " ", place(found)),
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
    warned.length > 2 ? folded("warnings", `${warned.length} warnings from the recording`, warned) : warned,
    gaps.length > 0 && caveat("gaps", `The run lacks ${gaps.map(([from, to]) => stepsOf(from, to)).join(", ")}.`),
    thinned && caveat("thinned", thinned),
  ];
}

/**
 * The findings card.
 * @param {object} run an entry of `runs`
 * @param {{findings: object[], unchecked: string[]} | null | undefined} report undefined while it is awaited
 * @returns {HTMLElement}
 */
export function findingsCard(run, report) {
  const { findings = [], unchecked = [] } = report ?? {};
  const items = findings.map(finding);
  const tone = findings[0]?.severity ?? (report ? "clear" : "");
  return el(
    "section",
    { class: `card findings ${tone}`, "aria-label": "Findings", "aria-busy": String(report === undefined) },
    !report && el("p", { class: "muted" }, report === undefined ? "Checking the run…" : "The findings are not available."),
    report && !items.length && el("h2", null, "No problems found"),
    items.slice(0, LISTED),
    items.length > LISTED && folded("more", `${items.length - LISTED} more`, items.slice(LISTED)),
    unchecked.length > 0 &&
      folded("unchecked", `Not checked (${unchecked.length})`, el("ul", null, unchecked.map((line) => el("li", null, line)))),
    caveats(run),
  );
}
