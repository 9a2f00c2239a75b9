import assert from "node:assert/strict";
import { test } from "node:test";
import {
  formatUrl,
  getSlideChanges,
  parseState,
} from "../../../molpath_platform/viewer/frontend/core/url-state.js";

const defaults = parseState("");

test("the default state has no query", () => {
  assert.equal(formatUrl(defaults), "./");
});

test("a state survives its URL, whatever characters its ids have", () => {
  for (const text of ["a b", "50%2C & é#?", "<b>,:+=", "%3A"]) {
    const state = {
      ...defaults,
      ...getSlideChanges({ cohort: text, slide_id: text }),
      study: text,
      search: text,
      className: text,
      cohortFilter: "other",
      toggled: [`calls:${text}`, "rejected:background"],
      filters: ["wrong", "unsure"],
      sort: "-confidence",
      layers: { nuclei: 0, calls: 100 },
      viewport: [-10, 20, 0.25],
      tile: [0, 448],
    };
    assert.deepEqual(parseState(formatUrl(state)), state);
  }
});

test("no layers and tile number 0 differ from the defaults", () => {
  const state = { ...defaults, view: "slide", patient: "p", layers: {}, tileNumber: 0 };
  assert.deepEqual(parseState(formatUrl(state)), state);
});

test("cohort is a filter, unless it belongs to a slide", () => {
  assert.equal(parseState("?cohort=a").cohortFilter, "a");
  const { cohort, cohortFilter, view } = parseState("?cohort=a&slide=s");
  assert.deepEqual([cohort, cohortFilter, view], ["a", "", "slide"]);
});

test("malformed values give the defaults", () => {
  assert.deepEqual(parseState("?view=slide&at=1,2,0&tile=x,1"), defaults);
  assert.deepEqual(parseState("?layers=calls:900,nuclei").layers, { calls: 100, nuclei: 60 });
});
