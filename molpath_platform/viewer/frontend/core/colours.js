// Fixed colour scales, so that a colour has the same meaning on every slide.

/** Okabe and Ito's palette in the order of the reports, then colours for further categories. */
const CATEGORY_COLOURS = [
  "#0072b2",
  "#d55e00",
  "#009e73",
  "#cc79a7",
  "#e69f00",
  "#56b4e9",
  "#8a63d2",
  "#8c6d31",
  "#b5bd00",
  "#e0245e",
  "#00b8b8",
  "#5d6b7c",
];
export const MISSING_COLOUR = "#9aa0aa";

/** Samples of matplotlib's viridis and inferno, which are CC0. */
export const SCORE_SCALE =
  "#440154 #472d7b #3b528b #2c728e #21918c #28ae80 #5ec962 #addc30 #fde725".split(" ");
export const ATTENTION_SCALE =
  "#000004 #210c4a #57106e #8a226a #bc3754 #e45a31 #f98e09 #f9cb35 #fcffa4".split(" ");

/** @param {number} index Negative for a value that is not a category. */
export function getCategoryColour(index) {
  return index < 0 ? MISSING_COLOUR : CATEGORY_COLOURS[index % CATEGORY_COLOURS.length];
}

/** @param {string} colour As `#rrggbb`. */
function parseChannels(colour) {
  return [1, 3, 5].map((offset) => Number.parseInt(colour.slice(offset, offset + 2), 16));
}

/**
 * Return an opaque pixel of a little-endian `Uint32Array` view of `ImageData`.
 *
 * @param {string} colour As `#rrggbb`.
 */
export function packColour(colour) {
  const [red, green, blue] = parseChannels(colour);
  return ((255 << 24) | (blue << 16) | (green << 8) | red) >>> 0;
}

/**
 * @param {string[]} scale Evenly spaced colours.
 * @param {number} fraction Clamped to the range from 0 to 1.
 */
export function interpolateColour(scale, fraction) {
  const position = Math.min(Math.max(fraction, 0), 1) * (scale.length - 1);
  const index = Math.min(Math.floor(position), scale.length - 2);
  const upper = parseChannels(scale[index + 1]);
  const digits = parseChannels(scale[index]).map((lower, channel) =>
    Math.round(lower + (upper[channel] - lower) * (position - index))
      .toString(16)
      .padStart(2, "0"),
  );
  return `#${digits.join("")}`;
}

/**
 * Return a function from a value to a packed colour. NaN is transparent.
 *
 * @param {string[]} scale
 * @param {[number, number]} range The values at the two ends of `scale`.
 */
export function createColourMap(scale, [low, high]) {
  const table = Uint32Array.from({ length: 256 }, (_, index) =>
    packColour(interpolateColour(scale, index / 255)),
  );
  const factor = high > low ? 255 / (high - low) : 0;
  return (/** @type {number} */ value) =>
    table[Math.round(Math.min(Math.max((value - low) * factor, 0), 255))] ?? 0;
}
