// The squares whose scores gave a call: tiles, or the regions of a cascade's deciding stage.

/** @import { Slide, TileGrid, TilePredictions } from "../core/types.js" */

/**
 * @typedef {TileGrid & Pick<TilePredictions, "classes" | "scores" | "value" | "value_range" |
 *   "supporting" | "opposing" | "evidence_class" | "has_positions">} Evidence
 */

const MAX_GALLERY_COUNT = 12;

/** @param {Slide} slide */
export function isDecidedByRegions(slide) {
  return slide.decision?.uses_tile_scores === false;
}

/**
 * Return the deciding stage's regions in the form of tile predictions. A region supports the call
 * if that is its most probable class, and otherwise opposes it.
 *
 * @param {Slide} slide
 * @returns {Evidence}
 */
export function buildRegionEvidence({ decision, classes, patient }) {
  const regions = decision?.regions ?? [];
  const call = patient?.predicted ?? null;
  const callIndex = classes.indexOf(call ?? "");
  const ranking = regions
    .flatMap(({ scores }, index) =>
      scores
        ? [{ index, score: scores[callIndex], agrees: scores[callIndex] === Math.max(...scores) }]
        : [],
    )
    .sort((first, second) => second.score - first.score);
  /** @param {typeof ranking} entries */
  const getIndices = (entries) => entries.slice(0, MAX_GALLERY_COUNT).map(({ index }) => index);
  return {
    count: regions.length,
    extent_px: regions[0]?.extent_px ?? 0,
    x: Int32Array.from(regions, ({ x }) => x),
    y: Int32Array.from(regions, ({ y }) => y),
    scores: Float32Array.from(regions.flatMap(({ scores }) => scores ?? classes.map(() => NaN))),
    classes,
    value_range: null,
    has_positions: true,
    evidence_class: call,
    supporting: getIndices(ranking.filter(({ agrees }) => agrees)),
    opposing: getIndices(ranking.filter(({ agrees }) => !agrees).reverse()),
  };
}

/**
 * Return one square's probability of each class.
 *
 * @param {Evidence} evidence
 * @param {number} index
 */
export function getScores({ scores, classes }, index) {
  return scores
    ? Array.from(scores.subarray(index * classes.length, (index + 1) * classes.length))
    : null;
}

/**
 * @param {TileGrid} grid
 * @param {number} index
 */
export function getSquare({ x, y, extent_px: extent }, index) {
  return { x: x[index], y: y[index], extent };
}
