// The search field and the filters above the worklist and the map.

import { createButton, createSelect } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { formatInteger } from "../core/format.js";
import { createIcon } from "../core/icons.js";
import { changeState, getStudy, store } from "../core/store.js";
import { FILTERS, groupRows } from "./rows.js";
import { getFilteredRows, getReviewedKeys } from "./selection.js";

/** @import { Row, Worklist } from "../core/types.js" */

/**
 * @param {typeof FILTERS[number]} filter
 * @param {Row[]} rows
 * @param {string} unit
 */
function createFilterButton({ name, label, description, test }, rows, unit) {
  const { filters } = store.state;
  const isActive = filters.includes(name);
  const reviewedKeys = getReviewedKeys();
  const matches = groupRows(
    rows.filter((row) => test(row, reviewedKeys)),
    unit,
  );
  const toggledFilters = isActive ? filters.filter((other) => other !== name) : [...filters, name];
  const button = createButton(label, () => changeState({ filters: toggledFilters }), {
    class: "chip",
    title: description,
    "aria-pressed": isActive,
  });
  button.append(" ", createElement("span", "count", formatInteger(matches.length)));
  return button;
}

function createCohortSelect() {
  const cohorts = store.project?.cohorts ?? [];
  const study = getStudy();
  const isComplete = !study || cohorts.every(({ name }) => study.cohorts.includes(name));
  return createSelect(
    "Cohort",
    [
      ["", isComplete ? "All cohorts" : "The study’s cohorts"],
      ...cohorts.map(({ name }) => [name, name]),
    ],
    store.state.cohortFilter,
    (cohortFilter) => changeState({ cohortFilter }),
  );
}

export function clearFilters() {
  changeState({ search: "", filters: [], cohortFilter: "" });
}

/** @param {HTMLElement} trailing The view's own controls. */
export function createFilterBar(trailing) {
  const input = createElement("input", {
    type: "search",
    placeholder: "Patient, slide, site or label",
    "aria-label": "Search",
    spellcheck: "false",
    oninput: () => changeState({ search: input.value }),
  });
  const filters = createElement("div", {
    class: "filters",
    role: "group",
    "aria-label": "Filters",
  });
  const search = createElement("label", "search", createIcon("search"), input);
  return {
    element: createElement("div", "filter-bar", search, filters, trailing),
    focusSearch: () => input.focus(),
    /**
     * @param {Worklist} worklist
     * @param {string} unit What the filters' counts count.
     */
    update(worklist, unit) {
      if (input.value !== store.state.search) input.value = store.state.search;
      const rows = getFilteredRows(worklist);
      renderIfChanged(filters, [rows, unit], () => [
        createCohortSelect(),
        FILTERS.map((filter) => createFilterButton(filter, rows, unit)),
      ]);
    },
  };
}
