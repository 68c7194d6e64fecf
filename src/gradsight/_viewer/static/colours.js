// Colours that colour-blind readers can tell apart, on light and on dark.

const OKABE_ITO = ["#2b8cce", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#a89b1c", "#8a8f98"];
const VIRIDIS = [
  [68, 1, 84],
  [71, 45, 123],
  [59, 82, 139],
  [44, 114, 142],
  [33, 145, 140],
  [40, 174, 128],
  [94, 201, 98],
  [173, 220, 48],
  [253, 231, 37],
];
const BLUE_TO_ORANGE = [
  [16, 72, 150],
  [104, 164, 214],
  [228, 229, 231],
  [244, 170, 80],
  [170, 76, 0],
];

export const NAN_COLOUR = "#e8202a";
export const INF_COLOUR = "#ff7af5";
export const ZERO_COLOUR = "#000000";
export const MISSING_COLOUR = "#8a8f9826";

/** @type {(index: number) => string} The colour of a line, or of a run. */
export const seriesColour = (index) => OKABE_ITO[index % OKABE_ITO.length];

function along(stops, share) {
  const position = Math.min(Math.max(share || 0, 0), 1) * (stops.length - 1);
  const below = Math.min(Math.floor(position), stops.length - 2);
  const mixed = stops[below].map((low, i) => Math.round(low + (stops[below + 1][i] - low) * (position - below)));
  return `rgb(${mixed.join(", ")})`;
}

/** @type {(share: number) => string} The colour of a magnitude, from dark at 0 to bright at 1. */
export const sequential = (share) => along(VIRIDIS, share);

/** @type {(offset: number) => string} The colour of a deviation, from blue at -1 through grey to orange at 1. */
export const diverging = (offset) => along(BLUE_TO_ORANGE, (offset + 1) / 2);

/** @type {(name: string) => string} A colour of the present theme, by the name of its CSS variable. */
export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
