// Nuclei: a density map when zoomed out, then dots, then ellipses. They are fetched by grid cell.

import { buildApiUrl, fetchData } from "../core/api.js";
import { createColourMap, getCategoryColour, packColour, SCORE_SCALE } from "../core/colours.js";
import { createErrorText } from "../core/components.js";
import { memoizeLast } from "../core/dom.js";
import { formatCode, formatCount, formatInteger } from "../core/format.js";
import { Resource, scheduleUpdate, store } from "../core/store.js";
import { getSlideParameters } from "../slide/data.js";
import { fillSquare, getVisibleBox, listCells } from "../stage/geometry.js";
import {
  createCaption,
  createCategoryLegend,
  createScaleLegend,
  isCategoryVisible,
} from "./legend.js";
import { createTilePainter } from "./tiles.js";

/** @import { Box, Nuclei, NucleusDensity, Slide } from "../core/types.js" */
/** @import { Transform } from "../stage/geometry.js" */
/** @import { Overlay } from "../stage/overlay.js" */
/** @import { Stage } from "../stage/stage.js" */
/** @import { LayerContent } from "./catalog.js" */

const CELL_UM = 1024;
const MAX_CELL_COUNT = 96;
const MAX_NUCLEI_PER_CELL = 100_000;
/** The coarsest resolutions of the screen at which dots and ellipses are drawn. */
const MAX_DOT_MPP = 3;
const MAX_ELLIPSE_MPP = 0.8;
const ASSUMED_MPP = 0.5;
const UNTYPED_COLOUR = "#00e08a";
/** Bright colours that differ from haematoxylin and eosin. */
const TYPE_COLOURS = ["#00d0ff", "#ffd000", UNTYPED_COLOUR];

/** @type {Resource<NucleusDensity>} */
const densityResource = new Resource("layers/nuclei/density");

/** The nuclei of one slide's recently visible cells. */
class CellCache {
  /** @type {Map<string, Nuclei | null>} Null while loading. The least recently used is first. */
  #cells = new Map();
  loadedCount = 0;
  /** @type {Error | null} */
  error = null;

  /** @param {Slide} slide */
  constructor(slide) {
    this.parameters = getSlideParameters(slide);
    this.mpp = slide.image?.mpp ?? ASSUMED_MPP;
  }

