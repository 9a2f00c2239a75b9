// The zoomable surface. OpenSeadragon's viewport coordinates are level-0 pixels here.

import { createElement } from "../core/dom.js";
import { getVisibleBox } from "./geometry.js";
import { Overlay } from "./overlay.js";

/** @import { Box, Point, SlideImage } from "../core/types.js" */
/** @import { Transform } from "./geometry.js" */
/** @typedef {(level: number, column: number, row: number) => string} TileUrlBuilder */

const PAN_FRACTION = 0.25;
const HOME_MARGIN = 1.06;
/** @type {Record<string, Point>} */
const PAN_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};
/** @type {Record<string, number>} */
const ZOOM_FACTORS = { "+": 2, "=": 2, "-": 0.5 };

/**
 * Return the geometry of an image that has no pixels.
 *
 * @param {Box} bounds
 * @returns {SlideImage}
 */
export function createBlankImage(bounds) {
  const [, , width, height] = bounds;
  return {
    width_px: width,
    height_px: height,
    bounds,
    mpp: null,
    objective_power: null,
    tile_size: 512,
    max_level: Math.ceil(Math.log2(Math.max(width, height))),
    version: "",
  };
}

/** Dispatches `draw` in each frame that it draws. */
export class Stage extends EventTarget {
  /** @type {SlideImage | null} Null until the image is open. */
  image = null;
  /** @type {Overlay[]} */
  #overlays = [];
  #overlayContainer = createElement("div", "overlays");
  #openCount = 0;
  /** @type {Transform | null} */
  #homeTransform = null;
  #resizeObserver = new ResizeObserver(() => this.#fitToElement());

  /**
   * @param {string} label
   * @param {number} maxScale The most screen pixels per slide pixel.
   */
  constructor(label, maxScale) {
    super();
    const surface = createElement("div", "surface");
    this.element = createElement("div", "stage", surface, this.#overlayContainer);
    const gestures = { clickToZoom: false, dblClickToZoom: true };
    this.viewer = OpenSeadragon({
      element: surface,
      drawer: "canvas",
      showNavigationControl: false,
      keyboardNavEnabled: false,
      autoResize: false,
      animationTime: matchMedia("(prefers-reduced-motion)").matches ? 0 : 0.45,
      zoomPerScroll: 1.4,
      minScrollDeltaTime: 25,
      minZoomImageRatio: 0.5,
      maxZoomPixelRatio: maxScale,
      minPixelRatio: 0.6,
      // The smoothing resamples the image a second time.
      smoothTileEdgesMinZoom: Infinity,
      immediateRender: true,
      maxTilesPerFrame: 8,
      imageLoaderLimit: 6,
      maxImageCacheCount: 400,
      tileRetryMax: 1,
      gestureSettingsMouse: gestures,
      gestureSettingsPen: gestures,
    });
    this.#resizeObserver.observe(this.element);
    this.viewer.canvas.role = "application";
    this.viewer.canvas.ariaLabel = label;
    // OpenSeadragon would hide seams by stretching each tile, which displaces it by up to a pixel.
    Object.assign(this.viewer.drawer, { minimumOverlapRequired: () => false });
    this.viewer.addHandler("update-viewport", () => {
      if (!(/** @type {any} */ (this.viewer).isAnimating())) this.#fillSeams();
      this.element.ariaBusy = String(this.#isLoading());
      this.drawOverlays();
    });
  }

  /**
   * Add an overlay above the existing ones.
   *
   * @param {string} name
   */
  addOverlay(name) {
    const overlay = new Overlay(name);
    this.#overlays.push(overlay);
    this.#overlayContainer.append(overlay.canvas);
    return overlay;
  }

  /** Draw the overlays whose painter or transform has changed. */
  drawOverlays() {
    this.#overlayContainer.hidden = !this.image;
    if (!this.image) return;
    const transform = this.getTransform();
    for (const overlay of this.#overlays) overlay.draw(transform);
    this.dispatchEvent(new Event("draw"));
  }

  /** Resize the viewport. It keeps its centre and scale, unless it showed the whole image. */
  #fitToElement() {
    const { viewport } = this.viewer;
    const size = new OpenSeadragon.Point(
      this.element.clientWidth || 1,
      this.element.clientHeight || 1,
    );
    if (size.equals(viewport.getContainerSize())) return;
    const wasAtHome = this.isAtHome();
    const centre = this.getCentre();
    const { scale } = this.getTransform(true);
    viewport.resize(size, false);
    if (wasAtHome) this.showHome(true);
    else if (this.image) this.showPoint(centre, scale, true);
  }

  /** Make opaque the pixels that two antialiased tiles share, by drawing the image under itself. */
  #fillSeams() {
    const canvas = /** @type {HTMLCanvasElement} */ (this.viewer.drawer.canvas);
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    context.globalCompositeOperation = "destination-over";
    context.drawImage(canvas, 0, 0);
    context.drawImage(canvas, 0, 0);
    context.globalCompositeOperation = "source-over";
  }

  #isLoading() {
    const { world } = this.viewer;
    const items = Array.from({ length: world.getItemCount() }, (_, index) =>
      world.getItemAt(index),
    );
    return !this.image || items.some((item) => item.getOpacity() > 0 && !item.getFullyLoaded());
  }

  close() {
    this.element.ariaBusy = "true";
    this.#openCount += 1;
    this.image = null;
    this.viewer.close();
    this.drawOverlays();
  }

