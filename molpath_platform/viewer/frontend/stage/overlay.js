// A canvas above the slide, which is redrawn in the same frame as the slide.

import { createElement } from "../core/dom.js";
import { toScreenPoint } from "./geometry.js";

/** @import { Point } from "../core/types.js" */
/** @import { Raster, Transform } from "./geometry.js" */
/** @typedef {(overlay: Overlay, transform: Transform) => void} Painter */

const MAX_PIXEL_RATIO = 2;
const STRIPE_PERIOD_PX = 14;

export class Overlay {
  /** @type {Painter | null} */
  painter = null;
  /** Canvas pixels per CSS pixel. */
  pixelRatio = 1;
  opacity = 1;
  /** @type {ImageData | null} */
  #image = null;
  #drawnKey = "";

  /** @param {string} name */
  constructor(name) {
    this.canvas = createElement("canvas", { class: "overlay", "data-layer": name, hidden: true });
    this.context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d"));
  }

  /** @param {Painter | null} painter Null hides the overlay. */
  setPainter(painter) {
    if (painter === this.painter) return;
    this.painter = painter;
    this.canvas.hidden = painter === null;
    this.#drawnKey = "";
  }

  /** @param {Transform} transform In CSS pixels. The painter receives it in canvas pixels. */
  draw(transform) {
    this.pixelRatio = Math.min(devicePixelRatio, MAX_PIXEL_RATIO);
    const key = `${Object.values(transform)} ${this.pixelRatio} ${this.opacity}`;
    if (!this.painter || key === this.#drawnKey) return;
    this.#drawnKey = key;
    const width = Math.max(Math.round(transform.width * this.pixelRatio), 1);
    const height = Math.max(Math.round(transform.height * this.pixelRatio), 1);
    if (this.canvas.width !== width || this.canvas.height !== height) {
      Object.assign(this.canvas, { width, height });
      this.#image = null;
    }
    this.context.reset();
    this.canvas.style.opacity = String(this.opacity);
    this.painter(this, { ...transform, width, height, scale: transform.scale * this.pixelRatio });
  }

  /**
   * Replace the canvas's pixels. This is much faster than a canvas call for each of many shapes.
   *
   * @param {(raster: Raster) => void} fill
   */
  paintPixels(fill) {
    const { width, height } = this.canvas;
    this.#image ??= new ImageData(width, height);
    fill({ pixels: new Uint32Array(this.#image.data.buffer).fill(0), width, height });
    this.context.putImageData(this.#image, 0, 0);
  }

  /** Erase diagonal stripes from what has been drawn. */
  eraseStripes() {
    const {
      context,
      canvas: { width, height },
    } = this;
    const periodPx = STRIPE_PERIOD_PX * this.pixelRatio;
    context.globalCompositeOperation = "destination-out";
    context.lineWidth = periodPx / 3;
    context.lineCap = "square";
    for (let x = 0; x < width + height; x += periodPx) {
      context.beginPath();
      context.moveTo(x, 0);
      context.lineTo(x - height, height);
      context.stroke();
    }
  }

  /**
   * Stroke `path` over a wider contrasting line, which keeps it visible on any tissue.
   *
   * @param {Path2D} path
   * @param {string} colour
   * @param {string} [borderColour]
   */
  strokePath(path, colour, borderColour = "#ffffffcc") {
    const { context, pixelRatio } = this;
    context.lineJoin = "round";
    context.strokeStyle = borderColour;
    context.lineWidth = 4 * pixelRatio;
    context.stroke(path);
    context.strokeStyle = colour;
    context.lineWidth = 2 * pixelRatio;
    context.stroke(path);
  }
}

/**
 * @param {Transform} transform
 * @param {Point[][]} rings
 */
export function buildPath(transform, rings) {
  const path = new Path2D();
  for (const ring of rings.filter((points) => points.length)) {
    path.moveTo(...toScreenPoint(transform, ring[0]));
    for (const point of ring) path.lineTo(...toScreenPoint(transform, point));
    path.closePath();
  }
  return path;
}