  /**
   * Return the loaded cells that overlap `box`, and request the others.
   *
   * @param {Box} box
   */
  getCells(box) {
    const boxes = listCells(box, Math.round(CELL_UM / this.mpp));
    const cells = boxes.map((cellBox) => this.#getCell(cellBox));
    const excessCount = this.#cells.size - Math.max(MAX_CELL_COUNT, boxes.length);
    for (const key of this.#cells.keys().take(Math.max(excessCount, 0))) this.#cells.delete(key);
    return cells.filter((cell) => cell !== null);
  }

  /** @param {Box} box */
  #getCell(box) {
    const key = String(box);
    const cell = this.#cells.get(key) ?? null;
    if (!this.#cells.delete(key)) this.#loadCell(box);
    this.#cells.set(key, cell);
    return cell;
  }

  /** @param {Box} box */
  async #loadCell(box) {
    const [left, top, right, bottom] = box;
    const parameters = { ...this.parameters, left, top, right, bottom, limit: MAX_NUCLEI_PER_CELL };
    try {
      this.#cells.set(String(box), await fetchData(buildApiUrl("layers/nuclei", parameters)));
      this.loadedCount += 1;
    } catch (error) {
      this.error = /** @type {Error} */ (error);
    }
    scheduleUpdate();
  }
}

/**
 * @param {Overlay} overlay
 * @param {Transform} transform
 * @param {Nuclei[]} cells
 * @param {(string | null)[]} colours By type. Null hides a type.
 */
function paintDots(overlay, { left, top, scale }, cells, colours) {
  const packedColours = colours.map((colour) => (colour ? packColour(colour) : 0));
  overlay.paintPixels((raster) => {
    for (const { count, x, y, minor, type } of cells) {
      for (let index = 0; index < count; index++) {
        const colour = packedColours[type?.[index] ?? 0];
        if (!colour) continue;
        const size = Math.max(Math.round(minor[index] * scale * 1.2), 2 * overlay.pixelRatio);
        fillSquare(
          raster,
          (x[index] - left) * scale - size / 2,
          (y[index] - top) * scale - size / 2,
          size,
          colour,
        );
      }
    }
  });
}

/**
 * @param {Overlay} overlay
 * @param {Transform} transform
 * @param {Nuclei[]} cells
 * @param {(string | null)[]} colours By type. Null hides a type.
 * @param {number} lineWidthPx
 */
function paintEllipses(
  { context, pixelRatio },
  { left, top, scale, width, height },
  cells,
  colours,
  lineWidthPx,
) {
  context.lineWidth = lineWidthPx * pixelRatio;
  for (const [typeIndex, colour] of colours.entries()) {
    if (!colour) continue;
    context.strokeStyle = colour;
    for (const { count, x, y, major, minor, angle, type } of cells) {
      for (let index = 0; index < count; index++) {
        const centreX = (x[index] - left) * scale;
        const centreY = (y[index] - top) * scale;
        const radius = major[index] * scale;
        const isVisible =
          centreX > -radius &&
          centreX < width + radius &&
          centreY > -radius &&
          centreY < height + radius;
        if (!isVisible || (type?.[index] ?? 0) !== typeIndex) continue;
        context.beginPath();
        context.ellipse(
          centreX,
          centreY,
          radius,
          minor[index] * scale,
          angle[index],
          0,
          2 * Math.PI,
        );
        context.stroke();
      }
    }
  }
}

/** @param {NucleusDensity} density */
function describeTiles({ tile_count: count }) {
  return count ? formatCount(count, "segmented tile") : "the segmented tiles";
}

const buildDensityContent = memoizeLast((/** @type {NucleusDensity} */ density) => {
  const { left, top, cell_px: extent, per_mm2: values, max_per_mm2: maximum } = density;
  const columnCount = density.shapes.per_mm2[1];
  const grid = {
    count: values.length,
    extent_px: extent,
    x: Float64Array.from(values, (_, index) => left + (index % columnCount) * extent),
    y: Float64Array.from(values, (_, index) => top + Math.floor(index / columnCount) * extent),
  };
  const getColour = createColourMap(SCORE_SCALE, [0, maximum]);
  return {
    painter: createTilePainter(grid, (index) => (values[index] > 0 ? getColour(values[index]) : 0)),
    legend: [
      createScaleLegend(SCORE_SCALE, [
        "0",
        formatInteger(maximum / 2),
        `≥${formatInteger(maximum)}`,
      ]),
      createCaption(`Nuclei per mm² in ${describeTiles(density)}. Zoom in to see each one.`),
    ],
  };
});

/**
 * @param {CellCache} cache
 * @param {NucleusDensity} density
 * @returns {LayerContent}
 */
function buildCellContent(cache, density) {
  const { types } = density;
  const categories = (types.length ? types : ["nucleus"]).map((name, index) => ({
    key: `nuclei:${name}`,
    label: formatCode(name),
    colour: types.length ? (TYPE_COLOURS[index] ?? getCategoryColour(index)) : UNTYPED_COLOUR,
  }));
  const colours = categories.map((category) =>
    isCategoryVisible(category) ? category.colour : null,
  );
  return {
    painter(overlay, transform) {
      const screenMpp = (cache.mpp / transform.scale) * overlay.pixelRatio;
      // The frame in which the view passes the limit is drawn before the layer changes to density.
      if (screenMpp > MAX_DOT_MPP) return;
      const cells = cache.getCells(getVisibleBox(transform));
      if (screenMpp > MAX_ELLIPSE_MPP) paintDots(overlay, transform, cells, colours);
      else
        paintEllipses(overlay, transform, cells, colours, screenMpp > MAX_ELLIPSE_MPP / 2 ? 1 : 2);
    },
    legend: [
      createCategoryLegend(categories),
      cache.error
        ? createErrorText(cache.error.message)
        : createCaption(`Ellipses fitted to the nuclei of ${describeTiles(density)}.`),
    ],
  };
}

/**
 * Return the function that gives the layer's content for a slide.
 *
 * @param {Stage} stage
 * @returns {(slide: Slide) => LayerContent | Error | null}
 */
export function createNucleiSource(stage) {
  const isZoomedIn = () =>
    (stage.image?.mpp ?? ASSUMED_MPP) / stage.getTransform().scale <= MAX_DOT_MPP;
  const updateOnChange = memoizeLast((/** @type {boolean} */ _isZoomedIn) => scheduleUpdate());
  stage.addEventListener("draw", () => updateOnChange(isZoomedIn()));
  const getCache = memoizeLast((/** @type {Slide} */ slide) => new CellCache(slide));
  const getCellContent = memoizeLast(
    /** @type {(cache: CellCache, density: NucleusDensity, ...dependencies: unknown[]) => LayerContent} */ (
      buildCellContent
    ),
  );
  return (slide) => {
    const density = densityResource.get(getSlideParameters(slide));
    if (!density) return densityResource.error;
    if (!isZoomedIn()) return buildDensityContent(density);
    const cache = getCache(slide);
    return getCellContent(cache, density, cache.loadedCount, cache.error, store.state.toggled);
  };
}
