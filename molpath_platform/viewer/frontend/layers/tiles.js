// The layers that give each tile a colour: scores, attention, calls and rejections.

import {
  ATTENTION_SCALE,
  createColourMap,
  getCategoryColour,
  packColour,
  SCORE_SCALE,
} from "../core/colours.js";
import { createSelect } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { formatCode, formatNumber } from "../core/format.js";
import { changeState, store } from "../core/store.js";
import { computeTileOpacities, rasterizeTiles } from "../stage/geometry.js";
import {
  createCaption,
  createCategoryLegend,
  createScaleLegend,
  isCategoryVisible,
} from "./legend.js";

/** @import { RejectedTiles, Slide, TileGrid, TilePredictions } from "../core/types.js" */
/** @import { Evidence } from "../slide/evidence.js" */
/** @import { Painter } from "../stage/overlay.js" */
/** @import { LayerContent } from "./catalog.js" */
/** @import { Category } from "./legend.js" */

const FRAME_WIDTH_PX = 3;
/** Rejected tiles of this size are striped, to distinguish them from calls of the same colour. */
const MIN_STRIPED_SIZE_PX = 20;
const MASK_COLOUR = "#f9cb35";
/** @type {Record<string, string>} */
const REJECTION_COLOURS = {
  background: "#9aa0aa",
  padding: "#30343b",
  pen: "#0072b2",
  blur: "#e69f00",
  outside_region: "#009e73",
  gate: "#56b4e9",
  not_sampled: "#b5bd00",
  unreadable: "#e0245e",
  flat: "#8c6d31",
  few_cells: "#8a63d2",
};

/**
 * @param {TileGrid} grid
 * @param {(index: number) => number} getColour A packed colour, or 0 to omit the tile.
 * @returns {Painter}
 */
export function createTilePainter(grid, getColour) {
  const colours = new Uint32Array(grid.count).map((_, index) => getColour(index));
  return (overlay, transform) => {
    const { opacity, pixelRatio } = overlay;
    const { frame, interior } = computeTileOpacities(
      opacity,
      (grid.extent_px * transform.scale) / pixelRatio,
    );
    overlay.canvas.style.opacity = String(frame);
    const inside = { insetPx: Math.round(FRAME_WIDTH_PX * pixelRatio), alpha: interior / frame };
    overlay.paintPixels((raster) => rasterizeTiles(raster, transform, grid, colours, inside));
  };
}

/**
 * @param {TileGrid} grid
 * @param {Uint8Array | Uint16Array} categoryIndices
 * @param {Category[]} categories
 * @returns {LayerContent}
 */
function buildCategoryContent(grid, categoryIndices, categories) {
  const colours = categories.map((category) =>
    isCategoryVisible(category) ? packColour(category.colour) : 0,
  );
  const counts = categories.map(() => 0);
  for (const index of categoryIndices) counts[index] += 1;
  const presentCategories = categories
    .map((category, index) => ({ ...category, count: counts[index] }))
    .filter(({ count }) => count > 0);
  return {
    painter: createTilePainter(grid, (index) => colours[categoryIndices[index]]),
    legend: [
      presentCategories.length
        ? createCategoryLegend(presentCategories)
        : createCaption("No tiles."),
    ],
  };
}

/**
 * @param {Evidence} evidence
 * @returns {LayerContent}
 */
export function buildScoreContent(evidence) {
  const { scores, value, classes } = evidence;
  if (!scores) {
    const [low, high] = evidence.value_range ?? [0, 1];
    const getColour = createColourMap(SCORE_SCALE, [low, high]);
    return {
      painter: createTilePainter(evidence, (index) => getColour(value?.[index] ?? NaN)),
      legend: [createScaleLegend(SCORE_SCALE, [low, (low + high) / 2, high].map(formatNumber))],
    };
  }
  const { className } = store.state;
  const selectedClass = classes.includes(className) ? className : "";
  const classIndex = Math.max(classes.indexOf(selectedClass || (evidence.evidence_class ?? "")), 0);
  const getColour = createColourMap(SCORE_SCALE, [0, 1]);
  const options = [
    ["", `${evidence.evidence_class ?? classes[0]} (the call)`],
    ...classes.map((name) => [name, name]),
  ];
  const select = createSelect("Class", options, selectedClass, (name) =>
    changeState({ className: name }),
  );
  return {
    painter: createTilePainter(evidence, (index) =>
      getColour(scores[index * classes.length + classIndex]),
    ),
    legend: [
      createElement("label", "legend-class", "of", select),
      createScaleLegend(SCORE_SCALE, ["0%", "50%", "100%"]),
    ],
  };
}

/**
 * @param {TilePredictions} predictions
 * @param {Slide} slide
 * @returns {LayerContent}
 */
export function buildAttentionContent(predictions, { tile_layers: names }) {
  const attention = predictions.relative_attention ?? [];
  const caption = createCaption(names.attention_description);
  if (names.attention_kind === "mask") {
    const colour = packColour(MASK_COLOUR);
    return {
      painter: createTilePainter(predictions, (index) => (attention[index] > 0 ? colour : 0)),
      legend: [caption],
    };
  }
  const [low, high] = predictions.attention_range;
  const getColour = createColourMap(ATTENTION_SCALE, [low, high]);
  const ticks = [`${low}×`, `${(low + high) / 2}×`, `≥${high}×`];
  caption.append(" 1× is an equal weight.");
  return {
    painter: createTilePainter(predictions, (index) => getColour(attention[index])),
    legend: [createScaleLegend(ATTENTION_SCALE, ticks), caption],
  };
}

/** @param {TilePredictions} predictions */
export function buildCallContent(predictions) {
  const categories = predictions.classes.map((name, index) => ({
    key: `calls:${name}`,
    label: name,
    colour: getCategoryColour(index),
  }));
  return buildCategoryContent(predictions, predictions.call ?? new Uint8Array(), categories);
}

/**
 * @param {RejectedTiles} rejected
 * @returns {LayerContent}
 */
export function buildRejectedContent(rejected) {
  const categories = rejected.reasons.map(({ code, description }, index) => ({
    key: `rejected:${code}`,
    label: formatCode(code),
    colour: REJECTION_COLOURS[code] ?? getCategoryColour(index),
    description,
    isHiddenByDefault: code === "background",
  }));
  const { painter, legend } = buildCategoryContent(rejected, rejected.reason, categories);
  return {
    legend,
    painter(overlay, transform) {
      painter?.(overlay, transform);
      if (rejected.extent_px * transform.scale >= MIN_STRIPED_SIZE_PX * overlay.pixelRatio)
        overlay.eraseStripes();
    },
  };
}
