// Building elements and writing numbers.

/**
 * Make an element. Strings become text, never markup; absent children and props are left out.
 * @param {string} tag
 * @param {Record<string, any> | null} [props] properties (className, onclick, style, dataset) or attributes (class, aria-label)
 * @param {...any} children
 * @returns {HTMLElement}
 */
export function el(tag, props, ...children) {
  const element = document.createElement(tag);
  for (const [key, value] of Object.entries(props ?? {})) {
    if (value == null) continue;
    if (typeof value === "object") Object.assign(element[key], value);
    else if (key in element) element[key] = value;
    else element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/**
 * A labelled menu.
 * @param {string} label
 * @param {[any, string][]} options each one's value and text
 * @param {any} chosen
 * @param {(value: any) => void} onChoose
 * @returns {HTMLElement}
 */
export function menu(label, options, chosen, onChoose) {
  const onchange = ({ target }) => onChoose(options[target.selectedIndex][0]);
  const items = options.map(([value, text]) => el("option", { selected: value === chosen }, text));
  return el("label", { class: "menu" }, label, el("select", { "aria-label": label, onchange }, items));
}

/**
 * Read a number from an answer, where those that are not finite are strings.
 * @param {number | string | null | undefined} value
 * @returns {number | null}
 */
export function toNumber(value) {
  return value == null ? null : Number(value);
}

function written(value, digits) {
  const number = toNumber(value);
  if (number === null) return "–";
  if (!Number.isFinite(number)) return String(number).replace("Infinity", "Inf");
  const rounded = Number(number.toPrecision(digits));
  const size = Math.abs(rounded);
  return size === 0 || (size >= 1e-3 && size < 1e5) ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

/** @type {(value: number | string | null) => string} A number to three digits. */
export const format = (value) => written(value, 3);

/** @type {(value: number | string | null) => string} A number with all the digits that a float32 has. */
export const exact = (value) => written(value, 9);

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
