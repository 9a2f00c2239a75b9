// The screen of one slide: the case list, the stage and the inspector.

import { createEmptyState, createIconButton, createLink } from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import { changeState, getWorklist, store } from "../core/store.js";
import { chooseSlide } from "../worklist/rows.js";
import { createSlideCanvas } from "./canvas.js";
import { createCaseList } from "./case-list.js";
import { getSlideParameters, slideResource } from "./data.js";
import { createDetailsPanel } from "./details-panel.js";
import { createEvidencePanel } from "./evidence-panel.js";
import { createInspector } from "./inspector.js";
import { createReviewPanel } from "./review-panel.js";
import { createTilePanel } from "./tile-panel.js";

/** @import { Slide, View } from "../core/types.js" */

/** @type {Record<string, number>} */
const CASE_STEPS = { j: 1, PageDown: 1, k: -1, PageUp: -1 };

let isCaseListOpen = matchMedia("(width >= 1280px)").matches;

/**
 * Return the slide that the URL names, an error, or null while it loads. A URL that names a
 * patient, or a slide without its cohort, is completed from the worklist.
 *
 * @returns {Slide | Error | null}
 */
function resolveSlide() {
  const { cohort, slide, patient } = store.state;
  if (cohort && slide) {
    return (
      slideResource.get(getSlideParameters({ cohort, slide_id: slide })) ?? slideResource.error
    );
  }
  const rows = getWorklist()?.rows.filter(
    (row) =>
      (!cohort || row.cohort === cohort) &&
      (slide ? row.slide_id === slide : row.patient_id === patient),
  );
  if (!rows) return null;
  if (!rows.length)
    return new Error(
      slide
        ? `The project has no slide ${slide}.`
        : `The project has no slide of patient ${patient}.`,
    );
  const row = chooseSlide(rows);
  changeState({ cohort: row.cohort, slide: row.slide_id, patient: "" });
  return null;
}

/** @returns {View} */
export function createSlideView() {
  const canvas = createSlideCanvas();
  const caseList = createCaseList();
  const reviewPanel = createReviewPanel(canvas.stage, canvas.regionTool);
  const inspector = createInspector({
    Evidence: createEvidencePanel(canvas.stage),
    Tile: createTilePanel(),
    Review: reviewPanel,
    Details: createDetailsPanel(),
  });
  const listButton = createIconButton("sidebar", "Case list", () => showCaseList(!isCaseListOpen));
  const toolbar = createElement(
    "div",
    "slide-toolbar",
    listButton,
    caseList.stepper,
    canvas.layerToolbar,
  );
  const failure = createElement("div", "placeholder");
  const element = createElement(
    "div",
    "slide-view",
    caseList.element,
    toolbar,
    canvas.stage.element,
    inspector.element,
    failure,
  );
  // A draft belongs to the slide on which it was started.
  const closeFormOnChange = memoizeLast((/** @type {string[]} */ ..._slideKey) =>
    reviewPanel.closeForm(),
  );
  /** @type {Slide | null} */
  let slide = null;

  /** @param {boolean} isOpen */
  function showCaseList(isOpen) {
    isCaseListOpen = isOpen;
    caseList.element.hidden = !isOpen;
    listButton.ariaExpanded = String(isOpen);
  }
  showCaseList(isCaseListOpen);

  function update() {
    const result = resolveSlide();
    const error = result instanceof Error ? result : null;
    slide = result instanceof Error ? null : result;
    closeFormOnChange(store.state.cohort, store.state.slide);
    renderIfChanged(failure, [error?.message], () => {
      const link = createLink({ view: "worklist" }, { class: "button" }, "Open the worklist");
      return (
        error && createEmptyState("missing", "The slide cannot be opened", error.message, link)
      );
    });
    canvas.update(slide);
    canvas.layerToolbar.hidden = error !== null;
    inspector.update(slide);
    caseList.update();
  }

  /** @param {string} key */
  function handleKey(key) {
    if (slide && reviewPanel.handleKey(slide, key)) return true;
    if (canvas.handleKey(key)) return true;
    // A stray key must not discard a review that is being written.
    if (reviewPanel.hasOpenForm()) return key in CASE_STEPS || /^[a-z]$/.test(key);
    if (key in CASE_STEPS) caseList.openAdjacentCase(CASE_STEPS[key]);
    return key in CASE_STEPS;
  }

  function destroy() {
    canvas.stage.destroy();
    caseList.destroy();
  }

  return { element, update, handleKey, destroy };
}
