// The steps that went wrong, as marks over a chart, and the story of the one that was picked.

import { counted, el } from "./dom.js";
import { placeOf } from "./findings.js";
import { set, state, subscribe } from "./state.js";
import { stepRange } from "./steps.js";

const MOST_EXAMPLES = 20;
const keyOf = (incidents, incident) => String(incidents.indexOf(incident));

/**
 * @param {HTMLElement} chart
 * @param {object[]} incidents
 * @returns {{destroy: () => void}}
 */
export function markIncidents(chart, incidents) {
  const marks = incidents.map((incident) => {
    const [label, key] = [`${incident.cause} at step ${incident.step}`, keyOf(incidents, incident)];
    const onclick = () => set({ incident: state.incident === key ? null : key, step: incident.step });
    return el("button", { class: `incident ${incident.cause}`, title: label, "aria-label": `Incident: ${label}`, onclick });
  });
  const place = () => {
    const [left, right] = stepRange();
    incidents.forEach(({ step }, i) => {
      marks[i].hidden = step < left || step > right;
      marks[i].style.left = `${((step - left) / (right - left)) * 100}%`;
    });
  };
  chart.querySelector(".lines").append(el("div", { class: "incidents" }, marks));
  place();
  return { destroy: subscribe(["from", "to"], place) };
}

/** @type {(incidents: object[]) => HTMLElement[]} The card of the picked one, if any is. */
export function storyCard(incidents) {
  const incident = incidents.find((each) => keyOf(incidents, each) === state.incident);
  if (!incident) return [];
  const { step, cause, examples, finding } = incident;
  const more = examples.length > MOST_EXAMPLES ? ` and ${examples.length - MOST_EXAMPLES} more` : "";
  return [
    el(
      "section",
      { class: "card findings story error", "aria-label": "Incident" },
      el("h2", null, `Step ${step}: ${cause} `, placeOf({ ...finding, optimizer: incident.optimizer }), el("button", { onclick: () => set({ incident: null }) }, "Close")),
      el("p", null, finding.message),
      examples.length > 0 && el("p", null, `${counted(examples.length, "example")} at fault: ${examples.slice(0, MOST_EXAMPLES).join(", ")}${more}.`),
      finding.source && el("p", null, el("code", null, finding.source)),
      finding.fix && el("p", null, el("b", null, "Fix: "), finding.fix),
    ),
  ];
}
