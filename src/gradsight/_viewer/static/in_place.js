// Redrawing without disturbing the reader: not during a drag, and with nothing moved under the eye.

let letGo = null; // a promise, while a button of the pointer is down

addEventListener(
  "pointerdown",
  () => {
    letGo ??= new Promise((resolve) => {
      const listening = new AbortController();
      const end = () => {
        listening.abort();
        letGo = null;
        setTimeout(resolve); // after the click that follows
      };
      for (const type of ["pointerup", "pointercancel", "contextmenu", "change"]) addEventListener(type, end, { signal: listening.signal });
    });
  },
  true,
);

/** @type {() => Promise<void>} Wait until no drag is under way, and no menu is open. */
export async function whenLetGo() {
  while (letGo || document.querySelector(":is(select:open)")) await Promise.race([letGo ?? [], new Promise((resolve) => setTimeout(resolve, 100))].flat());
}

const keyOf = (node) => [node.closest("[id]")?.id, node.closest("[data-key]")?.dataset.key, node.ariaLabel, node.closest("figure")?.ariaLabel].join();
const stopsIn = (part, key) => [...part.querySelectorAll("a, button, select, summary, [tabindex]")].filter((node) => keyOf(node) === key);

/** The section under the pointer, else the first in view. */
function anchorIn(part) {
  const sections = [...part.querySelectorAll("section[id]")];
  const top = document.querySelector("body > header").offsetHeight;
  return sections.find((each) => each.matches(":hover")) ?? sections.find((each) => each.getBoundingClientRect().bottom > top);
}

/**
 * Redraw a part, and leave the scroll position, the focus and what was unfolded as they were.
 * @param {HTMLElement} part
 * @param {() => void} redraw
 */
export function inPlace(part, redraw) {
  const focused = part.querySelector(":focus");
  const [key, place] = focused ? [keyOf(focused), stopsIn(part, keyOf(focused)).indexOf(focused)] : [];
  const wasOpen = new Map([...part.querySelectorAll("details")].map((node) => [keyOf(node), node.open]));
  const anchor = scrollY > 0 ? anchorIn(part) : null;
  const before = anchor?.getBoundingClientRect().top;

  // A page that became shorter than the reader has scrolled would be pulled down.
  const main = document.querySelector("main");
  main.style.minHeight = scrollY > 0 ? `${scrollY + innerHeight - main.offsetTop}px` : "";
  redraw();
  for (const node of part.querySelectorAll("details")) node.open = wasOpen.get(keyOf(node)) ?? node.open;
  if (focused) stopsIn(part, key)[place]?.focus({ preventScroll: true });
  const after = anchor && document.getElementById(anchor.id)?.getBoundingClientRect().top;
  if (after != null) scrollBy(0, after - before);
}
