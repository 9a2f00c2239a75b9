// The map of the slides' embeddings.

import { MISSING_COLOUR, SCORE_SCALE } from "../core/colours.js";
import {
  createClassName,
  createEmptyState,
  createLink,
  createLoadingState,
  createProperties,
  createSegmentedControl,
} from "../core/components.js";
import { createElement, memoizeLast, renderIfChanged } from "../core/dom.js";
import { formatCount, formatNumber } from "../core/format.js";
import { createThumbnail } from "../core/images.js";
import {
  changeState,
  getStudyParameters,
  getWorklist,
  navigate,
  Resource,
  scheduleUpdate,
  store,
} from "../core/store.js";
import { getSlideChanges } from "../core/url-state.js";
import { createCaption, createCategoryLegend, createScaleLegend } from "../layers/legend.js";
import { createZoomControls } from "../stage/controls.js";
import { toScreenPoint } from "../stage/geometry.js";
import { createBlankImage, Stage } from "../stage/stage.js";
import { createCall, createFlags } from "../worklist/columns.js";
import { createFilterBar } from "../worklist/filter-bar.js";
import { getFilteredRows } from "../worklist/selection.js";
import { buildColouring, buildPoints, computeMapBounds, findNearestPoint } from "./points.js";

/** @import { Row, SlideKey, View } from "../core/types.js" */
/** @import { Painter } from "../stage/overlay.js" */
/** @import { Colouring, MapPoint } from "./points.js" */

const MAX_SCALE = 40;
const HIT_RADIUS_PX = 16;
const COLOUR_OPTIONS = [
  ["label", "Label"],
  ["call", "Call"],
  ["site", "Site"],
  ["cohort", "Cohort"],
];
/** @type {Record<string, number>} */
const POINT_STEPS = { j: 1, k: -1 };

/** @type {Resource<{method: string, rows: (SlideKey & {x: number, y: number})[]}>} */
const mapResource = new Resource("map");

/** @param {string | null} name */
function getCategoryKey(name) {
  return `map:${store.state.colourBy}:${name ?? ""}`;
}

/**
 * @param {MapPoint[]} points
 * @param {(row: Row) => string} getColour
 * @param {number} radiusPx
 * @returns {Painter}
 */
function createPointPainter(points, getColour, radiusPx) {
  const colours = points.map(({ row }) => getColour(row));
  return ({ context, pixelRatio }, transform) => {
    for (const [index, { position }] of points.entries()) {
      context.fillStyle = colours[index];
      context.beginPath();
      context.arc(...toScreenPoint(transform, position), radiusPx * pixelRatio, 0, 2 * Math.PI);
      context.fill();
    }
  };
}

/**
 * @param {Colouring} colouring
 * @param {MapPoint[]} points
 */
function createLegend({ range, categories = [], getCategory, getColour }, points) {
  if (range) return createScaleLegend(SCORE_SCALE, range.map(formatNumber));
  const groups = Map.groupBy(points, ({ row }) => getCategory?.(row));
  return createCategoryLegend(
    categories.flatMap((name) => {
      const members = groups.get(name);
      if (!members) return [];
      return [
        {
          key: getCategoryKey(name),
          label: name ?? "None",
          colour: getColour(members[0].row),
          count: members.length,
        },
      ];
    }),
  );
}

/**
 * @param {Row} row
 * @param {string[]} classes
 */
function createPreview(row, classes) {
  return [
    createThumbnail(row),
    createLink(getSlideChanges(row), { class: "link" }, createElement("strong", {}, row.slide_id)),
    createProperties([
      ["Label", createClassName(row.label, classes)],
      ["Call", createElement("span", "case-call", createCall(row, classes))],
      ["Cohort", row.cohort],
      ["Site", row.site],
    ]),
    createElement("div", "badges", createFlags(row)),
  ];
}

