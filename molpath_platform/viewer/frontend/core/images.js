// Thumbnails and crops. They load through a queue, which keeps connections free for the slide.

import { buildApiUrl } from "./api.js";
import { createElement } from "./dom.js";
import { createIcon } from "./icons.js";

/** @import { SlideKey } from "./types.js" */
/** @typedef {SlideKey & {has_image: boolean, image_version: string | null}} ImageSource */

const MAX_ACTIVE_COUNT = 3;
const MAX_PAUSE_MS = 1500;

/** @type {{frame: HTMLElement, url: string}[]} */
const queue = [];
let activeCount = 0;
let pauseTimer = 0;

/** Start no image for a short time, which leaves the server free for a slide's first picture. */
export function pauseImages() {
  clearTimeout(pauseTimer);
  pauseTimer = setTimeout(resumeImages, MAX_PAUSE_MS);
}

export function resumeImages() {
  clearTimeout(pauseTimer);
  pauseTimer = 0;
  startQueuedImages();
}

function startQueuedImages() {
  while (!pauseTimer && activeCount < MAX_ACTIVE_COUNT && queue.length) {
    const { frame, url } = queue.splice(0, 1)[0];
    if (frame.isConnected) loadImage(frame, url);
  }
}

/**
 * @param {HTMLElement} frame
 * @param {string} url
 */
async function loadImage(frame, url) {
  activeCount += 1;
  const image = createElement("img", { src: url, alt: "", draggable: "false" });
  try {
    await image.decode();
    frame.append(image);
  } catch {
    frame.append(createIcon("missing"));
    frame.title = "The image could not be read.";
  }
  activeCount -= 1;
  startQueuedImages();
}

/**
 * @param {"thumbnail" | "crop"} route
 * @param {ImageSource} source
 * @param {Record<string, number>} [parameters]
 */
function createQueuedImage(route, source, parameters) {
  const frame = createElement("span", `image ${route}`);
  if (source.has_image) {
    const slide = { cohort: source.cohort, slide: source.slide_id, v: source.image_version };
    queue.push({ frame, url: buildApiUrl(route, { ...slide, ...parameters }) });
    queueMicrotask(startQueuedImages);
  } else {
    frame.append(createIcon("features"));
  }
  return frame;
}

/** @param {ImageSource} source */
export function createThumbnail(source) {
  return createQueuedImage("thumbnail", source);
}

/**
 * @param {ImageSource} source
 * @param {{x: number, y: number, extent: number} | null} square Null for a tile without coordinates.
 */
export function createCrop(source, square) {
  return createQueuedImage("crop", square ? source : { ...source, has_image: false }, {
    ...square,
  });
}

/**
 * @param {import("./types.js").Slide} slide
 * @returns {ImageSource}
 */
export function getImageSource({ cohort, slide_id, image }) {
  return { cohort, slide_id, has_image: image !== null, image_version: image?.version ?? null };
}
