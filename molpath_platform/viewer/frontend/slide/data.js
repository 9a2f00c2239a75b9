// The open slide and its tiles. Each is requested when it is first read.

import { memoizeLast } from "../core/dom.js";
import { getStudyParameters, Resource } from "../core/store.js";
import { buildRegionEvidence, isDecidedByRegions } from "./evidence.js";

/** @import { RejectedTiles, Slide, SlideKey, TilePredictions } from "../core/types.js" */

/** @type {Resource<Slide>} */
export const slideResource = new Resource("slide");
/** @type {Resource<TilePredictions>} */
export const predictionsResource = new Resource("layers/predictions");
/** @type {Resource<RejectedTiles>} */
export const rejectedResource = new Resource("layers/rejected");

/** @param {SlideKey} slide */
export function getSlideParameters({ cohort, slide_id: slide }) {
  return { cohort, slide, ...getStudyParameters() };
}

/** @param {Slide} slide */
export function getPredictions(slide) {
  return slide.layers.predictions ? predictionsResource.get(getSlideParameters(slide)) : null;
}

/** @param {Slide} slide */
export function getRejectedTiles(slide) {
  return slide.layers.rejected ? rejectedResource.get(getSlideParameters(slide)) : null;
}

const getRegionEvidence = memoizeLast(buildRegionEvidence);

/** @param {Slide} slide */
export function getEvidence(slide) {
  return isDecidedByRegions(slide) ? getRegionEvidence(slide) : getPredictions(slide);
}
