// The slide's properties and its tile counts.

import { createProperties } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { formatCode, formatInteger, formatNumber, formatPercent } from "../core/format.js";

/** @import { Prediction, Slide, SlideImage } from "../core/types.js" */

/** @param {SlideImage} image */
function formatSize({ bounds: [left, top, right, bottom] }) {
  return `${formatInteger(right - left)} × ${formatInteger(bottom - top)} px`;
}

/** @param {Prediction} prediction */
function formatPrediction({ predicted, confidence, value, risk }) {
  return predicted === null
    ? formatNumber(value ?? risk)
    : `${predicted}, ${formatPercent(confidence)}`;
}

/** @param {Slide} slide */
function createDetails(slide) {
  const { image } = slide;
  const counts = Object.entries(slide.quality);
  return [
    createProperties([
      ["Slide", slide.slide_id],
      ["Patient", slide.patient_id],
      ["Cohort", slide.cohort],
      ["Site", slide.site],
      ["This slide alone", slide.slide && formatPrediction(slide.slide)],
      ["Fold", slide.patient?.fold?.toString()],
      ["Preparation", slide.preparation],
      ["Format", slide.format],
      ["Scanned area", image && formatSize(image)],
      ["Resolution", image?.mpp ? `${formatNumber(image.mpp)} µm/px` : null],
      ["Objective", image?.objective_power ? `${image.objective_power}×` : null],
    ]),
    counts.length > 0 &&
      createElement(
        "section",
        {},
        createElement("h3", "eyebrow", "Tiles"),
        createProperties(counts.map(([code, count]) => [formatCode(code), formatInteger(count)])),
      ),
  ];
}

export function createDetailsPanel() {
  const element = createElement("div", "panel");
  return {
    element,
    /** @param {Slide} slide */
    update: (slide) => renderIfChanged(element, [slide], () => createDetails(slide)),
  };
}
