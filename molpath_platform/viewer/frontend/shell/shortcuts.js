// The keyboard shortcuts that every view has, and the dialog that lists all shortcuts.

import { createIconButton } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { navigate, store } from "../core/store.js";

/** @import { View } from "../core/types.js" */

const SHORTCUTS = {
  Everywhere: [
    ["W", "Worklist"],
    ["M", "Map"],
    ["J K", "Next and previous case"],
    ["/", "Search a list or the map"],
    ["?", "These shortcuts"],
  ],
  Slide: [
    ["← ↑ ↓ →", "Pan"],
    ["+ - 0", "Zoom in, zoom out, fit"],
    ["1 … 8", "Show or hide a layer"],
    ["H", "Hide all layers"],
    ["Enter", "Select the tile at the centre"],
  ],
  Review: [
    ["E", "Exclude a region"],
    ["R", "Keep a region"],
    ["X", "Exclude the slide"],
    ["F", "Flag the label"],
    ["Esc", "Cancel"],
  ],
  Drawing: [
    ["Shift", "Pan while dragging"],
    ["Space", "Add a corner at the centre"],
    ["Backspace", "Remove the last corner"],
    ["Enter", "Finish the outline"],
  ],
};
/** @type {Record<string, "worklist" | "map">} */
const VIEW_KEYS = { w: "worklist", m: "map" };

/**
 * @param {string} title
 * @param {string[][]} shortcuts
 */
function createShortcutList(title, shortcuts) {
  const entries = shortcuts.flatMap(([keys, effect]) => [
    createElement("dt", {}, effect),
    createElement(
      "dd",
      {},
      keys.split(" ").map((key) => (key === "…" ? key : createElement("kbd", {}, key))),
    ),
  ]);
  return createElement(
    "section",
    {},
    createElement("h3", "eyebrow", title),
    createElement("dl", {}, entries),
  );
}

export const shortcutDialog = createElement(
  "dialog",
  { class: "shortcuts floating", closedby: "any", "aria-label": "Keyboard shortcuts" },
  createElement(
    "header",
    {},
    createElement("h2", {}, "Keyboard shortcuts"),
    createIconButton("close", "Close", () => shortcutDialog.close()),
  ),
  Object.entries(SHORTCUTS).map(([title, shortcuts]) => createShortcutList(title, shortcuts)),
);

/**
 * Return whether the focused element or the browser has its own use for a key.
 *
 * @param {KeyboardEvent} event
 */
function isReservedKey({ key, target, ctrlKey, metaKey, altKey, defaultPrevented, isComposing }) {
  if (ctrlKey || metaKey || altKey || defaultPrevented || isComposing) return true;
  if (document.querySelector("dialog[open], :popover-open")) return true;
  if (!(target instanceof Element) || key === "Escape") return false;
  if (target.matches("input[type=range]")) return key.length > 1;
  if (target.matches("input[type=search]")) return key !== "ArrowDown";
  if (target.matches("input, select")) return true;
  return target.matches("a, button") && (key === "Enter" || key === " ");
}

/**
 * @param {KeyboardEvent} event
 * @param {View | null} view
 */
export function dispatchKey(event, view) {
  if (isReservedKey(event)) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (view?.handleKey?.(key)) event.preventDefault();
  else if (key === "?") shortcutDialog.showModal();
  else if (key in VIEW_KEYS && store.state.view !== VIEW_KEYS[key])
    navigate({ view: VIEW_KEYS[key] });
}
