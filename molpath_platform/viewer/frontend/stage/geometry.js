// Conversions between slide and screen coordinates, and the rasterisation of tiles.

/** @import { Box, Point, TileGrid } from "../core/types.js" */

/**
 * What a canvas shows: the slide coordinates of its corner, and its pixels per slide pixel.
 *
 * @typedef {{left: number, top: number, scale: number, width: number, height: number}} Transform
 */

/** @typedef {{pixels: Uint32Array, width: number, height: number}} Raster */

const FRAME_TRANSITION_PX = [48, 240];

/**
 * @param {Transform} transform
 * @returns {Box}
 */
export function getVisibleBox({ left, top, scale, width, height }) {
  return [left, top, left + width / scale, top + height / scale];
}

/**
 * @param {Transform} transform
 * @param {Point} point
 * @returns {Point}
 */
export function toScreenPoint({ left, top, scale }, [x, y]) {
  return [(x - left) * scale, (y - top) * scale];
}

/**
 * Return the index of the tile that contains `point`, or -1. Of overlapping tiles, it is the last,
 * which is drawn on top.
 *
 * @param {TileGrid} grid
 * @param {Point} point
 */
export function findTile({ x, y, extent_px: extent }, [pointX, pointY]) {
  return x.findLastIndex(
    (left, index) =>
      pointX >= left && pointX < left + extent && pointY >= y[index] && pointY < y[index] + extent,
  );
}

/**
 * Round `edgePx` to a pixel. A tie rounds up, whatever its floating-point error.
 *
 * @param {number} edgePx
 */
function roundEdge(edgePx) {
  return Math.round(edgePx + 1e-6);
}

/**
 * Fill a rectangle, clipped to the raster. Its edges are rounded, so that adjacent rectangles have
 * no seam, and it covers at least one pixel.
 *
 * @param {Raster} raster
 * @param {number} left
 * @param {number} top
 * @param {number} size
 * @param {number} colour
 */
export function fillSquare({ pixels, width, height }, left, top, size, colour) {
  const startX = roundEdge(left);
  const startY = roundEdge(top);
  const endX = Math.min(Math.max(roundEdge(left + size), startX + 1), width);
  const endY = Math.min(Math.max(roundEdge(top + size), startY + 1), height);
  const clippedX = Math.max(startX, 0);
  if (clippedX >= endX) return;
  for (let row = Math.max(startY, 0); row < endY; row++) {
    const end = row * width + endX;
    for (let offset = row * width + clippedX; offset < end; offset++) pixels[offset] = colour;
  }
}

/**
 * Return the opacities of a tile's frame and of its interior. As a tile grows on the screen, its
 * colour moves to the frame, so that the tissue can be read. Opacities of 0 and 1 are unchanged.
 *
 * @param {number} opacity
 * @param {number} sizePx The tile's side on the screen.
 */
export function computeTileOpacities(opacity, sizePx) {
  const [start, end] = FRAME_TRANSITION_PX;
  const progress = Math.min(Math.max((sizePx - start) / (end - start), 0), 1);
  return { frame: opacity ** (1 - 0.85 * progress), interior: opacity ** (1 + 1.5 * progress) };
}

/**
 * Draw each tile in its colour. The time is linear in the tiles plus the pixels, at any zoom.
 *
 * @param {Raster} raster
 * @param {Transform} transform
 * @param {TileGrid} grid
 * @param {Uint32Array} colours Zero omits a tile.
 * @param {{insetPx: number, alpha: number}} [interior] The part inside the frame.
 */
export function rasterizeTiles(
  raster,
  { left, top, scale },
  { x, y, extent_px: extent },
  colours,
  interior = { insetPx: 0, alpha: 1 },
) {
  const size = extent * scale;
  const { insetPx, alpha } = interior;
  const interiorMask = (Math.round(alpha * 255) << 24) | 0xffffff;
  for (let index = 0; index < colours.length; index++) {
    const colour = colours[index];
    if (colour === 0) continue;
    const tileLeft = (x[index] - left) * scale;
    const tileTop = (y[index] - top) * scale;
    fillSquare(raster, tileLeft, tileTop, size, colour);
    if (alpha < 1)
      fillSquare(
        raster,
        tileLeft + insetPx,
        tileTop + insetPx,
        size - 2 * insetPx,
        colour & interiorMask,
      );
  }
}

/**
 * Return the longest bar of 1, 2 or 5 times a power of ten that fits in `maxWidthPx`.
 *
 * @param {number} scale Screen pixels per slide pixel.
 * @param {number | null} mpp Null gives a length in slide pixels.
 * @param {number} maxWidthPx
 */
export function computeScaleBar(scale, mpp, maxWidthPx) {
  const unitsPerPixel = (mpp ?? 1) / scale;
  const maxLength = maxWidthPx * unitsPerPixel;
  const power = 10 ** Math.floor(Math.log10(maxLength));
  const length = power * ([5, 2].find((factor) => factor * power <= maxLength) ?? 1);
  const [value, unit] =
    mpp === null ? [length, "px"] : length >= 1000 ? [length / 1000, "mm"] : [length, "µm"];
  return { widthPx: length / unitsPerPixel, label: `${Number(value.toPrecision(1))} ${unit}` };
}

/**
 * Return the cells of a grid from the origin that overlap `box`.
 *
 * @param {Box} box
 * @param {number} size
 * @returns {Box[]}
 */
export function listCells([left, top, right, bottom], size) {
  /** @type {Box[]} */
  const cells = [];
  for (let y = Math.max(Math.floor(top / size), 0) * size; y < bottom; y += size) {
    for (let x = Math.max(Math.floor(left / size), 0) * size; x < right; x += size) {
      cells.push([x, y, x + size, y + size]);
    }
  }
  return cells;
}

/**
 * @param {Point[]} points
 * @returns {Box}
 */
export function computeBoundingBox(points) {
  return points.reduce(
    ([left, top, right, bottom], [x, y]) => [
      Math.min(left, x),
      Math.min(top, y),
      Math.max(right, x),
      Math.max(bottom, y),
    ],
    /** @type {Box} */ ([Infinity, Infinity, -Infinity, -Infinity]),
  );
}

/**
 * @param {Box} box
 * @returns {Point[]}
 */
export function getCorners([left, top, right, bottom]) {
  return [
    [left, top],
    [right, top],
    [right, bottom],
    [left, bottom],
  ];
}

/**
 * Return the nearest point of `box`, in whole pixels.
 *
 * @param {Point} point
 * @param {Box} box
 * @returns {Point}
 */
export function clampPoint([x, y], [left, top, right, bottom]) {
  return [
    Math.round(Math.min(Math.max(x, left), right)),
    Math.round(Math.min(Math.max(y, top), bottom)),
  ];
}
