// The side panel of a slide: its patient's prediction, and tabs for the details.

import { createButton, createLink } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { changeState, store } from "../core/store.js";
import { getSlideChanges } from "../core/url-state.js";
import { createPredictionSummary } from "./prediction.js";
import { getSlideReviews } from "./review-panel.js";

/** @import { Slide } from "../core/types.js" */
/** @typedef {{element: HTMLElement, update: (slide: Slide) => void}} Panel */

/** @param {Slide} slide */
function createHeading(slide) {
  const origin = [slide.cohort, slide.site, slide.slide_id !== slide.patient_id && slide.slide_id];
  const slideLinks = slide.slides.map((other, index) =>
    createLink(
      getSlideChanges(other),
      { class: "chip", title: other.slide_id, "aria-current": other.slide_id === slide.slide_id },
      `Slide ${index + 1}`,
    ),
  );
  return createElement(
    "header",
    {},
    createElement("h1", {}, slide.patient_id ?? slide.slide_id),
    createElement("p", "muted", origin.filter(Boolean).join(" · ")),
    slideLinks.length > 1 &&
      createElement("nav", { class: "badges", "aria-label": "The patient’s slides" }, slideLinks),
  );
}

/** @param {Record<string, Panel>} panels By their tabs' labels. */
export function createInspector(panels) {
  const labels = Object.keys(panels);
  const summary = createElement("div", "summary");
  const tabs = createElement("div", {
    class: "tabs",
    role: "tablist",
    onkeydown: selectAdjacentTab,
  });
  for (const [label, { element }] of Object.entries(panels)) {
    Object.assign(element, { role: "tabpanel", ariaLabel: label });
  }
  const details = createElement(
    "div",
    "details",
    tabs,
    Object.values(panels).map(({ element }) => element),
  );
  const element = createElement(
    "aside",
    { class: "inspector", "aria-label": "Inspector" },
    summary,
    details,
  );

  const getSelectedLabel = () =>
    labels.find((label) => label.toLowerCase() === store.state.panel) ?? labels[0];

  /** @param {KeyboardEvent} event */
  function selectAdjacentTab(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const index = (labels.indexOf(getSelectedLabel()) + step + labels.length) % labels.length;
    const tab = /** @type {HTMLElement} */ (tabs.children[index]);
    tab.focus();
    tab.click();
  }

  /**
   * @param {string} label
   * @param {number} reviewCount
   */
  function createTab(label, reviewCount) {
    const isSelected = label === getSelectedLabel();
    const tab = createButton(label, () => changeState({ panel: label.toLowerCase() }), {
      class: null,
      role: "tab",
      tabindex: isSelected ? 0 : -1,
      "aria-selected": isSelected,
    });
    if (label === "Review" && reviewCount)
      tab.append(" ", createElement("span", "count", String(reviewCount)));
    return tab;
  }

  /** @param {Slide | null} slide */
  function update(slide) {
    renderIfChanged(
      summary,
      [slide],
      () => slide && [createHeading(slide), ...createPredictionSummary(slide)],
    );
    details.hidden = !slide;
    if (!slide) return;
    const selectedLabel = getSelectedLabel();
    const reviewCount = getSlideReviews(slide).filter((review) => !review.is_undone).length;
    renderIfChanged(tabs, [selectedLabel, reviewCount], () =>
      labels.map((label) => createTab(label, reviewCount)),
    );
    for (const label of labels) panels[label].element.hidden = label !== selectedLabel;
    panels[selectedLabel].update(slide);
  }
  return { element, update };
}
