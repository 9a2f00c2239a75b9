// The worklist's cases beside the slide, and the steps to the next and the previous one.

import { createIconButton, createLink } from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import { formatInteger } from "../core/format.js";
import { createThumbnail } from "../core/images.js";
import { getWorklist, navigate, store } from "../core/store.js";
import { getSlideChanges } from "../core/url-state.js";
import { createCall, createFlags } from "../worklist/columns.js";
import { includeCase } from "../worklist/rows.js";
import { getListedRows } from "../worklist/selection.js";
import { VirtualList } from "../worklist/virtual-list.js";

/** @import { Row, Worklist } from "../core/types.js" */

const ROW_HEIGHT_PX = 72;

/**
 * @param {Row} row
 * @param {string[]} classes
 */
function createCase(row, classes) {
  const name = store.state.unit === "patients" ? (row.patient_id ?? row.slide_id) : row.slide_id;
  return createElement(
    "li",
    {},
    createLink(
      getSlideChanges(row),
      { class: "case" },
      createThumbnail(row),
      createElement(
        "span",
        "case-text",
        createElement("strong", { class: "truncated", title: name }, name),
        createElement("span", "case-call", createCall(row, classes)),
        createElement("span", "badges", createFlags(row)),
      ),
    ),
  );
}

export function createCaseList() {
  const body = createElement("ol");
  const element = createElement("nav", { class: "case-list", "aria-label": "Cases" }, body);
  const list = new VirtualList(element, body, ROW_HEIGHT_PX);
  const marker = createElement("div", "case-marker");
  element.append(marker);
  const stepper = createElement("div", "stepper");
  const getCases = memoizeLast(
    /** @type {(worklist: Worklist, rows: Row[], cohort: string, slideId: string) => typeof cases} */
    (worklist, rows, cohort, slideId) =>
      includeCase(worklist, rows, { cohort, slide_id: slideId }, store.state),
  );
  /** @type {ReturnType<typeof includeCase>} */
  let cases = { rows: [], index: -1 };

  /** @param {number} step */
  function openAdjacentCase(step) {
    const row = cases.rows[cases.index + step];
    if (row) navigate(getSlideChanges(row));
  }

  const showRows = memoizeLast((/** @type {Row[]} */ rows, /** @type {string[]} */ classes) =>
    list.setRows(rows.length, (index) => createCase(rows[index], classes)),
  );
  const markRow = memoizeLast((/** @type {number} */ index) => {
    marker.hidden = index < 0;
    marker.style.cssText = `top: ${index * ROW_HEIGHT_PX}px; height: ${ROW_HEIGHT_PX}px`;
    list.scrollToRow(index + 2);
    list.scrollToRow(index);
  });

  function update() {
    const worklist = getWorklist();
    if (!worklist) return;
    const { cohort, slide } = store.state;
    cases = getCases(worklist, getListedRows(worklist), cohort, slide);
    const { rows, index } = cases;
    showRows(rows, worklist.classes);
    markRow(index);
    renderIfChanged(stepper, [rows.length, index], () => [
      createIconButton("previous", "Previous case (K)", () => openAdjacentCase(-1), {
        disabled: index <= 0,
      }),
      createElement(
        "span",
        "number muted",
        `${index < 0 ? "–" : formatInteger(index + 1)} of ${formatInteger(rows.length)}`,
      ),
      createIconButton("next", "Next case (J)", () => openAdjacentCase(1), {
        disabled: index >= rows.length - 1,
      }),
    ]);
  }

  return { element, stepper, update, openAdjacentCase, destroy: () => list.destroy() };
}
