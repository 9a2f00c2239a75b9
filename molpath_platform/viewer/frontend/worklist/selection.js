// The rows that the present filters select, shared by the worklist, the case list and the map.

import { memoizeLast } from "../core/dom.js";
import { getReviews, store } from "../core/store.js";
import { filterRows, getSlideKey, groupRows, sortRows } from "./rows.js";

/** @import { Review, Row, Worklist } from "../core/types.js" */

const collectReviewedKeys = memoizeLast(
  (/** @type {Review[]} */ reviews) =>
    new Set(reviews.filter((review) => !review.is_undone).map(getSlideKey)),
);

/** Return the keys of the slides that have a review. */
export function getReviewedKeys() {
  return collectReviewedKeys(getReviews());
}

const computeFilteredRows = memoizeLast(
  (/** @type {Worklist} */ worklist, /** @type {unknown[]} */ ..._dependencies) =>
    filterRows(worklist.rows, store.state, getReviewedKeys()),
);

/**
 * Return the slides that pass the filters.
 *
 * @param {Worklist} worklist
 */
export function getFilteredRows(worklist) {
  const { cohortFilter, search, filters } = store.state;
  return computeFilteredRows(worklist, cohortFilter, search, filters.join(), getReviewedKeys());
}

const computeListedRows = memoizeLast(
  /** @type {(rows: Row[], unit: string, sort: string, kind: Worklist["kind"]) => Row[]} */
  (rows, unit, sort, kind) => sortRows(groupRows(rows, unit), sort, kind),
);

/**
 * Return the slides or patients that pass the filters, in the selected order.
 *
 * @param {Worklist} worklist
 */
export function getListedRows(worklist) {
  const { unit, sort } = store.state;
  return computeListedRows(getFilteredRows(worklist), unit, sort, worklist.kind);
}
