// The scale bar, the zoom buttons and the navigator.

import { createButton, createIconButton } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { createThumbnail } from "../core/images.js";
import { computeScaleBar, getVisibleBox } from "./geometry.js";

/** @import { ImageSource } from "../core/images.js" */
/** @import { Stage } from "./stage.js" */

const MAX_SCALE_BAR_PX = 100;
const NAVIGATOR_SIZE_PX = 148;
const MAGNIFICATIONS = [2, 5, 10, 20, 40];
const MAX_PRESET_SCALE = 2.1;
/** By convention, a 10× objective gives 1 µm/px. */
const MAGNIFICATION_AT_1_MPP = 10;

/** @param {Stage} stage */
export function createScaleBar(stage) {
  const line = createElement("span", "scale-line");
  const length = createElement("span", "scale-length");
  const magnification = createElement("span", "muted");
  stage.addEventListener("draw", () => {
    const { scale } = stage.getTransform();
    const mpp = stage.image?.mpp ?? null;
    const { widthPx, label } = computeScaleBar(scale, mpp, MAX_SCALE_BAR_PX);
    line.style.width = `${widthPx}px`;
    length.textContent = label;
    magnification.textContent = mpp
      ? `${Number(((MAGNIFICATION_AT_1_MPP * scale) / mpp).toPrecision(2))}×`
      : "";
  });
  return createElement("div", "scale-bar floating", line, length, magnification);
}

/** @param {Stage} stage */
export function createZoomControls(stage) {
  const element = createElement("div", {
    class: "zoom-controls floating",
    role: "group",
    "aria-label": "Zoom",
  });
  /**
   * @param {number} mpp
   * @param {number} minScale
   */
  const createMagnificationButtons = (mpp, minScale) =>
    MAGNIFICATIONS.map((magnification) => ({
      magnification,
      scale: (magnification * mpp) / MAGNIFICATION_AT_1_MPP,
    }))
      .filter(({ scale }) => scale >= minScale && scale <= MAX_PRESET_SCALE)
      .map(({ magnification, scale }) =>
        createButton(`${magnification}×`, () => stage.showPoint(stage.getCentre(), scale), {
          class: "preset",
        }),
      );
  stage.addEventListener("draw", () => {
    const mpp = stage.image?.mpp;
    const minScale = stage.viewer.viewport.getMinZoom() * stage.getTransform().width;
    renderIfChanged(element, [mpp, minScale], () => [
      createIconButton("minus", "Zoom out (-)", () => stage.zoomBy(0.5)),
      createButton("Fit", () => stage.showHome(), { class: null, title: "Show everything (0)" }),
      mpp ? createMagnificationButtons(mpp, minScale) : null,
      createIconButton("plus", "Zoom in (+)", () => stage.zoomBy(2)),
    ]);
  });
  return element;
}

/**
 * Create a thumbnail that marks the visible part of the slide, and pans on a click or a drag.
 *
 * @param {Stage} stage
 * @param {() => ImageSource | null} getSource
 */
export function createNavigator(stage, getSource) {
  const thumbnail = createElement("div");
  const region = createElement("div", "navigator-region");
  const element = createElement(
    "div",
    { class: "navigator floating", "aria-hidden": true },
    thumbnail,
    region,
  );

  stage.addEventListener("draw", () => {
    const { image } = stage;
    if (!image) return;
    const [left, top, right, bottom] = image.bounds;
    const scale = NAVIGATOR_SIZE_PX / Math.max(right - left, bottom - top);
    renderIfChanged(thumbnail, [image], () => {
      element.style.width = `${(right - left) * scale}px`;
      element.style.height = `${(bottom - top) * scale}px`;
      const source = getSource();
      return source?.has_image && createThumbnail(source);
    });
    const box = getVisibleBox(stage.getTransform());
    const insets = [box[1] - top, right - box[2], bottom - box[3], box[0] - left];
    region.style.inset = insets.map((inset) => `${Math.max(inset, 0) * scale}px`).join(" ");
  });

  /** @param {PointerEvent} event */
  function panToPointer(event) {
    if (!stage.image || !element.hasPointerCapture(event.pointerId)) return;
    const [left, top, right] = stage.image.bounds;
    const frame = element.getBoundingClientRect();
    const factor = (right - left) / frame.width;
    stage.showPoint(
      [left + (event.clientX - frame.left) * factor, top + (event.clientY - frame.top) * factor],
      stage.getTransform(true).scale,
    );
  }
  element.addEventListener("pointerdown", (event) => {
    element.setPointerCapture(event.pointerId);
    panToPointer(event);
  });
  element.addEventListener("pointermove", panToPointer);
  return element;
}
