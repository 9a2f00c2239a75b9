// The slide on its stage, with its layers, and the viewport's link to the URL.

import { createEmptyState, createLoadingState } from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import { getImageSource, pauseImages, resumeImages } from "../core/images.js";
import { changeState, scheduleUpdate, store } from "../core/store.js";
import { createLayerControls } from "../layers/controls.js";
import { paintReviewRegion } from "../layers/outlines.js";
import { createTileUrlBuilder } from "../layers/stain.js";
import { createNavigator, createScaleBar, createZoomControls } from "../stage/controls.js";
import { getCorners } from "../stage/geometry.js";
import { buildPath } from "../stage/overlay.js";
import { createBlankImage, Stage } from "../stage/stage.js";
import { getPredictions } from "./data.js";
import { RegionTool } from "./region-tool.js";
import { getSlideReviews } from "./review-panel.js";
import { getSelectedTile } from "./tile-panel.js";

/** @import { Point, Review, Slide, SlideImage } from "../core/types.js" */
/** @import { Painter } from "../stage/overlay.js" */

const MAX_SCALE = 4;
/** @type {Record<string, string>} */
const IMAGE_ERROR_TITLES = {
  slide_missing: "The slide file is missing",
  slide_changed: "The slide file has changed",
  unreadable: "The slide file cannot be read",
};

const createReviewPainter = memoizeLast(
  /** @type {(reviews: Review[]) => Painter | null} */
  (reviews) => {
    const regions = reviews.filter((review) => review.polygon && !review.is_undone);
    if (!regions.length) return null;
    return (overlay, transform) => {
      for (const review of regions) paintReviewRegion(overlay, transform, review);
    };
  },
);

const createSelectionPainter = memoizeLast(
  /** @type {(x: number, y: number, extent: number) => Painter} */
  (x, y, extent) => (overlay, transform) =>
    overlay.strokePath(
      buildPath(transform, [getCorners([x, y, x + extent, y + extent])]),
      "#ffffff",
      "#111111",
    ),
);

/**
 * Return the slide's image, or a blank one if only its tile scores can be drawn.
 *
 * @param {Slide} slide
 */
function getDrawableImage(slide) {
  if (slide.image) return slide.image;
  const predictions = getPredictions(slide);
  return predictions?.has_positions ? createBlankImage(predictions.bounds) : null;
}

export function createSlideCanvas() {
  const stage = new Stage(
    "Slide. The arrow keys pan, and Enter selects the tile at the centre.",
    MAX_SCALE,
  );
  const layers = createLayerControls(stage);
  const reviewOverlay = stage.addOverlay("reviews");
  const selectionOverlay = stage.addOverlay("selection");
  const regionTool = new RegionTool(stage);
  const message = createElement("div", "stage-message");
  /** @type {Slide | null} */
  let shownSlide = null;
  let imageKey = "";
  /** @type {number[] | null | undefined} The viewport in the state that the stage last matched. */
  let appliedViewport;
  let hasFailedTile = false;
  const controls = createElement(
    "div",
    "stage-controls",
    createScaleBar(stage),
    createZoomControls(stage),
    createNavigator(stage, () => shownSlide && getImageSource(shownSlide)),
  );
  stage.element.append(layers.legends, controls, regionTool.element, message);

  stage.addEventListener("draw", () => {
    if (stage.element.ariaBusy === "false") resumeImages();
  });
  stage.viewer.addHandler("animation-finish", () => {
    if (!stage.image) return;
    const downsample = Number((1 / stage.getTransform(true).scale).toPrecision(4));
    appliedViewport = stage.isAtHome() ? null : [...stage.getCentre().map(Math.round), downsample];
    changeState({ viewport: appliedViewport });
  });
  stage.viewer.addHandler("canvas-click", ({ quick, position }) => {
    if (quick && stage.image) handlePoint(stage.toSlidePoint(position));
  });
  stage.viewer.addHandler("tile-load-failed", ({ maxReached }) => {
    hasFailedTile ||= maxReached;
    scheduleUpdate();
  });

  /** @param {Point} point */
  function handlePoint(point) {
    if (regionTool.isDrawing) {
      regionTool.addVertex(point);
    } else if (!regionTool.points.length) {
      changeState({ tile: [Math.floor(point[0]), Math.floor(point[1])], panel: "tile" });
    }
  }

  /**
   * @param {Slide | null} slide
   * @param {SlideImage | null} image
   */
  function showImage(slide, image) {
    const key = JSON.stringify([slide?.cohort, slide?.slide_id, image, store.reconnectCount]);
    if (key === imageKey) return;
    imageKey = key;
    appliedViewport = undefined;
    hasFailedTile = false;
    if (slide && !slide.image) resumeImages();
    else pauseImages();
    if (slide && image)
      stage.open(image, slide.image && createTileUrlBuilder(slide)).then(scheduleUpdate);
    else stage.close();
  }

  function applyViewport() {
    const { viewport } = store.state;
    if (!stage.image || viewport === appliedViewport) return;
    appliedViewport = viewport;
    if (viewport) stage.showPoint([viewport[0], viewport[1]], 1 / viewport[2], true);
    else stage.showHome(true);
  }

  /** @param {Slide | null} slide */
  function createMessage(slide) {
    if (!slide) return createLoadingState();
    const { image_error: error, note } = slide;
    if (hasFailedTile)
      return createElement("p", "notice warning", "Part of the image could not be loaded.");
    if (!error) return null;
    const isFeaturesOnly = error.code === "no_image" && slide.status === "ok";
    const title = isFeaturesOnly ? "Features only" : (IMAGE_ERROR_TITLES[error.code] ?? "No image");
    if (stage.image)
      return createElement("p", "notice", createElement("strong", {}, `${title}. `), error.message);
    return createEmptyState(
      isFeaturesOnly ? "features" : "missing",
      title,
      `${error.message} ${note ?? ""}`,
    );
  }

  /** @param {Slide | null} slide */
  function update(slide) {
    shownSlide = slide;
    const image = slide && getDrawableImage(slide);
    showImage(slide, image);
    applyViewport();
    const visibleSlide = stage.image && slide;
    controls.hidden = !visibleSlide;
    layers.update(visibleSlide, !slide || (image !== null && !stage.image));
    reviewOverlay.setPainter(visibleSlide && createReviewPainter(getSlideReviews(visibleSlide)));
    const square = visibleSlide && getSelectedTile(visibleSlide)?.square;
    selectionOverlay.setPainter(
      square ? createSelectionPainter(square.x, square.y, square.extent) : null,
    );
    renderIfChanged(message, [slide, stage.image, hasFailedTile], () => createMessage(slide));
    stage.drawOverlays();
  }

  /** @param {string} key */
  function handleKey(key) {
    if (regionTool.handleKey(key) || layers.handleKey(key) || stage.handleKey(key)) return true;
    if (key === "Enter" && stage.image) handlePoint(stage.getCentre());
    else if (key === "Escape" && store.state.tile) changeState({ tile: null });
    else return false;
    return true;
  }

  return { stage, regionTool, layerToolbar: layers.toolbar, update, handleKey };
}
