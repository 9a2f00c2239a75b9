// The slide's image tiles, as scanned or with the stain normalised.

import { buildApiUrl } from "../core/api.js";
import { memoizeLast } from "../core/dom.js";
import { scheduleUpdate } from "../core/store.js";
import { createCaption } from "./legend.js";

/** @import { QueryParameters } from "../core/api.js" */
/** @import { Slide, SlideImage } from "../core/types.js" */
/** @import { Stage, TileUrlBuilder } from "../stage/stage.js" */
/** @import { LayerContent, LayerSource } from "./catalog.js" */

/**
 * @param {Slide} slide
 * @param {QueryParameters} [parameters]
 * @returns {TileUrlBuilder}
 */
export function createTileUrlBuilder({ cohort, slide_id: slide, image }, parameters) {
  return (level, column, row) =>
    buildApiUrl("tile", { cohort, slide, v: image?.version, level, column, row, ...parameters });
}

/**
 * @param {Stage} stage
 * @returns {LayerSource}
 */
export function createStainSource(stage) {
  /** @type {OpenSeadragon.TiledImage | null} */
  let item = null;
  /** @type {LayerContent} */
  const content = {
    painter: null,
    legend: [createCaption("The colours that the model was given.")],
    setOpacity: (opacity) => item?.setOpacity(opacity),
  };
  const addImage = memoizeLast(
    async (/** @type {Slide} */ slide, /** @type {SlideImage} */ image) => {
      if (item) stage.viewer.world.removeItem(item);
      item = null;
      const parameters = { stain: "normalized", study: slide.study };
      item = await stage.addImage(image, createTileUrlBuilder(slide, parameters), 0);
      scheduleUpdate();
    },
  );
  return (slide) => {
    if (stage.image) addImage(slide, stage.image);
    return content;
  };
}
