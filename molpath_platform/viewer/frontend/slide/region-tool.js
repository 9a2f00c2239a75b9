// Draw a review's outline by dragging, by clicking its vertices, or with the keyboard.

import { createButton } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { scheduleUpdate } from "../core/store.js";
import { paintReviewRegion } from "../layers/outlines.js";
import { clampPoint, getCorners, getVisibleBox, toScreenPoint } from "../stage/geometry.js";

/** @import { Point, ReviewAction } from "../core/types.js" */
/** @import { Transform } from "../stage/geometry.js" */
/** @import { Stage } from "../stage/stage.js" */

const MIN_VERTEX_COUNT = 3;
const MAX_HANDLE_COUNT = 24;
/** Distances on the screen. */
const MIN_SPACING_PX = 4;
const CLOSING_RADIUS_PX = 10;

export class RegionTool {
  /** @type {Point[]} */
  points = [];
  isDrawing = false;
  /** @type {ReviewAction} */
  #action = "exclude_region";
  /** @type {() => void} */
  #onFinish = () => {};
  /** @type {Point | null} Where the pointer was pressed, until its drag starts. */
  #pressedPoint = null;
  #isFreehand = false;

  /** @param {Stage} stage */
  constructor(stage) {
    this.stage = stage;
    this.overlay = stage.addOverlay("draft");
    this.finishButton = createButton("Finish", () => this.finish(), { class: "button primary" });
    this.element = createElement(
      "div",
      { class: "drawing-hint floating", hidden: true },
      createElement("span", {}, "Drag around the region, or click its corners."),
      createButton("Use the visible area", () => this.#selectVisibleArea()),
      this.finishButton,
    );
    const { viewer } = stage;
    viewer.addHandler("canvas-press", ({ position }) => {
      this.#pressedPoint = stage.toSlidePoint(position);
      this.#isFreehand = false;
    });
    viewer.addHandler("canvas-drag", (event) => {
      if (!this.isDrawing || event.shift) return;
      event.preventDefaultAction = true;
      this.#dragTo(stage.toSlidePoint(event.position));
    });
    viewer.addHandler("canvas-drag-end", (event) => {
      if (this.isDrawing && !event.shift) event.preventDefaultAction = true;
      if (this.#isFreehand) this.finish();
    });
    viewer.addHandler("canvas-double-click", (event) => {
      event.preventDefaultAction ||= this.isDrawing;
      this.finish();
    });
  }

  /**
   * @param {ReviewAction} action
   * @param {() => void} onFinish
   */
  start(action, onFinish) {
    this.#action = action;
    this.#onFinish = onFinish;
    this.#setPoints([], true);
    this.stage.viewer.canvas.focus();
  }

  clear() {
    this.#setPoints([], false);
  }

  finish() {
    if (!this.isDrawing || this.points.length < MIN_VERTEX_COUNT) return;
    this.#setPoints(this.points, false);
    this.#onFinish();
  }

  /**
   * Add a vertex. One at the first vertex closes the outline.
   *
   * @param {Point} point
   */
  addVertex(point) {
    const canClose = this.points.length >= MIN_VERTEX_COUNT;
    if (canClose && this.#measureDistance(point, this.points[0]) < CLOSING_RADIUS_PX) this.finish();
    else this.#appendPoint(point);
  }

  /** @param {string} key */
  handleKey(key) {
    if (!this.isDrawing) return false;
    if (key === " ") this.addVertex(this.stage.getCentre());
    else if (key === "Enter") this.finish();
    else if (key === "Backspace") this.#setPoints(this.points.slice(0, -1), true);
    else return false;
    return true;
  }

  /** @param {Point} point */
  #dragTo(point) {
    if (this.#pressedPoint) {
      // A click with a slight movement is not a drag.
      if (this.#measureDistance(point, this.#pressedPoint) < CLOSING_RADIUS_PX) return;
      this.#isFreehand = this.points.length === 0;
      this.#appendPoint(this.#pressedPoint);
      this.#pressedPoint = null;
    }
    this.#appendPoint(point);
  }

  #selectVisibleArea() {
    this.points = [];
    for (const corner of getCorners(getVisibleBox(this.stage.getTransform(true))))
      this.#appendPoint(corner);
    this.finish();
  }

  /**
   * @param {Point} first
   * @param {Point} second
   */
  #measureDistance(first, second) {
    return Math.hypot(first[0] - second[0], first[1] - second[1]) * this.stage.getTransform().scale;
  }

  /** @param {Point} point */
  #appendPoint(point) {
    if (!this.stage.image) return;
    const vertex = clampPoint(point, this.stage.image.bounds);
    const last = this.points.at(-1);
    if (last && this.#measureDistance(vertex, last) < MIN_SPACING_PX) return;
    this.#setPoints([...this.points, vertex], true);
  }

  /**
   * @param {Point[]} points
   * @param {boolean} isDrawing
   */
  #setPoints(points, isDrawing) {
    this.points = points;
    this.isDrawing = isDrawing;
    this.element.hidden = !isDrawing;
    this.finishButton.disabled = points.length < MIN_VERTEX_COUNT;
    this.stage.element.classList.toggle("drawing", isDrawing);
    this.overlay.setPainter(points.length ? (_, transform) => this.#paint(transform) : null);
    scheduleUpdate();
  }

  /** @param {Transform} transform */
  #paint(transform) {
    const { overlay, points } = this;
    paintReviewRegion(overlay, transform, { action: this.#action, polygon: points });
    if (!this.isDrawing) return;
    const handles = new Path2D();
    const radius = 2 * overlay.pixelRatio;
    for (const point of points.slice(0, points.length > MAX_HANDLE_COUNT ? 1 : undefined)) {
      const [x, y] = toScreenPoint(transform, point);
      handles.rect(x - radius, y - radius, 2 * radius, 2 * radius);
    }
    overlay.strokePath(handles, "#ffffff", "#000000");
  }
}
