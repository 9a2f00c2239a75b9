// The worklist: a sortable table of slides or patients.

import {
  createButton,
  createEmptyState,
  createLoadingState,
  createSegmentedControl,
} from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import { formatCount } from "../core/format.js";
import { changeState, getTarget, getWorklist, scheduleUpdate, store } from "../core/store.js";
import { buildColumns } from "./columns.js";
import { clearFilters, createFilterBar } from "./filter-bar.js";
import { getListedRows } from "./selection.js";
import { VirtualList } from "./virtual-list.js";

/** @import { Row, View } from "../core/types.js" */
/** @import { Column } from "./columns.js" */

const ROW_HEIGHT_PX = 52;
const UNITS = [
  ["slides", "Slides"],
  ["patients", "Patients"],
];
/** @type {Record<string, number>} */
const ROW_STEPS = {
  ArrowDown: 1,
  j: 1,
  ArrowUp: -1,
  k: -1,
  PageDown: 10,
  PageUp: -10,
  End: Infinity,
  Home: -Infinity,
};

const narrowQuery = matchMedia("(width < 1100px)");
narrowQuery.addEventListener("change", scheduleUpdate);

/** @param {Column} column */
function createHeaderCell({ title, sort }) {
  if (!sort) return createElement("div", { role: "columnheader" }, title);
  const current = store.state.sort;
  const isAscending = current === sort;
  const isDescending = current === `-${sort}`;
  const nextSort = isAscending ? `-${sort}` : isDescending ? "" : sort;
  return createElement(
    "div",
    {
      role: "columnheader",
      "aria-sort": isAscending ? "ascending" : isDescending ? "descending" : null,
    },
    createButton(title, () => changeState({ sort: nextSort }), { class: "truncated", title }),
  );
}

/**
 * @param {Row} row
 * @param {number} index
 * @param {Column[]} columns
 */
function createRow(row, index, columns) {
  return createElement(
    "div",
    { class: "table-row", role: "row", "aria-rowindex": index + 2 },
    columns.map((column) => createElement("div", { role: "cell" }, column.render(row))),
  );
}

/** @returns {View} */
export function createWorklistView() {
  const summary = createElement("span", { class: "muted", role: "status" });
  const unitControl = createElement("div");
  const filterBar = createFilterBar(createElement("div", "trailing", summary, unitControl));
  const notice = createElement("div");
  const header = createElement("div", { class: "table-row table-header", role: "row" });
  const body = createElement("div", { role: "rowgroup" });
  const table = createElement(
    "div",
    { class: "table", role: "table", "aria-label": "Worklist" },
    header,
    body,
  );
  const placeholder = createElement("div", "placeholder");
  const list = new VirtualList(table, body, ROW_HEIGHT_PX);
  const getColumns = memoizeLast(buildColumns);
  let hasRestoredPosition = false;

  const showRows = memoizeLast((/** @type {Row[]} */ rows, /** @type {Column[]} */ columns) => {
    table.style.setProperty("--columns", columns.map(({ width }) => width).join(" "));
    table.ariaRowCount = String(rows.length + 1);
    list.setRows(rows.length, (index) => createRow(rows[index], index, columns));
  });
  const resetScrollPosition = memoizeLast((/** @type {string} */ _selection) =>
    table.scrollTo(0, 0),
  );

  /**
   * Return to the row of the slide that was last open.
   *
   * @param {Row[]} rows
   */
  function restorePosition(rows) {
    const { cohort, slide } = store.state;
    const index = rows.findIndex((row) => row.cohort === cohort && row.slide_id === slide);
    if (index >= 0) list.focusRow(index);
    hasRestoredPosition = true;
  }

  function update() {
    const { unit, sort, search, filters, cohortFilter } = store.state;
    const worklist = getWorklist();
    const rows = worklist && getListedRows(worklist);
    const reason = getTarget()?.reason;
    renderIfChanged(
      notice,
      [reason],
      () => reason && createElement("p", "notice warning", `This target has no model: ${reason}`),
    );
    renderIfChanged(unitControl, [unit], () =>
      createSegmentedControl("Rows", UNITS, unit, (value) => changeState({ unit: value })),
    );
    renderIfChanged(placeholder, [rows?.length], () => {
      if (!rows) return createLoadingState();
      if (rows.length) return null;
      return createEmptyState(
        "search",
        "No slide matches",
        null,
        createButton("Clear the filters", clearFilters),
      );
    });
    table.hidden = !rows?.length;
    if (!worklist || !rows) return;
    filterBar.update(worklist, unit);
    renderIfChanged(summary, [rows.length, unit], () =>
      formatCount(rows.length, unit === "patients" ? "patient" : "slide"),
    );
    const columns = getColumns(worklist, unit, narrowQuery.matches);
    renderIfChanged(header, [columns, sort], () => columns.map(createHeaderCell));
    resetScrollPosition(JSON.stringify([unit, sort, search, filters, cohortFilter]));
    showRows(rows, columns);
    if (!hasRestoredPosition) restorePosition(rows);
  }

  /** @param {string} key */
  function handleKey(key) {
    if (key === "/") filterBar.focusSearch();
    else if (key in ROW_STEPS) list.focusRow(list.getFocusedIndex() + ROW_STEPS[key]);
    else return false;
    return true;
  }

  return {
    element: createElement("div", "worklist-view", filterBar.element, notice, table, placeholder),
    update,
    handleKey,
    destroy: () => list.destroy(),
  };
}
