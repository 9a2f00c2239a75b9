// The page's entry point, which shows the view that the URL names, or why there is none.

import {
  createButton,
  createEmptyState,
  createLink,
  createLoadingState,
} from "./core/components.js";
import { createElement, renderIfChanged } from "./core/dom.js";
import { getWorklist, reviewsResource, startStore, store, worklistResource } from "./core/store.js";
import { createMapView } from "./map/view.js";
import { createReviewsView } from "./reviews/view.js";
import { createHeader } from "./shell/header.js";
import { startRun } from "./shell/run-status.js";
import { dispatchKey } from "./shell/shortcuts.js";
import { createSlideView } from "./slide/view.js";
import { createWorklistView } from "./worklist/view.js";

/** @import { View } from "./core/types.js" */

const VIEWS = {
  worklist: { title: "Worklist", create: createWorklistView },
  slide: { title: "Slide", create: createSlideView },
  map: { title: "Map", create: createMapView },
  reviews: { title: "Reviews", create: createReviewsView },
};

const header = createHeader();
const banner = createElement("div", { class: "banner", role: "alert" });
const main = createElement("main");
/** @type {View | null} */
let view = null;

/** Return an element that says why no view can be shown, or null if one can. */
function createBlockingState() {
  const { project, error } = store;
  if (!project)
    return error
      ? createEmptyState("alert", "The project cannot be opened", error.message)
      : createLoadingState();
  if (project.state === "never_run") {
    if (project.run.is_running)
      return createLoadingState("The first run is in progress. Its results will appear here.");
    const button = createButton("Run the project", startRun, {
      icon: "run",
      class: "button primary",
    });
    return createEmptyState(
      "list",
      "There are no results yet",
      "Slides appear here after the project’s first run.",
      button,
    );
  }
  const { error: worklistError } = worklistResource;
  if (!worklistError || worklistError.code === "offline") return null;
  const link = createLink(
    { view: "worklist", study: "", target: "" },
    { class: "button" },
    "Open the first study",
  );
  return createEmptyState(
    "alert",
    "The results cannot be shown",
    worklistError.message,
    worklistError.code === "not_found" && link,
  );
}

/** @param {Node | null} blockingState */
function mountView(blockingState) {
  view?.destroy?.();
  view = blockingState ? null : VIEWS[store.state.view].create();
  return view?.element ?? blockingState;
}

function updatePage() {
  const { project, error, state } = store;
  header.update();
  const reviewsError = error ? null : reviewsResource.error;
  renderIfChanged(banner, [error?.message, project?.config_error, reviewsError], () => [
    reviewsError &&
      createElement("p", "notice danger", `The reviews cannot be listed. ${reviewsError.message}`),
    project &&
      error &&
      createElement("p", "notice danger", `${error.message} The page keeps trying.`),
    project?.config_error &&
      createElement("p", "notice warning", `molpath.yaml is not valid: ${project.config_error}`),
  ]);
  if (project?.state === "ready") getWorklist();
  const blockingState = createBlockingState();
  renderIfChanged(main, [blockingState?.textContent, state.view], () => mountView(blockingState));
  view?.update();
  document.title = [VIEWS[state.view].title, project?.name, "MolPath"].filter(Boolean).join(" · ");
}

document.body.append(header.element, banner, main);
document.addEventListener("keydown", (event) => dispatchKey(event, view));
startStore(updatePage);
updatePage();
