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

function passToChart({ key, shiftKey }) {
  const plot = document.querySelector(".heat .plot") ?? document.querySelector(".plot");
  plot?.focus({ preventScroll: true });
  plot?.dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey }));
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
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input, select, textarea") && event.key !== "Escape";
    if (isTyping || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || !ACTIONS[event.key]) return;
    event.preventDefault();
    ACTIONS[event.key](event);
  });
}
