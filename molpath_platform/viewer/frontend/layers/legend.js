// The parts of a layer's legend.

import { createButton, createSwatch } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { formatInteger } from "../core/format.js";
import { changeState, store } from "../core/store.js";

/**
 * @typedef {object} Category
 * @property {string} key Unique among all layers, as `layer:name`.
 * @property {string} label
 * @property {string} colour
 * @property {number} [count]
 * @property {string} [description]
 * @property {boolean} [isHiddenByDefault]
 */

/** @param {Category} category */
export function isCategoryVisible({ key, isHiddenByDefault = false }) {
  return store.state.toggled.includes(key) === isHiddenByDefault;
}

/** @param {string} key */
function toggleCategory(key) {
  const { toggled } = store.state;
  changeState({
    toggled: toggled.includes(key) ? toggled.filter((other) => other !== key) : [...toggled, key],
  });
}

/**
 * Create a list of colours, in which a click shows or hides a category.
 *
 * @param {Category[]} categories
 */
export function createCategoryLegend(categories) {
  const buttons = categories.map((category) => {
    const button = createButton("", () => toggleCategory(category.key), {
      class: null,
      title: category.description,
      "data-key": category.key,
      "aria-pressed": isCategoryVisible(category),
    });
    button.append(
      createSwatch(category.colour),
      createElement("span", "truncated", category.label),
    );
    if (category.count !== undefined)
      button.append(" ", createElement("span", "count", formatInteger(category.count)));
    return button;
  });
  return createElement("div", "categories", buttons);
}

/**
 * @param {string[]} scale
 * @param {string[]} ticks Evenly spaced from one end to the other.
 */
export function createScaleLegend(scale, ticks) {
  return createElement(
    "div",
    {
      class: "colour-scale",
      role: "img",
      "aria-label": `Colours from ${ticks[0]} to ${ticks.at(-1)}`,
    },
    createElement("div", {
      class: "ramp",
      style: { background: `linear-gradient(90deg, ${scale})` },
    }),
    createElement(
      "div",
      "ticks",
      ticks.map((tick) => createElement("span", {}, tick)),
    ),
  );
}

/** @param {string} text */
export function createCaption(text) {
  return createElement("p", "muted small", text);
}
