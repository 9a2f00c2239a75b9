// The patient's call, label and probabilities, at the top of the inspector.

import { getCategoryColour } from "../core/colours.js";
import { createBadge, createClassName } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { formatNumber, formatOutcome, formatPercent } from "../core/format.js";
import { getTarget } from "../core/store.js";

/** @import { Child } from "../core/dom.js" */
/** @import { Prediction, Slide } from "../core/types.js" */

/** @type {Record<string, string>} */
const SPLIT_DESCRIPTIONS = {
  cv: "Cross-validated: the model was trained without this patient.",
  test: "Held out: the model was trained without this patient.",
  applied: "The patient is outside the training data.",
};

/**
 * @param {string[]} classes
 * @param {number[]} scores
 */
export function createScoreBars(classes, scores) {
  const rows = classes.map((name, index) =>
    createElement(
      "li",
      {},
      createElement("span", { class: "truncated", title: name }, name),
      createElement("span", {
        class: "bar",
        style: { "--colour": getCategoryColour(index), "--fraction": scores[index] },
      }),
      createElement("span", "number", formatPercent(scores[index])),
    ),
  );
  return createElement("ul", { class: "score-bars", "aria-label": "Probabilities" }, rows);
}

/**
 * @param {string} name
 * @param {Child} value
 */
function createFigure(name, value) {
  return createElement(
    "div",
    "figure",
    createElement("span", "eyebrow", name),
    createElement("strong", {}, value),
  );
}

/**
 * @param {Slide} slide
 * @param {Prediction} prediction
 */
function createFigures(slide, prediction) {
  if (slide.kind === "survival") {
    return [
      createFigure("Risk", formatNumber(prediction.risk)),
      createFigure("Time", formatOutcome(slide)),
    ];
  }
  const label = createFigure("Label", createClassName(slide.label, slide.classes));
  if (slide.kind === "number")
    return [createFigure("Predicted", formatNumber(prediction.value)), label];
  return [createFigure("Call", createClassName(prediction.predicted, slide.classes)), label];
}

/**
 * @param {Slide} slide
 * @param {Prediction} prediction
 */
function createBadges({ kind, label }, { predicted, prediction_set: predictionSet, unfamiliar }) {
  const isComparable = kind === "classes" && label !== null && predicted !== null;
  return createElement(
    "div",
    "badges",
    isComparable &&
      (label === predicted ? createBadge("Agrees", "success") : createBadge("Wrong", "danger")),
    predictionSet &&
      predictionSet.length > 1 &&
      createBadge(`Unsure: ${predictionSet.join(" or ")}`, "warning"),
    predictionSet?.length === 1 && createBadge(`Prediction set: ${predictionSet[0]}`, "neutral"),
    unfamiliar &&
      createBadge("Unfamiliar", "info", "The tissue is unlike that of the training slides."),
  );
}

/**
 * @param {string[]} classes
 * @param {Prediction} prediction
 */
function isCallMostProbable(classes, { predicted, scores }) {
  return !scores || scores[classes.indexOf(predicted ?? "")] === Math.max(...scores);
}

/** @param {Slide} slide */
function explainMissingPrediction(slide) {
  if (!slide.study) return "The project has no study, so there is no prediction.";
  return getTarget()?.reason ?? `The study ${slide.study} has no prediction for this patient.`;
}

/**
 * @param {Slide} slide
 * @returns {(Child | Child[])[]}
 */
export function createPredictionSummary(slide) {
  const { patient, decision } = slide;
  const exclusion = slide.status === "ok" ? slide.left_out : slide.reason;
  const prefix = slide.status === "ok" ? "Not used: " : "Set aside: ";
  const notice =
    exclusion &&
    createElement("p", "notice warning", createElement("strong", {}, prefix), exclusion);
  if (!patient) {
    const label =
      slide.label !== null && createFigure("Label", createClassName(slide.label, slide.classes));
    return [notice, label, createElement("p", "muted", explainMissingPrediction(slide))];
  }
  return [
    notice,
    createElement("div", "figures", createFigures(slide, patient)),
    patient.scores && createScoreBars(slide.classes, patient.scores),
    createBadges(slide, patient),
    !decision &&
      !isCallMostProbable(slide.classes, patient) &&
      createElement(
        "p",
        "muted small",
        "The call follows a fitted threshold or the method’s own rule, so it is not the most probable class.",
      ),
    decision &&
      createElement(
        "p",
        "notice decision",
        createElement("strong", {}, `Decided by the ${decision.stage}`),
        `: ${decision.reason}.`,
      ),
    slide.variant &&
      createElement("p", "muted small", `Scored by the model for ${slide.variant} slides.`),
    patient.split === "seen"
      ? createElement(
          "p",
          "notice warning",
          "This patient trained the model, so the prediction is too good.",
        )
      : createElement("p", "muted small", SPLIT_DESCRIPTIONS[patient.split]),
  ];
}
