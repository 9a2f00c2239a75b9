// The map's points, and their colours.

import {
  getCategoryColour,
  interpolateColour,
  MISSING_COLOUR,
  SCORE_SCALE,
} from "../core/colours.js";
import { computeBoundingBox } from "../stage/geometry.js";
import { getSlideKey } from "../worklist/rows.js";

/** @import { Box, Point, Row, SlideKey, Worklist } from "../core/types.js" */
/** @typedef {{row: Row, position: Point}} MapPoint */

/**
 * @typedef {object} Colouring
 * @property {(row: Row) => string} getColour
 * @property {(row: Row) => string | null} [getCategory]
 * @property {(string | null)[]} [categories] Null stands for a missing value.
 * @property {[number, number]} [range]
 */

/** The side of the map, in the stage's coordinates. */
const MAP_SIZE = 1000;
const MARGIN = 50;

/**
 * @param {(SlideKey & {x: number, y: number})[]} positions From 0 to 1.
 * @param {Row[]} rows
 * @returns {MapPoint[]} From left to right.
 */
export function buildPoints(positions, rows) {
  const rowsByKey = new Map(rows.map((row) => [getSlideKey(row), row]));
  const toStage = (/** @type {number} */ value) => MARGIN + value * (MAP_SIZE - 2 * MARGIN);
  return positions
    .toSorted((first, second) => first.x - second.x)
    .flatMap((slide) => {
      const row = rowsByKey.get(getSlideKey(slide));
      return row
        ? [{ row, position: /** @type {Point} */ ([toStage(slide.x), toStage(slide.y)]) }]
        : [];
    });
}

/**
 * @param {Row[]} rows
 * @param {(row: Row) => number | null} getValue
 * @returns {Colouring}
 */
function buildNumericColouring(rows, getValue) {
  const values = rows
    .map(getValue)
    .filter((value) => value !== null)
    .sort((first, second) => first - second);
  const [low = 0, high = 1] = [values[0], values.at(-1)];
  return {
    range: [low, high],
    getColour(row) {
      const value = getValue(row);
      return value === null
        ? MISSING_COLOUR
        : interpolateColour(SCORE_SCALE, (value - low) / (high - low || 1));
    },
  };
}

/**
 * @param {Row[]} rows
 * @param {(row: Row) => string | null} getCategory
 * @param {string[]} classes They keep the colours that they have in the other views.
 * @returns {Colouring}
 */
function buildCategoryColouring(rows, getCategory, classes) {
  const groups = Map.groupBy(rows, getCategory);
  const otherNames = Array.from(groups)
    .sort(([, first], [, second]) => second.length - first.length)
    .flatMap(([name]) => (name === null || classes.includes(name) ? [] : [name]));
  const names = [...classes, ...otherNames];
  /** @type {Map<string | null, string>} */
  const colours = new Map(names.map((name, index) => [name, getCategoryColour(index)]));
  return {
    categories: [...names, null].filter((name) => groups.has(name)),
    getCategory,
    getColour: (row) => colours.get(getCategory(row)) ?? MISSING_COLOUR,
  };
}

/**
 * @param {Worklist} worklist
 * @param {string} colourBy `label`, `call`, `site` or `cohort`.
 * @returns {Colouring}
 */
export function buildColouring({ rows, kind, classes }, colourBy) {
  if (colourBy === "site" || colourBy === "cohort")
    return buildCategoryColouring(rows, (row) => row[colourBy], []);
  const isCall = colourBy === "call";
  if (kind !== "number" && kind !== "survival") {
    return buildCategoryColouring(rows, (row) => (isCall ? row.predicted : row.label), classes);
  }
  if (isCall) return buildNumericColouring(rows, (row) => row.value ?? row.risk);
  if (kind === "survival") {
    const getOutcome = (/** @type {Row} */ row) =>
      row.time === null ? null : row.event ? "event" : "censored";
    return buildCategoryColouring(rows, getOutcome, ["censored", "event"]);
  }
  return buildNumericColouring(rows, (row) =>
    Number.isFinite(Number(row.label ?? NaN)) ? Number(row.label) : null,
  );
}

/**
 * @param {MapPoint[]} points
 * @param {Point} position
 * @param {number} maxDistance
 */
export function findNearestPoint(points, [x, y], maxDistance) {
  let nearest = null;
  let nearestDistance = maxDistance;
  for (const point of points) {
    const distance = Math.hypot(point.position[0] - x, point.position[1] - y);
    if (distance >= nearestDistance) continue;
    nearest = point;
    nearestDistance = distance;
  }
  return nearest;
}

/**
 * @param {MapPoint[]} points
 * @returns {Box}
 */
export function computeMapBounds(points) {
  const [left, top, right, bottom] = computeBoundingBox(points.map(({ position }) => position));
  return [left - MARGIN, top - MARGIN, right + MARGIN, bottom + MARGIN];
}
