// Small elements that several views use.

import { getCategoryColour } from "./colours.js";
import { createElement } from "./dom.js";
import { createIcon } from "./icons.js";
import { navigate, store } from "./store.js";
import { formatUrl } from "./url-state.js";

/** @import { Child } from "./dom.js" */
/** @import { IconName } from "./icons.js" */
/** @import { State } from "./url-state.js" */

/**
 * Create a link to another state of the page, which also works in a new tab.
 *
 * @param {Partial<State>} changes
 * @param {Record<string, any>} attributes
 * @param {...(Child | Child[])} children
 */
export function createLink(changes, attributes, ...children) {
  const link = createElement("a", attributes, ...children);
  const updateAddress = () => link.setAttribute("href", formatUrl({ ...store.state, ...changes }));
  updateAddress();
  link.addEventListener("pointerenter", updateAddress);
  link.addEventListener("focus", updateAddress);
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate(changes);
  });
  return link;
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {{icon?: IconName} & Record<string, any>} [options] An icon, and attributes.
 */
export function createButton(label, onclick, { icon, ...attributes } = {}) {
  return createElement(
    "button",
    { type: "button", class: "button", "data-key": label, onclick, ...attributes },
    icon && createIcon(icon),
    label,
  );
}

/**
 * @param {IconName} icon
 * @param {string} label
 * @param {() => void} onclick
 * @param {Record<string, any>} [attributes]
 */
export function createIconButton(icon, label, onclick, attributes) {
  const labels = { "aria-label": label, title: label, "data-key": icon };
  return createButton("", onclick, { icon, class: "icon-button", ...labels, ...attributes });
}

/**
 * @param {string} label
 * @param {string[][]} options The value and the text of each.
 * @param {string | undefined} selected
 * @param {(value: string) => void} onChange
 */
export function createSelect(label, options, selected, onChange) {
  const select = createElement(
    "select",
    { "aria-label": label, "data-key": label, onchange: () => onChange(select.value) },
    options.map(([value, text]) =>
      createElement("option", { value, selected: value === selected }, text),
    ),
  );
  return select;
}

/**
 * Create a row of buttons of which one is pressed.
 *
 * @param {string} label
 * @param {string[][]} options The value and the text of each.
 * @param {string} selected
 * @param {(value: string) => void} onChange
 */
export function createSegmentedControl(label, options, selected, onChange) {
  return createElement(
    "div",
    { class: "segmented", role: "group", "aria-label": label },
    options.map(([value, text]) =>
      createButton(text, () => onChange(value), {
        class: null,
        "aria-pressed": value === selected,
      }),
    ),
  );
}

/** @param {string} colour */
export function createSwatch(colour) {
  return createElement("span", { class: "swatch", style: { "--colour": colour } });
}

/**
 * Create a class's name with its colour.
 *
 * @param {string | null} name
 * @param {string[]} classes
 */
export function createClassName(name, classes) {
  if (name === null) return createElement("span", "muted", "–");
  return createElement(
    "span",
    { class: "class-name", title: name },
    classes.length > 0 && createSwatch(getCategoryColour(classes.indexOf(name))),
    createElement("span", "truncated", name),
  );
}

/**
 * @param {string} text
 * @param {"danger" | "warning" | "info" | "success" | "neutral"} tone
 * @param {string | null} [title]
 */
export function createBadge(text, tone, title) {
  return createElement("span", { class: `badge ${tone}`, title }, text);
}

/**
 * Create a description list, without the entries that have no value.
 *
 * @param {[string, Child][]} entries
 */
export function createProperties(entries) {
  return createElement(
    "dl",
    "properties",
    entries.flatMap(([name, value]) =>
      value ? [createElement("dt", {}, name), createElement("dd", {}, value)] : [],
    ),
  );
}

/**
 * @param {IconName} icon
 * @param {string} title
 * @param {Child} [text]
 * @param {...Child} actions
 */
export function createEmptyState(icon, title, text, ...actions) {
  return createElement(
    "div",
    { class: "empty-state", role: "status" },
    createIcon(icon),
    createElement("h2", {}, title),
    text && createElement("p", {}, text),
    ...actions,
  );
}

/** @param {string} [text] */
export function createLoadingState(text = "Loading") {
  return createElement(
    "div",
    { class: "loading", role: "status" },
    createElement("span", "spinner"),
    text,
  );
}

/** @param {string} message */
export function createErrorText(message) {
  return createElement("p", { class: "notice danger", role: "alert" }, message);
}
