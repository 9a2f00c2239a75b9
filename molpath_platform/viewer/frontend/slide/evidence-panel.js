// The tiles that most support and most oppose the call.

import { createEmptyState, createErrorText, createLoadingState } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { formatNumber, formatPercent } from "../core/format.js";
import { createCrop, getImageSource } from "../core/images.js";
import { changeState } from "../core/store.js";
import { getEvidence, predictionsResource } from "./data.js";
import { getScores, getSquare, isDecidedByRegions } from "./evidence.js";

/** @import { Slide } from "../core/types.js" */
/** @import { Stage } from "../stage/stage.js" */
/** @import { Evidence } from "./evidence.js" */

const GALLERY_COUNT = 8;
const TILE_MARGIN = 3;

/**
 * @param {Stage} stage
 * @param {Slide} slide
 * @param {Evidence} evidence
 * @param {number} index
 */
function createTileButton(stage, slide, evidence, index) {
  const scores = getScores(evidence, index);
  const score = scores
    ? formatPercent(scores[evidence.classes.indexOf(evidence.evidence_class ?? "")])
    : formatNumber(evidence.value?.[index]);
  const square = evidence.has_positions ? getSquare(evidence, index) : null;
  function selectTile() {
    if (!square) return changeState({ tileNumber: index, panel: "tile" });
    const { x, y, extent } = square;
    changeState({ tile: [x + (extent >> 1), y + (extent >> 1)] });
    // Without an image, the tile's scores are all that there is to see.
    if (!slide.image) changeState({ panel: "tile" });
    stage.showBox([x, y, x + extent, y + extent], TILE_MARGIN);
  }
  return createElement(
    "button",
    {
      type: "button",
      class: "gallery-item",
      "aria-label": `Show the tile with score ${score}`,
      onclick: selectTile,
    },
    createCrop(getImageSource(slide), square),
    createElement("span", "gallery-score", score),
  );
}

/**
 * @param {Stage} stage
 * @param {Slide} slide
 * @param {Evidence} evidence
 */
function createGalleries(stage, slide, evidence) {
  const call = evidence.evidence_class;
  const quantity = slide.kind === "survival" ? "risk" : "value";
  const titles = evidence.scores
    ? [`Most for ${call}`, `Most against ${call}`]
    : [`Highest ${quantity}`, `Lowest ${quantity}`];
  const unit = isDecidedByRegions(slide) ? "region" : "tile";
  const sections = [evidence.supporting, evidence.opposing].map((indices, titleIndex) =>
    createElement(
      "section",
      { "aria-label": titles[titleIndex] },
      createElement("h3", "eyebrow", titles[titleIndex]),
      indices.length
        ? createElement(
            "div",
            "gallery",
            indices
              .slice(0, GALLERY_COUNT)
              .map((index) => createTileButton(stage, slide, evidence, index)),
          )
        : createElement(
            "p",
            "muted",
            `No ${unit} of this slide ${titleIndex ? "opposes" : "supports"} the call.`,
          ),
    ),
  );
  const scoreText = evidence.scores ? `Each ${unit} shows its probability of ${call}. ` : "";
  return [...sections, createElement("p", "muted small", scoreText, slide.tile_layers.aggregation)];
}

/** @param {Stage} stage */
export function createEvidencePanel(stage) {
  const element = createElement("div", "panel");
  /** @param {Slide} slide */
  function update(slide) {
    const evidence = getEvidence(slide);
    const { error } = predictionsResource;
    renderIfChanged(element, [slide, evidence, error], () => {
      if (evidence) return createGalleries(stage, slide, evidence);
      if (!slide.layers.predictions)
        return createEmptyState(
          "tile",
          "No tile scores",
          "The study has scored no tile of this slide.",
        );
      return error ? createErrorText(error.message) : createLoadingState();
    });
  }
  return { element, update };
}