  /**
   * Show an image at its home view. Resolve to false if another call has replaced it meanwhile.
   *
   * @param {SlideImage} image
   * @param {TileUrlBuilder | null} getTileUrl Null for a blank image.
   */
  async open(image, getTileUrl) {
    this.close();
    const item = await this.addImage(image, getTileUrl ?? (() => ""), getTileUrl ? 1 : 0);
    if (!item) return false;
    this.#fitToElement();
    this.image = image;
    this.showHome(true);
    return true;
  }

  /**
   * Add a tiled image above the others. Resolve to null if the stage was closed meanwhile.
   *
   * @param {SlideImage} image
   * @param {TileUrlBuilder} getTileUrl
   * @param {number} opacity At 0, no tile is requested.
   * @returns {Promise<OpenSeadragon.TiledImage | null>}
   */
  addImage(image, getTileUrl, opacity) {
    const openCount = this.#openCount;
    const [left, top, right, bottom] = image.bounds;
    const { promise, resolve } = Promise.withResolvers();
    this.viewer.addTiledImage({
      tileSource: {
        width: image.width_px,
        height: image.height_px,
        tileSize: image.tile_size,
        minLevel: Math.min(Math.log2(image.tile_size), image.max_level),
        maxLevel: image.max_level,
        getTileUrl,
      },
      width: image.width_px,
      clip: new OpenSeadragon.Rect(left, top, right - left, bottom - top),
      opacity,
      success: (/** @type {any} */ { item }) => {
        const isCurrent = openCount === this.#openCount;
        if (!isCurrent) this.viewer.world.removeItem(item);
        resolve(isCurrent ? item : null);
      },
    });
    return promise;
  }

  /**
   * @param {boolean} [isFinal] Whether to return the end of the animation, not this frame.
   * @returns {Transform}
   */
  getTransform(isFinal = false) {
    const bounds = this.viewer.viewport.getBounds(!isFinal);
    const size = this.viewer.viewport.getContainerSize();
    return {
      left: bounds.x,
      top: bounds.y,
      scale: size.x / bounds.width,
      width: size.x,
      height: size.y,
    };
  }

  /** @returns {Point} */
  getCentre() {
    const [left, top, right, bottom] = getVisibleBox(this.getTransform(true));
    return [(left + right) / 2, (top + bottom) / 2];
  }

  /**
   * @param {{x: number, y: number}} position In CSS pixels of the stage.
   * @returns {Point}
   */
  toSlidePoint({ x, y }) {
    const { left, top, scale } = this.getTransform();
    return [left + x / scale, top + y / scale];
  }

  /**
   * @param {Point} centre
   * @param {number} scale Screen pixels per slide pixel.
   * @param {boolean} [isImmediate]
   */
  showPoint([x, y], scale, isImmediate = false) {
    const { viewport } = this.viewer;
    const zoom = scale / viewport.getContainerSize().x;
    // A small image may be shown whole, although that exceeds the maximum zoom.
    const maxZoom = Math.max(viewport.getMaxZoom(), viewport.getHomeZoom());
    viewport.zoomTo(
      Math.min(Math.max(zoom, viewport.getMinZoom()), maxZoom),
      undefined,
      isImmediate,
    );
    viewport.panTo(new OpenSeadragon.Point(x, y), isImmediate);
    viewport.applyConstraints(isImmediate);
    this.viewer.forceRedraw();
  }

  /** @param {boolean} [isImmediate] */
  showHome(isImmediate = false) {
    if (!this.image) return;
    this.showBox(this.image.bounds, HOME_MARGIN, isImmediate);
    this.#homeTransform = this.getTransform(true);
  }

  isAtHome() {
    const home = this.#homeTransform;
    const { left, top, scale } = this.getTransform(true);
    if (!this.image || !home || Math.abs(scale / home.scale - 1) > 0.001) return false;
    return Math.hypot(left - home.left, top - home.top) * scale < 1;
  }

  /**
   * @param {Box} box
   * @param {number} margin The size of the view relative to `box`.
   * @param {boolean} [isImmediate]
   */
  showBox([left, top, right, bottom], margin, isImmediate = false) {
    const { width, height } = this.getTransform();
    const scale = Math.min(width / (right - left), height / (bottom - top)) / margin;
    this.showPoint([(left + right) / 2, (top + bottom) / 2], scale, isImmediate);
  }

  /** @param {number} factor */
  zoomBy(factor) {
    this.showPoint(this.getCentre(), this.getTransform(true).scale * factor);
  }

  /**
   * Pan or zoom, and return whether `key` is one of the keys for that.
   *
   * @param {string} key
   */
  handleKey(key) {
    if (!this.image) return false;
    if (key === "0") {
      this.showHome();
    } else if (key in ZOOM_FACTORS) {
      this.zoomBy(ZOOM_FACTORS[key]);
    } else if (key in PAN_DIRECTIONS) {
      const { width, height, scale } = this.getTransform(true);
      const distance = (Math.min(width, height) / scale) * PAN_FRACTION;
      const [x, y] = this.getCentre();
      const [directionX, directionY] = PAN_DIRECTIONS[key];
      this.showPoint([x + directionX * distance, y + directionY * distance], scale);
    } else {
      return false;
    }
    return true;
  }

  destroy() {
    this.close();
    this.#resizeObserver.disconnect();
    this.viewer.destroy();
  }
}
