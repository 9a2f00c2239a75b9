"""A run reads each tile once, although quality control and its consumers are separate steps."""

import shutil
from collections import Counter
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from molpath_platform import devices
from molpath_platform.api.run import run_project
from molpath_platform.assets.graph import build_analysis_steps
from molpath_platform.assets.project import load_project
from molpath_platform.demo.patients import simulate_breast_patient
from molpath_platform.encoders.spec import EncoderSpec
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.freshness import include_ancestors
from molpath_platform.engine.runner import Runner
from molpath_platform.errors import ConfigError
from molpath_platform.slides import patches
from molpath_platform.slides.tiles import TileReader
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.methods.helpers import SMALL_CNN_OPTIONS, add_demo_cohort

TILE_COUNT = 12


@pytest.fixture
def project(tmp_path, tiny_encoder):
    """Three slides without a study, so that a run only embeds them."""
    project = ProjectBuilder(tmp_path / "project", encoder="tiny", tiles={"size_px": 112})
    shutil.copytree(tiny_encoder, project.root / "tiny")
    return project.add_cohort("train", 3, "slides")


@pytest.fixture
def read_counts(monkeypatch):
    """Count the tiles that are read, and the batches that quality control measures."""
    counts = Counter()
    decode_tiles = TileReader._decode_tiles
    assess_batch = patches._assess_batch

    def count_tiles(reader, xy, order, **options):
        counts["tiles"] += len(order) if reader.size_px == 112 else 0
        return decode_tiles(reader, xy, order, **options)

    def count_batch(*arguments):
        counts["assessed"] += 1
        return assess_batch(*arguments)

    monkeypatch.setattr(TileReader, "_decode_tiles", count_tiles)
    monkeypatch.setattr(patches, "_assess_batch", count_batch)
    return counts


def test_tiles_are_read_once_and_a_new_encoder_repeats_no_quality_control(
    project, read_counts, tmp_path
):
    project.run_successfully()
    assert read_counts == {"tiles": 3 * TILE_COUNT, "assessed": 3}
    read_counts.clear()
    save_encoder(project.root / "tiny", seed=1)
    project.add_patient("train", "0003", 3)
    project.run_successfully()
    assert read_counts == {"tiles": 4 * TILE_COUNT, "assessed": 1}
    fresh_project = project.copy_inputs(tmp_path / "fresh")
    fresh_project.run_successfully()
    query = "SELECT slide_id, content, file FROM embeddings ORDER BY ALL"
    assert project.query_rows(query) == fresh_project.query_rows(query)


def test_failing_encoder_fails_only_its_own_step(project, monkeypatch):
    monkeypatch.setattr(EncoderSpec, "load_network", Mock(side_effect=ConfigError("broken")))
    save_encoder(project.root / "tiny", seed=2)  # No earlier test has left it loaded.
    result = project.run()
    assert result.errors == {"tiles/112px_0p5mpp_macenko/tiny/embeddings[train]": "broken"}
    assert project.query_scalar("SELECT sum(kept) FROM slide_quality") == 3 * TILE_COUNT


@pytest.mark.slow
def test_gates_encoders_and_stores_leave_no_job_to_run_alone(tmp_path, tiny_encoder, monkeypatch):
    project = ProjectBuilder(tmp_path, encoder=str(tiny_encoder), tiles={"size_px": 112})
    add_demo_cohort(project, "train", simulate_breast_patient, range(2))
    add_demo_cohort(project, "annotated", simulate_breast_patient, range(100, 108))
    project.config["cohorts"]["annotated"]["annotations"] = "annotated/regions"
    options = SMALL_CNN_OPTIONS | {"epochs": 1}
    gate = {"kind": "tumour", "train": "annotated", "size_px": 112, "folds": 2, "threshold": 0.001}
    project.config["gates"] = {"tumour": gate | {"options": options}}
    study = {"target": "subtype", "gates": ["tumour"]}
    project.add_study("normalized", **study)
    project.add_study("raw", **study, tiles={"stain": "none"})
    project.add_study("cnn", **study, method="gated_cnn", options=options)
    lone_step_ids = []
    run_jobs = StepContext._run_jobs

    def record_step(context, *arguments):
        lone_step_ids.append(context.step.id)
        return run_jobs(context, *arguments)

    monkeypatch.setattr(StepContext, "_run_jobs", record_step)
    loaded_project = load_project(project.save().root)
    steps = {step.id: step for step in build_analysis_steps(loaded_project)}
    input_ids = [key for key in steps if key.endswith(("embeddings[train]", "tile_store[train]"))]
    assert len(input_ids) == 3
    with Runner(loaded_project, steps) as runner:
        runner.selected_ids = include_ancestors(steps, input_ids)
        for step in steps.values():
            if step.id in runner.selected_ids:
                runner.execute_step(step)
    assert [key for key in lone_step_ids if key.endswith("[train]")] == ["slides[train]"]
    for step_id in input_ids:
        assert len(loaded_project.store.get_record(step_id).files) >= 2


@pytest.mark.slow
def test_worker_processes_feed_a_server_process(project, tmp_path, monkeypatch):
    """Without a GPU, the CPU stands in for one."""
    reference_project = project.copy_inputs(tmp_path / "reference")
    reference_project.run_successfully()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(
        devices, "list_accelerators", Mock(return_value=[devices.get_default_device()])
    )
    assert run_project(project.save().root).errors == {}
    query = "SELECT mean FROM embeddings ORDER BY slide_id"
    np.testing.assert_allclose(
        project.query_rows(query), reference_project.query_rows(query), rtol=0.01, atol=1e-3
    )
    assert not [
        child for child in psutil.Process().children() if "spawn_main" in str(child.cmdline())
    ]
