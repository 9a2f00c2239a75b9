// The worklist's columns, which depend on the kind of target.

import { getCategoryColour } from "../core/colours.js";
import { createBadge, createClassName, createLink } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { formatCount, formatNumber, formatOutcome, formatPercent } from "../core/format.js";
import { createThumbnail } from "../core/images.js";
import { getSlideChanges } from "../core/url-state.js";
import { getSlideKey } from "./rows.js";
import { getReviewedKeys } from "./selection.js";

/** @import { Child } from "../core/dom.js" */
/** @import { Row, Worklist } from "../core/types.js" */

/**
 * @typedef {object} Column
 * @property {string} title
 * @property {string} width A track of the CSS grid.
 * @property {string} [sort] The name of the value that it sorts by.
 * @property {(row: Row) => Child | Child[]} render
 */

const MAX_SCORE_COLUMN_COUNT = 5;

/**
 * @param {string | null} text
 * @param {string} [className]
 */
function createText(text, className = "") {
  return createElement("span", { class: `truncated ${className}`, title: text }, text ?? "–");
}

/** @param {Row} row */
export function createFlags(row) {
  return [
    row.status !== "ok" && createBadge("Set aside", "neutral", row.reason),
    row.status === "ok" && row.left_out && createBadge("Not used", "neutral", row.left_out),
    getReviewedKeys().has(getSlideKey(row)) && createBadge("Reviewed", "success"),
    row.is_wrong && createBadge("Wrong", "danger"),
    row.is_unsure && createBadge("Unsure", "warning"),
    row.is_unfamiliar && createBadge("Unfamiliar", "info"),
    row.split === "seen" && createBadge("Seen", "neutral", "The patient trained the model."),
  ];
}

/**
 * Create the call with its probability, or the predicted number.
 *
 * @param {Row} row
 * @param {string[]} classes
 */
export function createCall(row, classes) {
  if (row.predicted === null) return [createText(formatNumber(row.value ?? row.risk), "number")];
  return [
    createClassName(row.predicted, classes),
    createElement("span", "number muted", formatPercent(row.confidence)),
  ];
}

/**
 * @param {string} name
 * @param {number} classIndex
 * @returns {Column}
 */
function buildScoreColumn(name, classIndex) {
  return {
    title: `P(${name})`,
    width: "minmax(68px, 0.75fr)",
    sort: `score_${classIndex}`,
    render({ scores }) {
      if (!scores) return createText(null, "muted");
      const style = { "--colour": getCategoryColour(classIndex), "--fraction": scores[classIndex] };
      const bar = createElement("span", { class: "bar", style });
      return createElement(
        "span",
        "score",
        createElement("span", "number", formatPercent(scores[classIndex])),
        bar,
      );
    },
  };
}

/**
 * @param {string[]} classes
 * @returns {Column}
 */
function buildStackedScoresColumn(classes) {
  return {
    title: "Probabilities",
    width: "minmax(84px, 1fr)",
    render({ scores }) {
      if (!scores) return null;
      const label = classes
        .map((name, index) => `${name} ${formatPercent(scores[index])}`)
        .join(", ");
      const segments = scores.map((score, index) =>
        createElement("span", { style: { background: getCategoryColour(index), flex: score } }),
      );
      return createElement(
        "span",
        { class: "stacked-bar", role: "img", "aria-label": label, title: label },
        segments,
      );
    },
  };
}

/**
 * @param {Worklist} worklist
 * @param {boolean} isNarrow
 * @returns {Column[]}
 */
function buildPredictionColumns({ kind, classes }, isNarrow) {
  const width = "minmax(76px, 0.9fr)";
  /** @type {Column} */
  const label = {
    title: "Label",
    width,
    sort: "label",
    render: (row) => createClassName(row.label, classes),
  };
  if (kind === "number") {
    return [
      label,
      { title: "Predicted", width, sort: "value", render: (row) => formatNumber(row.value) },
    ];
  }
  if (kind === "survival") {
    return [
      { title: "Time", width, sort: "time", render: formatOutcome },
      { title: "Risk", width, sort: "risk", render: (row) => formatNumber(row.risk) },
    ];
  }
  if (!classes.length) return [];
  const hasScoreColumns = !isNarrow && classes.length <= MAX_SCORE_COLUMN_COUNT;
  return [
    label,
    {
      title: "Call",
      width,
      sort: "predicted",
      render: (row) => createClassName(row.predicted, classes),
    },
    {
      title: "Confidence",
      width: "96px",
      sort: "confidence",
      render: (row) => createElement("span", "number", formatPercent(row.confidence)),
    },
    ...(hasScoreColumns ? classes.map(buildScoreColumn) : [buildStackedScoresColumn(classes)]),
    {
      title: "Prediction set",
      width: "minmax(100px, 1.2fr)",
      sort: "prediction_set",
      render: (row) => createText(row.prediction_set?.join(", ") ?? null, "muted"),
    },
  ];
}

/**
 * @param {Worklist} worklist
 * @param {string} unit
 * @param {boolean} isNarrow
 * @returns {Column[]}
 */
export function buildColumns(worklist, unit, isNarrow) {
  /** @param {Row} row */
  const getSlideText = (row) =>
    row.slide_count ? formatCount(row.slide_count, "slide") : row.slide_id;
  /** @type {Column[]} */
  const originColumns = [
    {
      title: unit === "patients" ? "Slides" : "Slide",
      width: "minmax(80px, 1.3fr)",
      sort: "slide_id",
      render: (row) => createText(getSlideText(row), "muted"),
    },
    {
      title: "Cohort",
      width: "minmax(70px, 0.7fr)",
      sort: "cohort",
      render: (row) => createText(row.cohort, "muted"),
    },
  ];
  if (worklist.rows.every((row) => row.slide_id === row.patient_id)) originColumns.shift();
  if (worklist.rows.some((row) => row.site !== null)) {
    originColumns.push({
      title: "Site",
      width: "minmax(56px, 0.6fr)",
      sort: "site",
      render: (row) => createText(row.site, "muted"),
    });
  }
  return [
    { title: "Image", width: "68px", render: createThumbnail },
    {
      title: "Patient",
      width: "minmax(110px, 1.1fr)",
      sort: "patient_id",
      render: (row) =>
        createLink(
          getSlideChanges(row),
          { class: "row-link" },
          createElement("strong", "truncated", row.patient_id ?? row.slide_id),
          isNarrow &&
            createText(
              [row.cohort, getSlideText(row)].filter((text) => text !== row.patient_id).join(" · "),
              "muted small",
            ),
        ),
    },
    ...(isNarrow ? [] : originColumns),
    ...buildPredictionColumns(worklist, isNarrow),
    {
      title: "Flags",
      width: "minmax(120px, 2fr)",
      render: (row) =>
        createElement(
          "span",
          "badges",
          createFlags(row),
          row.status !== "ok" && createText(row.reason, "muted small"),
        ),
    },
  ];
}
