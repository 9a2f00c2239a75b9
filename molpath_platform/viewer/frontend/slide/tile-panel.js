// The selected tile's scores, and the most similar tiles of other patients.

import {
  createClassName,
  createEmptyState,
  createErrorText,
  createLink,
  createLoadingState,
  createProperties,
} from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import {
  formatCode,
  formatCount,
  formatInteger,
  formatNumber,
  formatPercent,
} from "../core/format.js";
import { createCrop, getImageSource } from "../core/images.js";
import { Resource, store } from "../core/store.js";
import { getSlideChanges } from "../core/url-state.js";
import { findTile } from "../stage/geometry.js";
import { getEvidence, getPredictions, getRejectedTiles, getSlideParameters } from "./data.js";
import { getScores, getSquare, isDecidedByRegions } from "./evidence.js";
import { createScoreBars } from "./prediction.js";

/** @import { Child } from "../core/dom.js" */
/** @import { Neighbour, Point, RejectedTiles, RejectionReason, Slide, TilePredictions } from "../core/types.js" */

/**
 * @typedef {object} SelectedTile
 * @property {{x: number, y: number, extent: number} | null} square
 * @property {number} index Its index in the predictions, or -1.
 * @property {RejectionReason | null} rejection
 */

/** Screen pixels across a neighbour when it is opened. */
const NEIGHBOUR_SIZE_PX = 224;

/**
 * @type {Resource<{state: string, progress?: number, neighbours?: Neighbour[], unreadable_slide_count?: number,
 *   query?: {x: number | null, y: number, extent_px: number}}>}
 */
const similarResource = new Resource("similar");

const locateTile = memoizeLast(
  /** @type {(point: Point, predictions: TilePredictions | null, rejected: RejectedTiles | null) => SelectedTile} */
  (point, predictions, rejected) => {
    const index = predictions?.has_positions ? findTile(predictions, point) : -1;
    if (predictions && index >= 0)
      return { square: getSquare(predictions, index), index, rejection: null };
    const rejectedIndex = rejected ? findTile(rejected, point) : -1;
    if (!rejected || rejectedIndex < 0) return { square: null, index, rejection: null };
    return {
      square: getSquare(rejected, rejectedIndex),
      index,
      rejection: rejected.reasons[rejected.reason[rejectedIndex]],
    };
  },
);

/**
 * @param {Slide} slide
 * @param {SelectedTile} tile
 */
function getSimilarTiles(slide, { index }) {
  const { tile: point } = store.state;
  const position = point
    ? { x: point[0], y: point[1] }
    : { tile: getPredictions(slide)?.tile[index] };
  return similarResource.get({ ...getSlideParameters(slide), ...position });
}

/**
 * @param {Slide} slide
 * @returns {SelectedTile | null}
 */
export function getSelectedTile(slide) {
  const { tile: point, tileNumber } = store.state;
  if (!point) {
    const isValid = tileNumber !== null && getPredictions(slide)?.tile[tileNumber] !== undefined;
    return isValid ? { square: null, index: tileNumber, rejection: null } : null;
  }
  const tile = locateTile(point, getPredictions(slide), getRejectedTiles(slide));
  if (tile.square || slide.layers.predictions || !slide.layers.similar) return tile;
  // Only the search knows the position of a tile that is embedded but not scored.
  const query = getSimilarTiles(slide, tile)?.query;
  return query && query.x !== null
    ? { ...tile, square: { x: query.x, y: query.y, extent: query.extent_px } }
    : tile;
}

/**
 * @param {Slide} slide
 * @param {TilePredictions} predictions
 * @param {number} index
 * @returns {[string, Child][]}
 */
function listPredictionProperties({ kind, tile_layers: names }, predictions, index) {
  const { call, value, classes } = predictions;
  const attention = predictions.relative_attention?.[index];
  const attentionText =
    names.attention_kind === "mask" ? (attention ? "Yes" : "No") : `${formatNumber(attention)}×`;
  return [
    [
      names.scorer_name ? `${names.scorer_name} call` : "Call",
      call && createClassName(classes[call[index]] ?? null, classes),
    ],
    [kind === "survival" ? "Risk" : "Value", value && formatNumber(value[index])],
    [formatCode(names.attention_name), attention !== undefined && attentionText],
  ];
}

