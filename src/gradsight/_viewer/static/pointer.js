// What lies over a chart: the cursor, the tooltip, and dragging to zoom.

import { el } from "./dom.js";
import { set, state, subscribe } from "./state.js";
import { moveCursor, stepRange, zoomTo } from "./steps.js";

const DRAG_PIXELS = 5;
const DOUBLE_CLICK_MS = 250;
const tooltip = document.body.appendChild(el("div", { class: "tooltip", role: "tooltip", hidden: true }));
const hoverLines = new Set();

/**
 * Show text beside a point of the window, or hide the tooltip if there is no text.
 * @param {string | Node | null} [content]
 * @param {number} [x]
 * @param {number} [y]
 */
export function showTooltip(content, x, y) {
  tooltip.hidden = !content;
  if (!content) return;
  tooltip.replaceChildren(content);
  const place = (at, size, room) => `${Math.max(4, at + size + 30 > room ? at - size - 14 : at + 14)}px`;
  tooltip.style.left = place(x, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = place(y, tooltip.offsetHeight, innerHeight);
}

function placeLine(line, share) {
  line.hidden = !(share >= 0 && share <= 1);
  line.style.left = `${share * 100}%`;
}

/**
 * Make a chart's plotting area answer the pointer and the arrow keys.
 * @param {HTMLElement} area
 * @param {object} chart
 * @param {(x: number, down: number) => string | Node | null} chart.describe `down` is a share of the height
 * @param {number[]} chart.stops the values of x that the arrow keys visit
 * @param {(x: number) => number} [chart.snap] the step that a click at `x` means
 * @param {(x: number, down: number) => void} [chart.onClick] not called for a double click
 * @param {[number, number]} [chart.range] the edges of an axis that is not the shared one
 * @returns {{describeCursor: (down: number) => void, destroy: () => void}}
 */
export function followPointer(area, { describe, stops, snap = Math.round, onClick, range }) {
  const edges = () => range ?? stepRange();
  const shareOf = (x) => (x - edges()[0]) / (edges()[1] - edges()[0]);
  const [cursor, hover, selection] = ["cursor", "hover-line", "selection"].map((name) => el("div", { class: name, hidden: true }));
  const lines = range ? new Set() : hoverLines;
  let pressed = null;
  let click;
  let keyed = stops[0]; // Where the arrow keys are, on an axis with no shared cursor.

  function locate({ clientX, clientY }) {
    const box = area.getBoundingClientRect();
    const across = Math.min(Math.max((clientX - box.left) / box.width, 0), 0.99999);
    const down = Math.min(Math.max((clientY - box.top) / box.height, 0), 0.99999);
    return { across, down, x: edges()[0] + across * (edges()[1] - edges()[0]) };
  }

  function describeCursor(down = 0) {
    if (!range) keyed = state.step ?? stops[0];
    const box = area.getBoundingClientRect();
    showTooltip(describe(keyed, down), box.left + shareOf(keyed) * box.width, Math.min(Math.max(box.top + down * box.height, 0), innerHeight));
  }

  function placeCursor() {
    placeLine(cursor, range || state.step === null ? -1 : shareOf(state.step));
  }

  area.onpointerdown = (event) => {
    if (range || event.button) return;
    pressed = locate(event);
    area.setPointerCapture(event.pointerId);
  };
  area.onpointerenter = area.onpointermove = (event) => {
    const { across, down, x } = locate(event);
    for (const line of lines) placeLine(line, across);
    showTooltip(describe(x, down), event.clientX, event.clientY);
    if (!pressed) return;
    const width = Math.abs(across - pressed.across);
    selection.hidden = width * area.clientWidth < DRAG_PIXELS;
    Object.assign(selection.style, { left: `${Math.min(across, pressed.across) * 100}%`, width: `${width * 100}%` });
  };
  area.onpointerup = (event) => {
    if (!pressed) return;
    const [start, { x, down }, dragged] = [pressed.x, locate(event), !selection.hidden];
    pressed = null;
    selection.hidden = true;
    if (dragged) return zoomTo(Math.min(start, x), Math.max(start, x));
    set({ step: snap(x) });
    clearTimeout(click);
    if (onClick) click = setTimeout(onClick, DOUBLE_CLICK_MS, x, down);
  };
  area.onpointerleave = area.onblur = () => {
    for (const line of lines) line.hidden = true;
    showTooltip(null);
  };
  area.ondblclick = () => {
    clearTimeout(click);
    if (!range) set({ from: null, to: null });
  };
  area.onkeydown = (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey || event.metaKey) return;
    event.preventDefault();
    const now = range ? keyed : (state.step ?? edges()[0]);
    const ahead = direction > 0 ? stops.filter((x) => x > now) : stops.filter((x) => x < now).reverse();
    keyed = ahead.slice(0, event.shiftKey ? 10 : 1).at(-1) ?? now;
    if (!range) moveCursor(Math.round(keyed));
    describeCursor();
  };

  area.tabIndex = 0;
  area.classList.add("plot");
  area.toggleAttribute("data-steps", !range);
  area.append(cursor, hover, selection);
  lines.add(hover);
  placeCursor();
  const unsubscribe = subscribe(["step", "from", "to"], placeCursor);
  return {
    describeCursor,
    destroy() {
      unsubscribe();
      lines.delete(hover);
      if (area.matches(":hover, :focus")) showTooltip(null);
    },
  };
}
