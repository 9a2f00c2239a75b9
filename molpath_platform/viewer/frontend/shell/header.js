// The bar at the top: the project, the views, the study and the run's status.

import { createBadge, createIconButton, createLink, createSelect } from "../core/components.js";
import { createElement, renderIfChanged } from "../core/dom.js";
import { createIcon } from "../core/icons.js";
import { getStudy, getTarget, navigate, store } from "../core/store.js";
import { createRunStatus } from "./run-status.js";
import { shortcutDialog } from "./shortcuts.js";

/** @import { Project } from "../core/types.js" */

const THEME_STORAGE_KEY = "molpath.theme";
const VIEW_LINKS = /** @type {const} */ ([
  ["worklist", "Worklist", "list"],
  ["map", "Map", "map"],
  ["reviews", "Reviews", "flag"],
]);

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";
}

/** Switch between the system's theme and the other one. */
function toggleTheme() {
  const otherTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (localStorage.getItem(THEME_STORAGE_KEY) === otherTheme)
    localStorage.removeItem(THEME_STORAGE_KEY);
  else localStorage.setItem(THEME_STORAGE_KEY, otherTheme);
  applyTheme();
}

/** @param {Project} project */
function createStudyControls({ studies }) {
  const study = getStudy();
  const targets = study?.targets ?? [];
  /** @param {{name: string}[]} items */
  const listOptions = (items) => items.map(({ name }) => [name, name]);
  const studySelect = createSelect("Study", listOptions(studies), study?.name, (name) =>
    navigate({ study: name, target: "", className: "", sort: "" }),
  );
  const targetSelect = createSelect("Target", listOptions(targets), getTarget()?.name, (name) =>
    navigate({ target: name, className: "" }),
  );
  return [
    studies.length > 0 &&
      createElement("label", "study-field", createElement("span", "muted", "Study"), studySelect),
    targets.length > 1 && targetSelect,
    study?.report_url &&
      createElement(
        "a",
        { class: "button quiet", href: study.report_url, target: "_blank", title: "Report" },
        createIcon("report"),
        createElement("span", "wide-only", "Report"),
      ),
  ];
}

export function createHeader() {
  applyTheme();
  const identity = createElement("div", "identity");
  const navigation = createElement("nav", { class: "views", "aria-label": "Views" });
  const studyControls = createElement("div", "study-controls");
  const runStatus = createRunStatus();
  const element = createElement(
    "header",
    "app-header",
    identity,
    navigation,
    runStatus.element,
    studyControls,
    createIconButton("theme", "Light or dark theme", toggleTheme),
    createIconButton("help", "Keyboard shortcuts (?)", () => shortcutDialog.showModal()),
    shortcutDialog,
  );

  function update() {
    const { project, state } = store;
    renderIfChanged(identity, [project?.name, project?.simulated], () => [
      createElement("img", { src: "static/icon.svg", alt: "", width: 22, height: 22 }),
      createElement("strong", "wide-only", "MolPath"),
      project && createElement("span", "muted truncated wide-only", project.name),
      project?.simulated &&
        createBadge("Simulated", "danger", "Every slide and patient is simulated."),
    ]);
    renderIfChanged(navigation, [state.view], () =>
      VIEW_LINKS.map(([view, label, icon]) =>
        createLink(
          { view },
          { "aria-current": view === state.view ? "page" : null, "data-key": view },
          createIcon(icon),
          label,
        ),
      ),
    );
    if (!project) return;
    renderIfChanged(
      studyControls,
      [JSON.stringify(project.studies), state.study, state.target],
      () => createStudyControls(project),
    );
    runStatus.update(project);
  }
  return { element, update };
}
