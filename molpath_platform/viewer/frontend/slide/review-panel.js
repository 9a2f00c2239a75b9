// Add reviews to the open slide, and list those that it has.

import { postJson } from "../core/api.js";
import { createButton, createErrorText } from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import { changeState, getReviews, refreshProject, scheduleUpdate, store } from "../core/store.js";
import { ACTIONS, createReviewItem } from "../reviews/actions.js";
import { computeBoundingBox } from "../stage/geometry.js";
import { getSlideKey } from "../worklist/rows.js";

/** @import { Review, ReviewAction, Slide, SlideKey } from "../core/types.js" */
/** @import { Stage } from "../stage/stage.js" */
/** @import { RegionTool } from "./region-tool.js" */

const REVIEWER_STORAGE_KEY = "molpath.reviewer";
const ACTION_NAMES = /** @type {ReviewAction[]} */ (Object.keys(ACTIONS));

const filterReviews = memoizeLast((/** @type {Review[]} */ reviews, /** @type {string} */ key) =>
  reviews.filter((review) => getSlideKey(review) === key),
);

/** @param {SlideKey} slide */
export function getSlideReviews(slide) {
  return filterReviews(getReviews(), getSlideKey(slide));
}

/**
 * @param {SlideKey} slide
 * @param {ReviewAction} action
 * @param {RegionTool} regionTool
 * @param {() => void} close
 */
function createReviewForm({ cohort, slide_id }, action, regionTool, close) {
  const { label, effect, isRegion, reasons } = ACTIONS[action];
  const reason = createElement("input", { required: true, list: "reasons", autocomplete: "off" });
  const reviewer = createElement("input", {
    required: true,
    value: localStorage.getItem(REVIEWER_STORAGE_KEY) ?? store.project?.reviewer,
  });
  const message = createElement("div");
  const saveButton = createElement("button", "button primary", "Save");

  /** @param {SubmitEvent} event */
  async function saveReview(event) {
    event.preventDefault();
    regionTool.finish();
    if (regionTool.isDrawing) {
      message.replaceChildren(createErrorText("Draw the region on the slide first."));
      return;
    }
    saveButton.disabled = true;
    const polygon = isRegion ? regionTool.points : null;
    try {
      await postJson("reviews", {
        cohort,
        slide_id,
        action,
        polygon,
        reason: reason.value,
        reviewer: reviewer.value,
      });
      localStorage.setItem(REVIEWER_STORAGE_KEY, reviewer.value);
      if (element.isConnected) close();
      await refreshProject();
    } catch (error) {
      message.replaceChildren(
        createErrorText(`Not saved. ${/** @type {Error} */ (error).message}`),
      );
      saveButton.disabled = false;
    }
  }

  const focusReason = () => {
    changeState({ panel: "review" });
    queueMicrotask(() => reason.focus());
  };
  const startDrawing = () => regionTool.start(action, focusReason);
  const element = createElement(
    "form",
    { class: "review-form", "aria-label": label, onsubmit: saveReview },
    createElement("p", "muted", effect),
    createElement("label", "field", "Reason", reason),
    createElement(
      "datalist",
      { id: "reasons" },
      reasons.map((value) => createElement("option", { value })),
    ),
    createElement("label", "field", "Reviewer", reviewer),
    message,
    createElement(
      "div",
      "buttons",
      isRegion && createButton("Redraw", startDrawing),
      createButton("Cancel", close),
      saveButton,
    ),
  );
  return { element, action, begin: isRegion ? startDrawing : focusReason };
}

/**
 * @param {Stage} stage
 * @param {RegionTool} regionTool
 */
export function createReviewPanel(stage, regionTool) {
  const actions = createElement("div", {
    class: "review-actions",
    role: "group",
    "aria-label": "Add a review",
  });
  const formContainer = createElement("div");
  const list = createElement("ul", { class: "reviews", "aria-label": "Reviews of this slide" });
  /** @type {ReturnType<typeof createReviewForm> | null} */
  let form = null;

  function closeForm() {
    if (form?.element.contains(document.activeElement)) stage.viewer.canvas.focus();
    form = null;
    formContainer.replaceChildren();
    regionTool.clear();
    scheduleUpdate();
  }

  /** @param {ReviewAction} action */
  const isPossible = (action) => !ACTIONS[action].isRegion || Boolean(stage.image?.version);

  /**
   * @param {Slide} slide
   * @param {ReviewAction} action
   */
  function openForm(slide, action) {
    closeForm();
    form = createReviewForm(slide, action, regionTool, closeForm);
    formContainer.append(form.element);
    changeState({ panel: "review" });
    form.begin();
  }

  /** @param {Review} review */
  function createItem(review) {
    const { polygon } = review;
    const showRegion = () => polygon && stage.showBox(computeBoundingBox(polygon), 1.5);
    const button =
      polygon &&
      stage.image &&
      !review.is_undone &&
      createButton("Show the region", showRegion, { class: "link small" });
    return createReviewItem(review, button);
  }

  /** @param {Slide} slide */
  function update(slide) {
    renderIfChanged(actions, [slide, form, stage.image], () =>
      ACTION_NAMES.map((action) => {
        const { label, icon, key } = ACTIONS[action];
        return createButton(label, () => openForm(slide, action), {
          icon,
          disabled: !isPossible(action),
          title: isPossible(action)
            ? `${label} (${key.toUpperCase()})`
            : "A region needs the slide’s image.",
          "aria-pressed": form?.action === action,
        });
      }),
    );
    const reviews = getSlideReviews(slide);
    renderIfChanged(list, [reviews, stage.image], () => reviews.map(createItem));
  }

  /**
   * @param {Slide} slide
   * @param {string} key
   */
  function handleKey(slide, key) {
    const action = ACTION_NAMES.find((name) => ACTIONS[name].key === key && isPossible(name));
    if (key === "Escape" && form) closeForm();
    else if (action && !form) openForm(slide, action);
    else return false;
    return true;
  }

  const note = createElement(
    "p",
    "muted small",
    "Reviews take effect at the next run. The report counts the patients who were changed after their prediction was seen.",
  );
  return {
    element: createElement("div", "panel", actions, formContainer, list, note),
    update,
    handleKey,
    closeForm,
    hasOpenForm: () => form !== null,
  };
}
