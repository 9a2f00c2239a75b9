"""Tests of `molpath run --estimate`. `benchmarks/estimate.py` checks its times."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from molpath_platform.api.estimation.costs import TIMING_BUDGET_S, Cost, Measurement, grow_sample
from molpath_platform.api.estimation.sample_workers import TileGrid
from molpath_platform.cli.app import molpath
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue


@pytest.mark.parametrize("unit_s", [1e-6, 0.002, 1.0])
def test_linear_cost_is_recovered_from_a_bounded_sample(unit_s):
    sizes = []

    def measure(size):
        sizes.append(size)
        return Measurement(size, Cost(2 + unit_s * size, 0, 500 + 7 * size))

    cost = grow_sample(measure, measure(8), 8, 20_000).predict_cost(1e6)
    assert (cost.cpu_s, cost.disk_bytes) == pytest.approx((2 + unit_s * 1e6, 500 + 7e6))
    assert max(sizes) * unit_s <= max(5 * TIMING_BUDGET_S, 24 * unit_s)


def test_block_of_tiles_is_square_and_avoids_gaps():
    rows, columns = np.nonzero(np.ones((20, 60)))
    xy = np.column_stack([columns, rows])[(columns < 20) | (columns % 3 == 0)] * 100
    block = TileGrid(xy, 100, None).select_block(49)
    assert np.ptp(block, axis=0).tolist() == [600, 600]


def test_fresh_project_is_estimated_without_results(tmp_path, tiny_encoder):
    project = ProjectBuilder(tmp_path, encoder=str(tiny_encoder), tiles={"size_px": 56})
    project.add_cohort("train", 12, "slides").add_study("kind", folds=2)
    project.add_cohort("features", 20).add_study("other", train=["features"])
    write_pyramid(tmp_path / "train" / "0000.svs", draw_test_tissue(0, (896, 672)), 0.5)
    arguments = ["run", "--estimate", "--project", str(project.save().root)]

    def estimate_run(*options):
        result = CliRunner().invoke(molpath, [*arguments, "--json", *options])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout.splitlines()[-1])["estimate"]

    estimate = estimate_run()
    assert estimate["notes"] == []
    stages = {step_id: stage for stage in estimate["stages"] for step_id in stage["step_ids"]}
    # Eleven slides have 8 by 6 tiles, and one has four times as many.
    assert stages["studies/kind/predictions[train]"]["tile_count"] == pytest.approx(720, rel=0.3)
    assert stages["features/embeddings[features]"]["slide_count"] == 20
    assert stages["studies/kind/model"]["disk_bytes"] > 0
    state = tmp_path / ".molpath"
    assert not any((state / name).exists() for name in ("records", "tables", "models"))
    assert not (state / "cache" / "patches").exists()
    assert not (tmp_path / "warehouse.duckdb").exists()

    project.run_successfully(studies=["other"])
    project.add_patient("features", "new", 99)
    estimate = estimate_run("--study", "other")
    assert (estimate["stages"][0]["slide_count"], estimate["notes"]) == (1, [])
    assert estimate["stages"][1]["step_ids"] == ["studies/other/model"]
