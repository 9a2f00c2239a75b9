import assert from "node:assert/strict";
import { test } from "node:test";
import {
  createColourMap,
  packColour,
  SCORE_SCALE,
} from "../../../molpath_platform/viewer/frontend/core/colours.js";
import {
  formatNumber,
  formatPercent,
} from "../../../molpath_platform/viewer/frontend/core/format.js";
import { buildRegionEvidence } from "../../../molpath_platform/viewer/frontend/slide/evidence.js";

test("a probability is never rounded to certainty", () => {
  const texts = [0, 0.001, 0.5, 0.999, 1, null, NaN].map(formatPercent);
  assert.deepEqual(texts, ["0%", "<1%", "50%", ">99%", "100%", "–", "–"]);
});

test("a number keeps three digits and its whole part", () => {
  assert.deepEqual([0.00012345, -1.2345, 12345.6].map(formatNumber), [
    "0.000123",
    "-1.23",
    "12,346",
  ]);
});

test("a colour map clamps to its range, and leaves NaN transparent", () => {
  const getColour = createColourMap(SCORE_SCALE, [-3, 3]);
  assert.deepEqual([-9, Infinity, NaN].map(getColour), [
    packColour("#440154"),
    packColour("#fde725"),
    0,
  ]);
  assert.deepEqual(
    [...new Uint8Array(Uint32Array.of(packColour("#010203")).buffer)],
    [1, 2, 3, 255],
  );
});

test("regions are ranked by the call's probability, without the unscored ones", () => {
  const regions = [[0.4, 0.6], null, [0.9, 0.1], [0.2, 0.8], [0.6, 0.4]].map((scores) => ({
    x: 0,
    y: 0,
    extent_px: 8,
    scores,
  }));
  const slide = { decision: { regions }, classes: ["a", "b"], patient: { predicted: "b" } };
  const { supporting, opposing } = buildRegionEvidence(slide);
  assert.deepEqual(
    [supporting, opposing],
    [
      [3, 0],
      [2, 4],
    ],
  );
});
