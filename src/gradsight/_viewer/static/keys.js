// The keys that work anywhere on the page. A focused chart handles its own arrows.

import { showTooltip } from "./pointer.js";
import { set, state } from "./state.js";
import { zoomBy } from "./steps.js";

/** Undo one thing, the most local first. */
function back() {
  showTooltip(null);
  if (document.activeElement.id === "search") document.activeElement.blur();
  if (state.layer !== null) set({ layer: null });
  else if (state.search) set({ search: "" });
  else if (state.from !== null || state.to !== null) set({ from: null, to: null });
  else set({ step: null });
}

function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > document.querySelector("body > header").offsetHeight && top < innerHeight;
}

/** The arrows belong to a chart that the reader can see. */
function passToChart({ key, shiftKey }) {
  const seen = [...document.querySelectorAll(".plot[data-steps]")].filter(isInView);
  const plot = seen.find((each) => each.matches(":hover")) ?? seen.find((each) => each.matches(".heat .plot")) ?? seen[0];
  plot?.focus({ preventScroll: true });
  plot?.dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey }));
}

function leaveHiddenChart(event) {
  if (!event.isTrusted || !event.key.startsWith("Arrow") || !event.target.matches(".plot, .layer-bars") || isInView(event.target)) return;
  event.target.blur();
  event.stopPropagation();
  if (ACTIONS[event.key]) passToChart(event);
}

const ACTIONS = {
  "+": () => zoomBy(0.5),
  "=": () => zoomBy(0.5),
  "-": () => zoomBy(2),
  "/": () => document.getElementById("search").focus(),
  ArrowLeft: passToChart,
  ArrowRight: passToChart,
  Escape: back,
};

/** Start listening. */
export function listenToKeys() {
  addEventListener("keydown", leaveHiddenChart, true);
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input[type=search], select") && event.key !== "Escape";
    if (isTyping || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || !ACTIONS[event.key]) return;
    event.preventDefault();
    ACTIONS[event.key](event);
  });
}
