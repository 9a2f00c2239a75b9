// The list of layers, from the bottom to the top. To add a layer, add its definition here.

import { memoizeLast } from "../core/dom.js";
import { formatCode } from "../core/format.js";
import { Resource, store } from "../core/store.js";
import {
  getEvidence,
  getPredictions,
  getRejectedTiles,
  getSlideParameters,
  predictionsResource,
  rejectedResource,
} from "../slide/data.js";
import { isDecidedByRegions } from "../slide/evidence.js";
import { createNucleiSource } from "./nuclei.js";
import { buildAnnotationContent } from "./outlines.js";
import { createStainSource } from "./stain.js";
import {
  buildAttentionContent,
  buildCallContent,
  buildRejectedContent,
  buildScoreContent,
} from "./tiles.js";

/** @import { Annotations, Slide } from "../core/types.js" */
/** @import { Painter } from "../stage/overlay.js" */
/** @import { Stage } from "../stage/stage.js" */

/**
 * @typedef {object} LayerContent
 * @property {Painter | null} painter
 * @property {Node[]} legend
 * @property {(opacity: number) => void} [setOpacity] For a layer that is not an overlay.
 */

/** @typedef {(slide: Slide) => LayerContent | Error | null} LayerSource Null while loading. */

/**
 * @typedef {object} Layer
 * @property {string} name Its name in the URL.
 * @property {string} key The key that toggles it.
 * @property {number} opacity The default, in percent.
 * @property {boolean} [isHeatMap] Showing a heat map hides the others, which it would cover.
 * @property {(slide: Slide) => string} getLabel
 * @property {(slide: Slide) => boolean} isAvailable
 * @property {(stage: Stage) => LayerSource} createSource
 */

/** @type {Resource<Annotations>} */
const annotationsResource = new Resource("layers/annotations");

/**
 * Return a source that builds its content again only when the data or the legend's settings change.
 *
 * @template Data
 * @param {{error: Error | null}} resource
 * @param {(slide: Slide) => Data | null} getData
 * @param {(data: Data, slide: Slide, ...dependencies: unknown[]) => LayerContent} buildContent
 * @returns {LayerSource}
 */
function createSource(resource, getData, buildContent) {
  const getContent = memoizeLast(buildContent);
  return (slide) => {
    const data = getData(slide);
    return data
      ? getContent(data, slide, store.state.className, store.state.toggled)
      : resource.error;
  };
}

/** @param {Slide} slide */
function hasTileMap(slide) {
  return slide.layers.predictions && getPredictions(slide)?.has_positions !== false;
}

/**
 * @param {string | null | undefined} scorerName
 * @param {string} quantity
 */
function formatLabel(scorerName, quantity) {
  return formatCode(scorerName ? `${scorerName} ${quantity}` : quantity);
}

/** @param {Slide} slide */
function getScoreLabel({ kind, decision, tile_layers: names }) {
  const quantity = kind === "number" ? "value" : kind === "survival" ? "risk" : "probability";
  return formatLabel(decision?.stage ?? names.scorer_name, quantity);
}

/** @type {Layer[]} */
export const LAYERS = [
  {
    name: "scores",
    key: "1",
    opacity: 45,
    isHeatMap: true,
    getLabel: getScoreLabel,
    isAvailable: (slide) =>
      isDecidedByRegions(slide) ? Boolean(slide.decision?.regions.length) : hasTileMap(slide),
    createSource: () => createSource(predictionsResource, getEvidence, buildScoreContent),
  },
  {
    name: "tile_scores",
    key: "8",
    opacity: 45,
    isHeatMap: true,
    getLabel: (slide) => formatLabel(slide.tile_layers.scorer_name ?? "tile", "probability"),
    isAvailable: (slide) => isDecidedByRegions(slide) && hasTileMap(slide),
    createSource: () => createSource(predictionsResource, getPredictions, buildScoreContent),
  },
  {
    name: "attention",
    key: "2",
    opacity: 55,
    isHeatMap: true,
    getLabel: (slide) => formatCode(slide.tile_layers.attention_name),
    isAvailable: (slide) => slide.layers.attention && hasTileMap(slide),
    createSource: () => createSource(predictionsResource, getPredictions, buildAttentionContent),
  },
  {
    name: "calls",
    key: "3",
    opacity: 45,
    isHeatMap: true,
    getLabel: (slide) => formatLabel(slide.tile_layers.scorer_name, "calls"),
    isAvailable: (slide) => slide.classes.length > 0 && hasTileMap(slide),
    createSource: () => createSource(predictionsResource, getPredictions, buildCallContent),
  },
  {
    name: "rejected",
    key: "4",
    opacity: 55,
    getLabel: () => "Rejected",
    isAvailable: (slide) => slide.layers.rejected,
    createSource: () => createSource(rejectedResource, getRejectedTiles, buildRejectedContent),
  },
  {
    name: "annotations",
    key: "5",
    opacity: 100,
    getLabel: () => "Annotations",
    isAvailable: (slide) => slide.layers.annotations,
    createSource: () =>
      createSource(
        annotationsResource,
        (slide) => annotationsResource.get(getSlideParameters(slide)),
        buildAnnotationContent,
      ),
  },
  {
    name: "nuclei",
    key: "6",
    opacity: 85,
    getLabel: () => "Nuclei",
    isAvailable: (slide) => slide.layers.nuclei,
    createSource: createNucleiSource,
  },
  {
    name: "stain",
    key: "7",
    opacity: 100,
    getLabel: () => "Normalised stain",
    isAvailable: (slide) => slide.layers.normalized && slide.image !== null,
    createSource: createStainSource,
  },
];