/** @param {Slide} slide */
function createRegionScores(slide) {
  const evidence = isDecidedByRegions(slide) ? getEvidence(slide) : null;
  const index = evidence && store.state.tile ? findTile(evidence, store.state.tile) : -1;
  const scores = evidence && index >= 0 ? getScores(evidence, index) : null;
  if (!scores) return null;
  return [
    createElement("h3", "eyebrow", `${slide.decision?.stage}, for the region`),
    createScoreBars(slide.classes, scores),
  ];
}

/**
 * @param {Slide} slide
 * @param {SelectedTile} tile
 */
function createTileDetails(slide, { square, index, rejection }) {
  const predictions = index >= 0 ? getPredictions(slide) : null;
  if (!square && !predictions)
    return createEmptyState("tile", "No tile here", "The study has no tile at this point.");
  const scores = predictions && getScores(predictions, index);
  const mpp = slide.image?.mpp;
  const properties = createProperties([
    ...(predictions ? listPredictionProperties(slide, predictions, index) : []),
    ["Rejected", rejection && formatCode(rejection.code)],
    ["x, y", square && `${square.x}, ${square.y}`],
    [
      "Side",
      square &&
        (mpp ? `${formatNumber(square.extent * mpp)} µm` : `${formatInteger(square.extent)} px`),
    ],
  ]);
  return [
    createElement("div", "tile-summary", createCrop(getImageSource(slide), square), properties),
    scores && createScoreBars(slide.classes, scores),
    rejection && createElement("p", "muted", rejection.description),
    createRegionScores(slide),
  ];
}

/**
 * @param {Neighbour} neighbour
 * @param {string[]} classes
 */
function createNeighbourLink(neighbour, classes) {
  const { x, y, extent_px: extent, patient_id: patientId, cohort, similarity } = neighbour;
  const square = x !== null && y !== null && extent !== null ? { x, y, extent } : null;
  const changes = getSlideChanges(neighbour);
  if (square) {
    changes.tile = [square.x + (square.extent >> 1), square.y + (square.extent >> 1)];
    changes.viewport = [...changes.tile, square.extent / NEIGHBOUR_SIZE_PX];
  }
  return createLink(
    changes,
    {
      class: "neighbour",
      title: `${patientId} in ${cohort}, called ${neighbour.predicted ?? "–"}`,
    },
    createElement(
      "span",
      "gallery-item",
      createCrop(neighbour, square),
      createElement("span", "gallery-score", similarity.toFixed(2)),
    ),
    createClassName(neighbour.label, classes),
    createElement("span", "muted small truncated", patientId),
  );
}

/** @param {Slide} slide */
function createNeighbours({ classes }) {
  const { value, error } = similarResource;
  if (error)
    return error.code === "unavailable"
      ? createElement("p", "muted", error.message)
      : createErrorText(error.message);
  if (!value) return createLoadingState("Searching");
  if (!value.neighbours)
    return createLoadingState(`Building the index: ${formatPercent(value.progress)}`);
  if (!value.neighbours.length)
    return createElement("p", "muted", "No other patient has comparable tiles.");
  return [
    createElement(
      "div",
      "gallery neighbours",
      value.neighbours.map((neighbour) => createNeighbourLink(neighbour, classes)),
    ),
    createElement("p", "muted small", "Each shows its cosine similarity and its patient’s label."),
    value.unreadable_slide_count
      ? createElement(
          "p",
          "notice warning",
          `${formatCount(value.unreadable_slide_count, "slide")} could not be searched.`,
        )
      : null,
  ];
}

export function createTilePanel() {
  const details = createElement("section", { "aria-label": "Selected tile" });
  const similar = createElement("section", { "aria-label": "Similar tiles" });

  /** @param {Slide} slide */
  function update(slide) {
    const tile = getSelectedTile(slide);
    renderIfChanged(
      details,
      [slide, store.state.tile, JSON.stringify(tile), getPredictions(slide)],
      () =>
        tile
          ? createTileDetails(slide, tile)
          : createEmptyState(
              "tile",
              "No tile is selected",
              "Click the tissue to see a tile’s scores, and similar tiles in other patients.",
            ),
    );
    similar.hidden =
      !tile || !slide.layers.similar || tile.rejection !== null || (!tile.square && tile.index < 0);
    if (!tile || similar.hidden) return;
    renderIfChanged(similar, [getSimilarTiles(slide, tile), similarResource.error], () => [
      createElement("h3", "eyebrow", "Similar tiles in other patients"),
      createNeighbours(slide),
    ]);
  }
  return { element: createElement("div", "panel", details, similar), update };
}
