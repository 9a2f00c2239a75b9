import assert from "node:assert/strict";
import { test } from "node:test";
import {
  filterRows,
  getSlideKey,
  groupRows,
  includeCase,
  sortRows,
} from "../../../molpath_platform/viewer/frontend/worklist/rows.js";

function createRow(slideId, fields) {
  return {
    cohort: "a",
    slide_id: slideId,
    patient_id: slideId,
    status: "ok",
    in_study: true,
    label: null,
    ...fields,
  };
}

const rows = [
  createRow("S10", { is_wrong: true, is_unsure: true, label: "9", site: "Zürich" }),
  createRow("S9", { is_wrong: true, label: "-1.5" }),
  createRow("S2", { patient_id: "P", status: "set_aside" }),
  createRow("S3", { patient_id: "P", label: "10" }),
  createRow("S4", { patient_id: null, is_unfamiliar: true }),
  createRow("S5", { patient_id: null }),
  createRow("S6", { cohort: "b", patient_id: "P", in_study: false }),
];
const listIds = (selectedRows) => selectedRows.map((row) => row.slide_id).join(" ");

function selectIds(selection) {
  const defaults = { cohortFilter: "", search: "", filters: [] };
  return listIds(filterRows(rows, { ...defaults, ...selection }, new Set([getSlideKey(rows[1])])));
}

test("filters narrow each other, within the study's cohorts", () => {
  assert.equal(selectIds({}), "S10 S9 S2 S3 S4 S5");
  assert.equal(selectIds({ cohortFilter: "b" }), "S6");
  assert.equal(selectIds({ filters: ["wrong", "unsure"] }), "S10");
  assert.equal(selectIds({ filters: ["unfamiliar"] }), "S4");
  assert.equal(selectIds({ filters: ["set_aside"] }), "S2");
  assert.equal(selectIds({ filters: ["reviewed"] }), "S9");
});

test("the search ignores case and accents, and is not a pattern", () => {
  assert.equal(selectIds({ search: " zurich s1" }), "S10");
  assert.equal(selectIds({ search: "s.*" }), "");
  assert.equal(selectIds({ search: "null" }), "");
});

test("a patient is one row in each cohort, which opens a usable slide", () => {
  const patients = groupRows(rows, "patients");
  assert.equal(listIds(patients), "S10 S9 S3 S4 S5 S6");
  assert.equal(patients[2].slide_count, 2);
});

test("ids and numeric labels sort by value, with missing values last", () => {
  assert.equal(listIds(sortRows(rows, "slide_id", "classes")), "S2 S3 S4 S5 S6 S9 S10");
  assert.equal(listIds(sortRows(rows, "label", "number")), "S9 S10 S3 S2 S4 S5 S6");
  assert.equal(listIds(sortRows(rows, "-label", "number")), "S3 S10 S9 S2 S4 S5 S6");
});

test("the open slide keeps its position when it no longer passes the filters", () => {
  const cases = includeCase({ rows }, [rows[0], rows[4]], rows[2], { unit: "slides", sort: "" });
  assert.deepEqual([listIds(cases.rows), cases.index], ["S10 S2 S4", 1]);
});
