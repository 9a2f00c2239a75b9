// Polygons: the annotations, and the regions of reviews.

import { getCategoryColour } from "../core/colours.js";
import { buildPath } from "../stage/overlay.js";
import { createCategoryLegend, isCategoryVisible } from "./legend.js";

/** @import { Annotations, Point, ReviewAction } from "../core/types.js" */
/** @import { Transform } from "../stage/geometry.js" */
/** @import { Overlay } from "../stage/overlay.js" */
/** @import { LayerContent } from "./catalog.js" */

const KEEP_COLOUR = "#00a86b";
const EXCLUDE_COLOUR = "#e5252a";
const ARTEFACT_COLOUR = "#30343b";
const FILL_ALPHA = "22";

/**
 * @param {Overlay} overlay
 * @param {Transform} transform
 * @param {Point[][]} rings The outer ring, then its holes.
 * @param {string} colour
 */
function paintPolygon(overlay, transform, rings, colour) {
  const path = buildPath(transform, rings);
  overlay.context.fillStyle = colour + FILL_ALPHA;
  overlay.context.fill(path, "evenodd");
  overlay.strokePath(path, colour);
}

/**
 * Draw a region in green if it is kept, and in red with a dashed line if it is excluded.
 *
 * @param {Overlay} overlay
 * @param {Transform} transform
 * @param {{action: ReviewAction, polygon: Point[] | null}} review
 */
export function paintReviewRegion(overlay, transform, { action, polygon }) {
  if (!polygon) return;
  const isKept = action === "keep_region";
  overlay.context.setLineDash(isKept ? [] : [9 * overlay.pixelRatio, 4 * overlay.pixelRatio]);
  paintPolygon(overlay, transform, [polygon], isKept ? KEEP_COLOUR : EXCLUDE_COLOUR);
  overlay.context.setLineDash([]);
}

/**
 * Return a colour that depends only on the name, so that it is the same on every slide, unless
 * another name of this slide has taken it.
 *
 * @param {string} name
 * @param {string[]} usedColours
 */
function chooseColour(name, usedColours) {
  const hash = Array.from(name.toLowerCase()).reduce(
    (sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 65521,
    0,
  );
  const candidates = Array.from({ length: usedColours.length + 1 }, (_, step) =>
    getCategoryColour(hash + step),
  );
  return candidates.find((colour) => !usedColours.includes(colour)) ?? candidates[0];
}

/**
 * @param {Annotations} annotations
 * @returns {LayerContent}
 */
export function buildAnnotationContent({ regions }) {
  /** @type {string[]} */
  const usedColours = [];
  const categories = Array.from(
    Map.groupBy(regions, ({ name }) => name),
    ([name, members]) => {
      const colour = members[0].is_artefact
        ? ARTEFACT_COLOUR
        : chooseColour(name ?? "", usedColours);
      usedColours.push(colour);
      const polygons = members.flatMap((region) => region.polygons);
      return {
        key: `annotations:${name}`,
        label: name || "Unnamed",
        colour,
        polygons,
        count: polygons.length,
      };
    },
  );
  const visibleCategories = categories.filter(isCategoryVisible);
  return {
    painter(overlay, transform) {
      for (const { polygons, colour } of visibleCategories) {
        for (const rings of polygons) paintPolygon(overlay, transform, rings, colour);
      }
    },
    legend: [createCategoryLegend(categories)],
  };
}
