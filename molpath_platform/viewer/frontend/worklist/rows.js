// Filter, group and sort the worklist's rows.

/** @import { Row, SlideKey, Worklist } from "../core/types.js" */
/** @typedef {Pick<import("../core/url-state.js").State, "cohortFilter" | "search" | "filters" | "sort" | "unit">} Selection */

const collator = new Intl.Collator(undefined, { numeric: true, sensitivity: "base" });

/** @param {SlideKey} slide */
export function getSlideKey({ cohort, slide_id: slideId }) {
  return `${cohort}\n${slideId}`;
}

/** @param {Row} row */
export function getPatientKey(row) {
  return row.patient_id === null ? `\n${getSlideKey(row)}` : `${row.cohort}\n${row.patient_id}`;
}

/** @type {{name: string, label: string, description: string, test: (row: Row, reviewedKeys: Set<string>) => boolean}[]} */
export const FILTERS = [
  {
    name: "wrong",
    label: "Wrong",
    description: "The call differs from the label.",
    test: (row) => row.is_wrong,
  },
  {
    name: "unsure",
    label: "Unsure",
    description: "The prediction set has more than one class.",
    test: (row) => row.is_unsure,
  },
  {
    name: "unfamiliar",
    label: "Unfamiliar",
    description: "The tissue is unlike that of the training slides.",
    test: (row) => row.is_unfamiliar,
  },
  {
    name: "set_aside",
    label: "Set aside",
    description: "The slide is not used.",
    test: (row) => row.status !== "ok",
  },
  {
    name: "reviewed",
    label: "Reviewed",
    description: "The slide has a review.",
    test: (row, reviewedKeys) => reviewedKeys.has(getSlideKey(row)),
  },
];

/** @param {string} text */
function normalizeText(text) {
  return text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
}

/**
 * Return the slides that match the cohort, every word of the search and every filter. Without a
 * cohort, they are those of the study's cohorts.
 *
 * @param {Row[]} rows
 * @param {Selection} selection
 * @param {Set<string>} reviewedKeys
 */
export function filterRows(rows, { cohortFilter, search, filters }, reviewedKeys) {
  const words = normalizeText(search).split(/\s+/).filter(Boolean);
  const activeFilters = FILTERS.filter(({ name }) => filters.includes(name));
  const hasStudy = rows.some((row) => row.in_study);
  return rows.filter((row) => {
    if (cohortFilter ? row.cohort !== cohortFilter : hasStudy && !row.in_study) return false;
    if (!activeFilters.every(({ test }) => test(row, reviewedKeys))) return false;
    if (!words.length) return true;
    const fields = [row.patient_id, row.slide_id, row.site, row.label, row.predicted, row.reason];
    const text = normalizeText(fields.join("\n"));
    return words.every((word) => text.includes(word));
  });
}

/**
 * Return the slide that opens for a patient: the first that the study uses, else the first.
 *
 * @param {Row[]} rows
 */
export function chooseSlide(rows) {
  return rows.find((row) => row.status === "ok" && row.in_study && !row.left_out) ?? rows[0];
}

/**
 * Return a row for each slide or for each patient.
 *
 * @param {Row[]} rows
 * @param {string} unit
 * @returns {Row[]}
 */
export function groupRows(rows, unit) {
  if (unit !== "patients") return rows;
  const groups = Map.groupBy(rows, getPatientKey).values();
  return Array.from(groups, (slides) => ({ ...chooseSlide(slides), slide_count: slides.length }));
}

/**
 * @param {Row} row
 * @param {string} column
 * @param {Worklist["kind"]} kind
 * @returns {unknown}
 */
function getSortValue(row, column, kind) {
  if (column === "label" && kind === "number") return row.label === null ? null : Number(row.label);
  if (column === "prediction_set") return row.prediction_set?.length;
  if (column === "slide_id") return row.slide_count ?? row.slide_id;
  if (column.startsWith("score_")) return row.scores?.[Number(column.slice("score_".length))];
  return row[/** @type {keyof Row} */ (column)];
}

/**
 * Sort stably. Missing values are last in both directions.
 *
 * @param {Row[]} rows
 * @param {string} sort
 * @param {Worklist["kind"]} kind
 */
export function sortRows(rows, sort, kind) {
  if (!sort) return rows;
  const sign = sort.startsWith("-") ? -1 : 1;
  const column = sort.replace(/^-/, "");
  const entries = rows.map((row) => ({ row, value: getSortValue(row, column, kind) ?? null }));
  entries.sort(({ value: first }, { value: second }) => {
    if (first === null || second === null) return Number(first === null) - Number(second === null);
    if (typeof first === "number" && typeof second === "number") return sign * (first - second);
    return sign * collator.compare(String(first), String(second));
  });
  return entries.map(({ row }) => row);
}

/**
 * Return the listed cases, and the index of the open slide's. If the filters exclude that slide,
 * as after a review corrects its call, it is listed in its sort position.
 *
 * @param {Worklist} worklist
 * @param {Row[]} listedRows
 * @param {SlideKey} slide
 * @param {Pick<Selection, "unit" | "sort">} selection
 */
export function includeCase({ rows: allRows, kind }, listedRows, slide, { unit, sort }) {
  const openRow = allRows.find(
    (row) => row.slide_id === slide.slide_id && row.cohort === slide.cohort,
  );
  if (!openRow) return { rows: listedRows, index: -1 };
  const getKey = unit === "patients" ? getPatientKey : getSlideKey;
  const openKey = getKey(openRow);
  const isOpen = (/** @type {Row} */ row) => getKey(row) === openKey;
  if (listedRows.some(isOpen)) return { rows: listedRows, index: listedRows.findIndex(isOpen) };
  const keys = new Set([openKey, ...listedRows.map(getKey)]);
  const rows = sortRows(
    groupRows(
      allRows.filter((row) => keys.has(getKey(row))),
      unit,
    ),
    sort,
    kind,
  );
  return { rows, index: rows.findIndex(isOpen) };
}
