// Every review of the project, newest first.

import { createButton, createEmptyState, createLink } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { formatCount } from "../core/format.js";
import { getReviews, reviewsResource, scheduleUpdate } from "../core/store.js";
import { getSlideChanges } from "../core/url-state.js";
import { createReviewItem } from "./actions.js";

/** @import { Review, View } from "../core/types.js" */

const PAGE_SIZE = 200;

/** @param {Review} review */
function createItem(review) {
  const changes = { ...getSlideChanges(review), panel: "review" };
  return createReviewItem(
    review,
    createLink(changes, { class: "link review-slide" }, `${review.cohort} · ${review.slide_id}`),
  );
}

/** @returns {View} */
export function createReviewsView() {
  const element = createElement("div", "reviews-view");
  let shownCount = PAGE_SIZE;

  function showMore() {
    shownCount += PAGE_SIZE;
    scheduleUpdate();
  }

  /** @param {Review[]} reviews */
  function createContent(reviews) {
    if (!reviewsResource.value) return null;
    if (!reviews.length) {
      return createEmptyState(
        "flag",
        "No reviews yet",
        "Open a slide to exclude it, to draw a region to exclude or keep, or to flag its label.",
        createLink({ view: "worklist" }, { class: "button" }, "Open the worklist"),
      );
    }
    return [
      createElement(
        "h1",
        {},
        formatCount(reviews.filter((review) => !review.is_undone).length, "review"),
      ),
      createElement(
        "p",
        "muted",
        "Each is a file in the project’s reviews directory. A run recomputes only what they change.",
      ),
      createElement("ul", "reviews", reviews.slice(0, shownCount).map(createItem)),
      reviews.length > shownCount && createButton("Show more", showMore),
    ];
  }

  function update() {
    const reviews = getReviews();
    renderIfChanged(element, [reviews, shownCount], () => createContent(reviews));
  }
  return { element, update };
}
