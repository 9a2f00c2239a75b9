import assert from "node:assert/strict";
import { test } from "node:test";
import {
  computeScaleBar,
  computeTileOpacities,
  findTile,
  listCells,
  rasterizeTiles,
} from "../../../molpath_platform/viewer/frontend/stage/geometry.js";

function createRandom(seed) {
  let state = seed;
  return () => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647;
  };
}

test("each pixel has the colour of the tile under its centre, at any pan and zoom", () => {
  const random = createRandom(1);
  const cells = Array.from({ length: 64 }, (_, index) => index).filter(() => random() < 0.7);
  const grid = {
    count: cells.length,
    extent_px: 449,
    x: Int32Array.from(cells, (cell) => 1100 + (cell % 8) * 449),
    y: Int32Array.from(cells, (cell) => 700 + Math.floor(cell / 8) * 449),
  };
  const colours = Uint32Array.from(cells, (_, index) => index + 1);
  for (let trial = 0; trial < 50; trial++) {
    const transform = {
      left: random() * 3000,
      top: random() * 3000,
      scale: 0.003 + random() * 0.03,
    };
    const raster = { pixels: new Uint32Array(40 * 30), width: 40, height: 30 };
    rasterizeTiles(raster, transform, grid, colours);
    const expected = raster.pixels.map((_, offset) => {
      const x = transform.left + ((offset % 40) + 0.5) / transform.scale;
      const y = transform.top + (Math.floor(offset / 40) + 0.5) / transform.scale;
      return findTile(grid, [x, y]) + 1;
    });
    assert.deepEqual(raster.pixels, expected);
  }
});

test("a tile that is smaller than a pixel stays visible", () => {
  const raster = { pixels: new Uint32Array(4), width: 2, height: 2 };
  const grid = { extent_px: 10, x: [1000], y: [0] };
  rasterizeTiles(raster, { left: 0, top: 0, scale: 0.001 }, grid, Uint32Array.of(7));
  assert.deepEqual([...raster.pixels], [0, 7, 0, 0]);
});

test("only large tiles are framed, and full opacity stays full", () => {
  assert.deepEqual(computeTileOpacities(0.4, 20), { frame: 0.4, interior: 0.4 });
  assert.deepEqual(computeTileOpacities(1, 500), { frame: 1, interior: 1 });
  const { frame, interior } = computeTileOpacities(0.4, 500);
  assert.ok(frame > 0.8 && interior < 0.15);
});

test("the scale bar has a round length in the right unit", () => {
  assert.deepEqual(computeScaleBar(1, 0.25, 110), { widthPx: 80, label: "20 µm" });
  assert.deepEqual(computeScaleBar(0.01, 0.5, 110), { widthPx: 100, label: "5 mm" });
  assert.deepEqual(computeScaleBar(4, 0.25, 10), { widthPx: 8, label: "0.5 µm" });
  assert.deepEqual(computeScaleBar(0.5, null, 110), { widthPx: 100, label: "200 px" });
});

test("cells cover a box, and none has negative coordinates", () => {
  assert.deepEqual(listCells([-50, 150, 101, 200], 100), [
    [0, 100, 100, 200],
    [100, 100, 200, 200],
  ]);
});
