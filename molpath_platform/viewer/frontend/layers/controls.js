// The layers' buttons, legends and opacity sliders.

import {
  createButton,
  createErrorText,
  createIconButton,
  createLoadingState,
} from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { changeState, scheduleUpdate, store } from "../core/store.js";
import { LAYERS } from "./catalog.js";

/** @import { Slide } from "../core/types.js" */
/** @import { Stage } from "../stage/stage.js" */
/** @import { Layer, LayerContent } from "./catalog.js" */

/**
 * @param {Layer} layer
 * @param {Stage} stage
 */
function createLayerControl(layer, stage) {
  const overlay = stage.addOverlay(layer.name);
  const getContent = layer.createSource(stage);
  const title = createButton("", toggleBody, {
    class: "legend-title",
    title: "Collapse or expand",
    "aria-expanded": true,
  });
  const body = createElement("div", "legend-body");
  const slider = createElement("input", {
    type: "range",
    min: 0,
    max: 100,
    title: "Opacity",
    oninput: () =>
      changeState({ layers: { ...store.state.layers, [layer.name]: slider.valueAsNumber } }),
  });
  const element = createElement(
    "section",
    { class: "legend", "data-layer": layer.name },
    createElement("header", {}, title, slider),
    body,
  );
  /** @type {LayerContent | null} */
  let content = null;

  function toggleBody() {
    body.hidden = !body.hidden;
    title.ariaExpanded = String(!body.hidden);
  }

  /**
   * @param {Slide | null} slide
   * @param {boolean} areLayersHidden
   */
  function update(slide, areLayersHidden) {
    const percent = store.state.layers[layer.name];
    element.hidden = !slide || percent === undefined || !layer.isAvailable(slide);
    if (!slide || element.hidden) {
      overlay.setPainter(null);
      content?.setOpacity?.(0);
      return;
    }
    const result = getContent(slide);
    content = result instanceof Error ? null : result;
    const opacity = areLayersHidden ? 0 : percent / 100;
    overlay.setPainter(opacity ? (content?.painter ?? null) : null);
    overlay.opacity = opacity;
    content?.setOpacity?.(opacity);
    title.textContent = layer.getLabel(slide);
    slider.ariaLabel = `${title.textContent} opacity`;
    slider.valueAsNumber = percent;
    renderIfChanged(body, [result], () =>
      result instanceof Error
        ? createErrorText(result.message)
        : (result?.legend ?? createLoadingState()),
    );
  }
  return { element, update };
}

/** @param {Stage} stage */
export function createLayerControls(stage) {
  const controls = LAYERS.map((layer) => createLayerControl(layer, stage));
  const toolbar = createElement("div", {
    class: "layer-toolbar",
    role: "group",
    "aria-label": "Layers",
  });
  const legends = createElement(
    "div",
    "legends floating",
    controls.map(({ element }) => element),
  );
  /** @type {Layer[]} */
  let availableLayers = [];
  let areLayersHidden = false;

  /** @param {Layer} layer */
  function toggleLayer(layer) {
    const layers = { ...store.state.layers };
    if (layer.name in layers && !areLayersHidden) {
      delete layers[layer.name];
    } else {
      const opacity = layers[layer.name] ?? layer.opacity;
      for (const other of LAYERS) {
        if (layer.isHeatMap && other.isHeatMap) delete layers[other.name];
      }
      layers[layer.name] = opacity;
    }
    areLayersHidden = false;
    changeState({ layers });
  }

  function toggleAllLayers() {
    areLayersHidden = !areLayersHidden;
    scheduleUpdate();
  }

  /**
   * @param {Slide | null} slide Null unless the stage shows the slide.
   * @param {boolean} isLoading
   */
  function update(slide, isLoading) {
    for (const control of controls) control.update(slide, areLayersHidden);
    legends.hidden = areLayersHidden || controls.every(({ element }) => element.hidden);
    availableLayers = slide ? LAYERS.filter((layer) => layer.isAvailable(slide)) : [];
    // The last slide's buttons stay meanwhile, so that the toolbar's height does not jump.
    toolbar.inert = isLoading;
    if (isLoading) return;
    const { layers } = store.state;
    renderIfChanged(toolbar, [slide, Object.keys(layers).join(), areLayersHidden], () => {
      if (!slide || !availableLayers.length) return null;
      return [
        availableLayers.map((layer) =>
          createButton(layer.getLabel(slide), () => toggleLayer(layer), {
            class: "chip",
            title: `Show or hide (${layer.key})`,
            "aria-keyshortcuts": layer.key,
            "aria-pressed": layer.name in layers && !areLayersHidden,
          }),
        ),
        createIconButton("hide", "Hide all layers (H)", toggleAllLayers, {
          "aria-pressed": areLayersHidden,
        }),
      ];
    });
  }

  /** @param {string} key */
  function handleKey(key) {
    const layer = availableLayers.find((candidate) => candidate.key === key);
    if (layer) toggleLayer(layer);
    else if (key === "h") toggleAllLayers();
    else return false;
    return true;
  }

  return { toolbar, legends, update, handleKey };
}
