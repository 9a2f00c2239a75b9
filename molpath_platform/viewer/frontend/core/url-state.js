// The state of a view, and its conversion to and from the URL's query string.

/** @import { Point } from "./types.js" */

/** @typedef {"worklist" | "slide" | "map" | "reviews"} ViewName */

/**
 * @typedef {object} State
 * @property {ViewName} view
 * @property {string} study Empty for the first study.
 * @property {string} target Empty for the study's first target.
 * @property {string} cohort The cohort of `slide` or `patient`.
 * @property {string} slide
 * @property {string} patient
 * @property {string} cohortFilter
 * @property {string} search
 * @property {string[]} filters
 * @property {string} sort A column, prefixed by `-` for descending order.
 * @property {string} unit `slides` or `patients`.
 * @property {Record<string, number>} layers The opacity of each visible layer, in percent.
 * @property {string[]} toggled The `layer:category` pairs whose visibility is not the default.
 * @property {string} className The class of the probability layer. Empty for the call.
 * @property {number[] | null} viewport The centre's x and y, and slide pixels per screen pixel.
 * @property {Point | null} tile A point in the selected tile.
 * @property {number | null} tileNumber The selected tile of a slide without coordinates.
 * @property {string} panel
 * @property {string} colourBy
 */

const DEFAULT_LAYERS = "scores:45";

/** The query key and the default of each text field. */
const TEXT_FIELDS = /** @type {const} */ ([
  ["study", "study", ""],
  ["target", "target", ""],
  ["search", "search", ""],
  ["sort", "sort", ""],
  ["unit", "rows", "slides"],
  ["className", "class", ""],
  ["panel", "panel", "evidence"],
  ["colourBy", "colour", "label"],
]);

/** @param {string | null} text */
function splitList(text) {
  return text ? text.split(",") : [];
}

/**
 * @param {string | null} text
 * @param {number} count
 */
function parseNumbers(text, count) {
  const numbers = splitList(text).map(Number);
  return numbers.length === count && numbers.every(Number.isFinite) ? numbers : null;
}

/** @param {string} text */
function parseLayers(text) {
  const entries = splitList(text).map((item) => {
    const [name, opacity] = item.split(":");
    const percent = Number.parseInt(opacity, 10);
    return [name, Number.isNaN(percent) ? 60 : Math.min(Math.max(percent, 0), 100)];
  });
  return Object.fromEntries(entries);
}

/**
 * Parse a query string. A malformed value gives the default.
 *
 * @param {string} queryString
 * @returns {State}
 */
export function parseState(queryString) {
  const query = new URLSearchParams(queryString);
  const slide = query.get("slide") ?? "";
  const patient = query.get("patient") ?? "";
  const isSlideView = Boolean(slide || patient);
  const view = query.get("view");
  const viewport = parseNumbers(query.get("at"), 3);
  const textEntries = TEXT_FIELDS.map(([name, key, fallback]) => [
    name,
    query.get(key) ?? fallback,
  ]);
  return {
    ...Object.fromEntries(textEntries),
    view: isSlideView ? "slide" : view === "map" || view === "reviews" ? view : "worklist",
    slide,
    patient,
    cohort: isSlideView ? (query.get("cohort") ?? "") : "",
    cohortFilter: query.get(isSlideView ? "list" : "cohort") ?? "",
    filters: splitList(query.get("filter")),
    layers: parseLayers(query.get("layers") ?? DEFAULT_LAYERS),
    toggled: query.getAll("toggle"),
    viewport: viewport && viewport[2] > 0 ? viewport : null,
    tile: parseNumbers(query.get("tile"), 2),
    tileNumber: parseNumbers(query.get("tile"), 1)?.[0] ?? null,
  };
}

/**
 * Return the relative URL of `state`, without the values that are defaults.
 *
 * @param {State} state
 */
export function formatUrl(state) {
  const isSlideView = state.view === "slide";
  const layers = Object.entries(state.layers)
    .map(([name, opacity]) => `${name}:${opacity}`)
    .join(",");
  const entries = [
    ["view", isSlideView ? "worklist" : state.view, "worklist"],
    ...TEXT_FIELDS.map(([name, key, fallback]) => [key, state[name], fallback]),
    [isSlideView ? "list" : "cohort", state.cohortFilter, ""],
    ["filter", state.filters.join(","), ""],
    ["layers", layers, DEFAULT_LAYERS],
    ...state.toggled.map((category) => ["toggle", category, ""]),
  ];
  if (isSlideView) {
    entries.push(
      ["cohort", state.cohort, ""],
      state.slide ? ["slide", state.slide, ""] : ["patient", state.patient, ""],
      ["at", String(state.viewport ?? ""), ""],
      ["tile", String(state.tile ?? state.tileNumber ?? ""), ""],
    );
  }
  const query = new URLSearchParams(
    entries.filter(([, value, fallback]) => value !== fallback).map((entry) => entry.slice(0, 2)),
  );
  return query.size ? `?${String(query).replaceAll("%2C", ",").replaceAll("%3A", ":")}` : "./";
}

/**
 * Return the changes of state that open a slide at its home view.
 *
 * @param {import("./types.js").SlideKey} slide
 * @returns {Partial<State>}
 */
export function getSlideChanges({ cohort, slide_id: slide }) {
  return {
    view: "slide",
    cohort,
    slide,
    patient: "",
    viewport: null,
    tile: null,
    tileNumber: null,
  };
}