/** @returns {View} */
export function createMapView() {
  const stage = new Stage("Map. J and K select a slide, and Enter opens it.", MAX_SCALE);
  const filteredOverlay = stage.addOverlay("filtered");
  const pointOverlay = stage.addOverlay("points");
  const selectionOverlay = stage.addOverlay("selection");
  const message = createElement("div", "stage-message");
  const controls = createElement("div", "stage-controls", createZoomControls(stage));
  stage.element.append(controls, message);
  const summary = createElement("span", { class: "muted", role: "status" });
  const filterBar = createFilterBar(createElement("div", "trailing", summary));
  const legend = createElement("section", { "aria-label": "Legend" });
  const preview = createElement("section", { class: "map-preview", "aria-live": "polite" });
  const sidebar = createElement("aside", "map-sidebar panel", legend, preview);
  const getPoints = memoizeLast(buildPoints);
  const getColouring = memoizeLast(buildColouring);
  /** @type {MapPoint[]} */
  let activePoints = [];
  /** @type {MapPoint | null} */
  let selectedPoint = null;

  /** @param {{x: number, y: number}} position */
  const findPoint = (position) =>
    findNearestPoint(
      activePoints,
      stage.toSlidePoint(position),
      HIT_RADIUS_PX / stage.getTransform().scale,
    );

  /** @param {MapPoint | null | undefined} point */
  function selectPoint(point) {
    if (!point || point === selectedPoint) return;
    selectedPoint = point;
    scheduleUpdate();
  }

  stage.viewer.canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    const point = findPoint({ x: offsetX, y: offsetY });
    stage.element.classList.toggle("over-point", point !== null);
    selectPoint(point);
  });
  stage.viewer.addHandler("canvas-click", ({ quick, position }) => {
    const point = quick && findPoint(position);
    // OpenSeadragon still uses the stage after this handler returns.
    if (point) setTimeout(() => navigate(getSlideChanges(point.row)));
  });
  const openStage = memoizeLast((/** @type {MapPoint[]} */ points) => {
    if (points.length)
      stage.open(createBlankImage(computeMapBounds(points)), null).then(scheduleUpdate);
    else stage.close();
  });

  /**
   * @param {MapPoint[]} points
   * @param {Row[]} rows The slides that pass the filters. The others are drawn faintly.
   * @param {Colouring} colouring
   * @param {string[]} toggled
   */
  function drawPoints(points, rows, colouring, toggled) {
    const rowSet = new Set(rows);
    const matchingPoints = points.filter(({ row }) => rowSet.has(row));
    activePoints = matchingPoints.filter(
      ({ row }) => !toggled.includes(getCategoryKey(colouring.getCategory?.(row) ?? null)),
    );
    const radiusPx = Math.min(Math.max(120 / Math.sqrt(points.length), 2), 6);
    filteredOverlay.setPainter(
      activePoints.length < points.length
        ? createPointPainter(points, () => `${MISSING_COLOUR}40`, radiusPx)
        : null,
    );
    pointOverlay.setPainter(
      createPointPainter(activePoints, (row) => `${colouring.getColour(row)}e0`, radiusPx),
    );
    summary.textContent = formatCount(activePoints.length, "slide");
    renderIfChanged(legend, [activePoints], () => [
      createElement("h3", "eyebrow", "Colour by"),
      createSegmentedControl("Colour by", COLOUR_OPTIONS, store.state.colourBy, (colourBy) =>
        changeState({ colourBy }),
      ),
      createLegend(colouring, matchingPoints),
      createCaption(mapResource.value?.method ?? ""),
    ]);
  }
  const drawPointsOnChange = memoizeLast(drawPoints);

  /** @type {Painter} */
  function paintSelection(overlay, transform) {
    if (!selectedPoint) return;
    const ring = new Path2D();
    ring.arc(
      ...toScreenPoint(transform, selectedPoint.position),
      10 * overlay.pixelRatio,
      0,
      2 * Math.PI,
    );
    overlay.strokePath(ring, "#ffffff", "#111111");
  }

  function update() {
    const worklist = getWorklist();
    const map = mapResource.get(getStudyParameters());
    const { error } = mapResource;
    const isReady = Boolean(worklist && map);
    renderIfChanged(message, [isReady, error], () => {
      if (error) return createEmptyState("map", "There is no map", error.message);
      return isReady ? null : createLoadingState("Computing the map");
    });
    sidebar.hidden = !isReady;
    controls.hidden = !isReady;
    if (worklist) filterBar.update(worklist, "slides");
    const points = worklist && map ? getPoints(map.rows, worklist.rows) : [];
    openStage(points);
    if (worklist) {
      const { colourBy, toggled } = store.state;
      drawPointsOnChange(
        points,
        getFilteredRows(worklist),
        getColouring(worklist, colourBy),
        toggled,
      );
    }
    if (selectedPoint && !activePoints.includes(selectedPoint)) selectedPoint = null;
    renderIfChanged(preview, [selectedPoint], () => {
      selectionOverlay.setPainter(selectedPoint && ((...values) => paintSelection(...values)));
      if (selectedPoint) return createPreview(selectedPoint.row, worklist?.classes ?? []);
      return createElement(
        "p",
        "muted",
        "Each point is a slide, and similar slides are close. Point at one to preview it, and click to open it.",
      );
    });
    stage.drawOverlays();
  }

  /** @param {string} key */
  function handleKey(key) {
    if (key === "/") filterBar.focusSearch();
    else if (key in POINT_STEPS)
      selectPoint(
        activePoints[selectedPoint ? activePoints.indexOf(selectedPoint) + POINT_STEPS[key] : 0],
      );
    else if (key === "Enter" && selectedPoint) navigate(getSlideChanges(selectedPoint.row));
    else return stage.handleKey(key);
    return true;
  }

  return {
    element: createElement("div", "map-view", filterBar.element, stage.element, sidebar),
    update,
    handleKey,
    destroy: () => stage.destroy(),
  };
}
