// The state of the pipeline: pending reviews, a run's progress and its log.

import { postJson } from "../core/api.js";
import { createButton, createErrorText } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { formatCount } from "../core/format.js";
import { getReviews, refreshProject, scheduleUpdate } from "../core/store.js";

/** @import { Project, Run } from "../core/types.js" */

const log = createElement("pre", { class: "log", tabindex: 0 });
const lastLogLine = createElement("span", {
  class: "log-line muted truncated wide-only",
  "aria-hidden": true,
});
const explanation = createElement("div", "run-explanation");
const popover = createElement(
  "div",
  { id: "run-log", class: "run-log floating", popover: "auto" },
  explanation,
  log,
);
/** @type {Error | null} */
let startError = null;

export async function startRun() {
  startError = await postJson("run", {}).then(
    () => null,
    (error) => error,
  );
  if (startError) popover.showPopover();
  await refreshProject();
  scheduleUpdate();
}

/** @param {Run} run */
function describeRun({
  is_running: isRunning,
  started_here: isStartedHere,
  exit_status: exitStatus,
}) {
  if (isRunning) {
    const origin = isStartedHere
      ? "A run is in progress."
      : "A run that was started elsewhere is in progress.";
    return `${origin} The page shows the last published results, and updates itself. Reviews can still be saved.`;
  }
  if (exitStatus === null) return "Some results are not current. A run updates them.";
  return exitStatus ? `The run ended with exit status ${exitStatus}.` : "The run has finished.";
}

/**
 * @param {Project} project
 * @param {number} pendingCount
 */
function createStatus({ run, outdated }, pendingCount) {
  /** @type {(text: string, options?: Record<string, any>) => HTMLElement} */
  const createLogButton = (text, options) =>
    createButton(text, () => {}, {
      class: "button quiet",
      popovertarget: popover.id,
      "data-key": "log",
      ...options,
    });
  if (run.is_running) {
    const button = createLogButton("Running");
    button.prepend(createElement("span", "spinner"));
    return [lastLogLine, button];
  }
  const hasFailed = Boolean(run.exit_status);
  const isOutdated = outdated.length > 0 && !hasFailed;
  return [
    hasFailed && createLogButton("Run failed", { icon: "alert", class: "button quiet failed" }),
    isOutdated && createLogButton("Not current", { icon: "alert", class: "button quiet pending" }),
    run.exit_status === 0 &&
      !pendingCount &&
      !isOutdated &&
      createLogButton("Run finished", { icon: "check" }),
    pendingCount > 0 &&
      createElement("span", "pending", `${formatCount(pendingCount, "review")} pending`),
    (pendingCount > 0 || hasFailed || isOutdated) &&
      createButton("Rerun", startRun, { icon: "run", class: "button primary" }),
  ];
}

export function createRunStatus() {
  const status = createElement("div", { class: "run-status", role: "status" });
  /** @param {Project} project */
  function update(project) {
    const { run, outdated } = project;
    const pendingCount = getReviews().filter((review) => !review.is_applied).length;
    const stateKey = JSON.stringify({ ...run, log: null, outdated });
    renderIfChanged(status, [stateKey, pendingCount], () => createStatus(project, pendingCount));
    renderIfChanged(explanation, [stateKey, startError], () => [
      startError ? createErrorText(startError.message) : createElement("p", {}, describeRun(run)),
      run.is_running
        ? null
        : outdated.map(({ asset, status, message }) =>
            createElement(
              "p",
              "notice warning",
              createElement("strong", {}, `${asset}: ${status}. `),
              message,
            ),
          ),
    ]);
    const text = run.is_running && !run.started_here ? "" : run.log.join("\n");
    if (log.textContent === text) return;
    log.textContent = text;
    lastLogLine.textContent = text.split("\n").at(-1) ?? "";
    log.scrollTop = log.scrollHeight;
  }
  return { element: createElement("div", {}, status, popover), update };
}
