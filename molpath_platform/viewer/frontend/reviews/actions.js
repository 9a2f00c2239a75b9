// The kinds of review, and the elements that show a saved one.

import { postJson } from "../core/api.js";
import { createBadge, createButton, createErrorText } from "../core/components.js";
import { createElement } from "../core/dom.js";
import { formatTime } from "../core/format.js";
import { createIcon } from "../core/icons.js";
import { refreshProject } from "../core/store.js";

/** @import { Child } from "../core/dom.js" */
/** @import { IconName } from "../core/icons.js" */
/** @import { Review, ReviewAction } from "../core/types.js" */

/**
 * @type {Record<ReviewAction, {label: string, savedLabel: string, icon: IconName, key: string,
 *   isRegion: boolean, effect: string, reasons: string[]}>}
 */
export const ACTIONS = {
  exclude_region: {
    label: "Exclude region",
    savedLabel: "Region excluded",
    icon: "excludeRegion",
    key: "e",
    isRegion: true,
    effect: "Tiles inside the outline will be rejected.",
    reasons: ["Tissue fold", "Ink", "Out of focus", "Necrosis", "Normal tissue", "Control tissue"],
  },
  keep_region: {
    label: "Keep region",
    savedLabel: "Region kept",
    icon: "keepRegion",
    key: "r",
    isRegion: true,
    effect: "Only tiles inside kept regions will be used.",
    reasons: ["Invasive tumour", "Tumour bed"],
  },
  exclude_slide: {
    label: "Exclude slide",
    savedLabel: "Slide excluded",
    icon: "excludeSlide",
    key: "x",
    isRegion: false,
    effect: "The slide will be set aside. The patient’s other slides are still used.",
    reasons: ["No tumour", "Out of focus", "Poor stain", "Wrong patient", "Wrong organ"],
  },
  flag_label: {
    label: "Flag label",
    savedLabel: "Label flagged",
    icon: "flag",
    key: "f",
    isRegion: false,
    effect: "No result will change. The report will list the patient.",
    reasons: ["The morphology contradicts the label", "Possible sample swap"],
  },
};

/** @param {string} status */
function createStatusBadge(status) {
  if (status === "slide_missing") return createBadge("No effect: the slide is gone", "danger");
  if (status === "slide_replaced")
    return createBadge("No effect: the slide was replaced", "danger");
  return status === "label_changed" ? createBadge("The label has been changed", "success") : null;
}

/** @param {Review} review */
function createUndoButton(review) {
  async function undoReview() {
    button.disabled = true;
    try {
      await postJson("reviews/undo", { id: review.id });
    } catch (error) {
      button.closest("li")?.append(createErrorText(/** @type {Error} */ (error).message));
      button.disabled = false;
    }
    await refreshProject();
  }
  const button = createButton("Undo", undoReview, {
    icon: "undo",
    class: "button quiet",
    "data-key": review.id,
  });
  return button;
}

/**
 * @param {Review} review
 * @param {Child} [link] Opens its slide, or shows its region.
 */
export function createReviewItem(review, link) {
  const { savedLabel, icon } = ACTIONS[review.action];
  return createElement(
    "li",
    `review ${review.action} ${review.is_undone ? "undone" : ""}`,
    createIcon(icon),
    createElement(
      "div",
      "review-text",
      createElement(
        "div",
        "badges",
        createElement("strong", {}, savedLabel),
        review.is_undone && createBadge("Undone", "neutral"),
        review.is_applied ? null : createBadge("Pending", "warning", "The next run will apply it."),
      ),
      review.status && createStatusBadge(review.status),
      createElement("p", "reason", review.reason),
      createElement("p", "muted small", `${review.reviewer} · ${formatTime(review.reviewed_at)}`),
      link,
    ),
    !review.is_undone && createUndoButton(review),
  );
}
