// One value axis for histograms whose bins differ in width, and from step to step.

/**
 * @typedef {{low: number, high: number, count: number}} Bin
 * @typedef {{low: number, high: number, label: string}} Band The label is of `low`. 0 has its own.
 */

const BANDS = 48; // aimed at
const LINEAR_REACH = 100; // how far below the largest value a linear axis still shows a step's bulk
const NO_WIDTH = 1e-290; // the stored bin that holds 0 ends below this

const isZero = ({ low, high }) => low === 0 && high === 0;
const magnitude = ({ low, high }) => Math.max(-low, high);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const from = (first, last) => Array.from({ length: last - first + 1 }, (_, i) => first + i);

/** @type {(edges: number[], counts: number[]) => Bin[]} The occupied bins. */
export function binsOf(edges, counts) {
  const edge = (i) => (Math.abs(edges[i]) < NO_WIDTH ? 0 : edges[i]);
  return counts.flatMap((count, i) => (count ? { low: edge(i), high: edge(i + 1), count } : []));
}

/** The size below which this share of the elements lies. */
function quantile(bins, share) {
  let left = share * sum(bins.map(({ count }) => count));
  const rising = bins.toSorted((a, b) => magnitude(a) - magnitude(b));
  return magnitude(rising.find(({ count }) => (left -= count) <= 0));
}

function short(value, digits) {
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  const rounded = Number(value.toPrecision(digits));
  return isPlain ? `${rounded}` : rounded.toExponential().replace("+", "");
}

const between = (edges, digits) =>
  edges.slice(1).map((high, i) => ({ low: edges[i], high, label: short(edges[i], digits) }));

function linearBands(low, high) {
  const rough = Math.max(high / BANDS - low / BANDS, magnitude({ low, high }) * 1e-9);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const width = decade * [1, 2, 2.5, 5, 10].find((each) => each * decade >= rough);
  const first = Math.floor(low / width);
  const edges = from(first, Math.max(first + 1, Math.ceil(high / width))).map((i) => i * width);
  return between(edges, 12);
}

/** Even in the logarithm on each side of 0, with one band a side for all that is under `floor`. */
function logBands(low, high, floor, smallest) {
  const bottom = Math.floor(Math.log10(floor));
  const decades = (end) => (end > 0 ? Math.max(0, Math.log10(end) - bottom) : 0);
  const rough = (decades(high) + decades(-low)) / BANDS;
  const width = [0.1, 0.2, 0.25, 0.5].find((each) => each >= rough) ?? Math.ceil(rough);
  const side = (end) => {
    if (end <= 0) return [];
    const powers = from(0, Math.ceil(decades(end) / width)).map((i) => 10 ** (bottom + i * width));
    const edges = powers.map((edge) => Math.min(edge, Number.MAX_VALUE));
    return smallest < edges[0] ? [0, ...edges] : edges;
  };
  return [...between(side(-low).map((edge) => -edge).reverse(), 2), ...between(side(high), 2)];
}

/**
 * Bands in rising order that cover all the steps: even ones, unless those would crush the bulk of
 * some step's values into the band beside 0.
 * @param {Bin[][]} steps
 * @returns {{bands: Band[], log: boolean}}
 */
export function chooseBands(steps) {
  const zero = steps.some((bins) => bins.some(isZero)) ? [{ low: 0, high: 0, label: "0" }] : [];
  const rest = steps.map((bins) => bins.filter((bin) => !isZero(bin))).filter((bins) => bins.length);
  if (!rest.length) return { bands: zero, log: false };
  const least = (measure) => Math.min(...rest.map(measure));
  const low = Math.min(least((bins) => bins[0].low), zero.length ? 0 : Infinity);
  const high = Math.max(-least((bins) => -bins.at(-1).high), zero.length ? 0 : -Infinity);
  const log = magnitude({ low, high }) > LINEAR_REACH * least((bins) => quantile(bins, 0.5));
  const smallest = least((bins) => Math.min(...bins.map((bin) => Math.max(bin.low, -bin.high))));
  const bands = log
    ? logBands(low, high, least((bins) => quantile(bins, 0.05)), smallest)
    : linearBands(low, high);
  const negative = bands.filter((band) => band.low < 0);
  return { bands: [...negative, ...zero, ...bands.slice(negative.length)], log };
}

/** The part of a bin that lies in each band, with its elements taken as evenly spread. */
function parts(bin, bands) {
  const overlaps = bands.map((band) => Math.max(0, Math.min(bin.high, band.high) - Math.max(bin.low, band.low)));
  const whole = sum(overlaps);
  if (whole) return overlaps.map((overlap) => overlap / whole);
  const home = isZero(bin)
    ? bands.findIndex(isZero)
    : bands.findLastIndex((band) => !isZero(band) && band.low <= bin.low);
  return bands.map((_, i) => Number(i === Math.max(home, 0)));
}

/**
 * The share of one step's values in each band. A bin may straddle bands, so it is an estimate.
 * @param {Bin[]} bins
 * @param {Band[]} bands
 * @returns {number[]}
 */
export function deal(bins, bands) {
  const total = sum(bins.map(({ count }) => count));
  const shares = bands.map(() => 0);
  for (const bin of bins) parts(bin, bands).forEach((part, i) => (shares[i] += (part * bin.count) / total));
  return shares;
}

/**
 * One step's bins as bars, each of whole bins, so that its range and its count are as recorded.
 * @param {Bin[]} bins
 * @param {Band[]} bands
 * @returns {(Bin & {left: number, right: number})[]} `left` and `right` are in bands. Exact zeros always have a bar.
 */
export function barsOf(bins, bands) {
  const zero = bands.findIndex(isZero);
  const place = (value, isEnd) => {
    const holds = (band) => !isZero(band) && (isEnd ? band.low < value : band.low <= value);
    const at = Math.max(bands.findLastIndex(holds), zero === 0 ? 1 : 0);
    return at + Math.min(Math.max((value - bands[at].low) / (bands[at].high - bands[at].low), 0), 1);
  };
  const placed = bins.filter((bin) => !isZero(bin)).map((bin) => ({ ...bin, left: place(bin.low, false), right: place(bin.high, bin.high > bin.low) }));
  const bars = [...Map.groupBy(placed, ({ left, right }) => Math.floor((left + right) / 2)).values()].map((own) => ({
    ...own[0],
    high: own.at(-1).high,
    right: own.at(-1).right,
    count: sum(own.map(({ count }) => count)),
  }));
  if (zero >= 0) bars.push({ low: 0, high: 0, count: bins.find(isZero)?.count ?? 0, left: zero, right: zero + 1 });
  return bars.sort((a, b) => a.left - b.left);
}
