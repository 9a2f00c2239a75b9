"""Whole projects on CUDA, through the `molpath` command and its worker processes."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch

from molpath_platform.engine.locks import lock_gpu
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")

SCORE_TOLERANCE = 0.02
NETWORK_OPTIONS = {
    "architecture": "small_cnn",
    "pretrained": False,
    "input_px": 32,
    "batch_size": 16,
    "epochs": 4,
}
CASCADE_OPTIONS = {"trees": 10, "min_nuclei": 10, "region_px": 224, "region_mpp": 0.5}
TILES = {"size_px": 112, "mpp": 0.5}
STUDIES = {
    "linear_probe": {},
    "attention_mil": {"options": {"epochs": 4, "hidden": 8}},
    "transformer_mil": {"options": {"epochs": 4, "hidden": 8, "layers": 1}},
    "multiscale_svm": {"options": {"clusters": 2}, "tiles": {"size_px": 128}, "encoder": "encoder"},
    "transfer_cnn": {"options": NETWORK_OPTIONS, "tiles": TILES},
    "gated_cnn": {"options": NETWORK_OPTIONS, "tiles": TILES, "gates": ["tumour"]},
    "response_cascade": {"options": NETWORK_OPTIONS | CASCADE_OPTIONS, "tiles": TILES},
    "morphometric_subtypes": {},
}


def build_project(directory, method):
    project = ProjectBuilder(directory, encoder="encoder", tiles=TILES, compute={"workers": 2})
    save_encoder(directory / "encoder")
    project.add_cohort("train", 24, "slides").add_cohort("new", 2, "slides", first_seed=100)
    project.add_study("kind", method=method, apply=["new"], folds=2, **STUDIES[method])
    if method == "morphometric_subtypes":
        project.config["studies"]["kind"] = {"method": method, "train": "train", "apply": "new"}
    if method in ("gated_cnn", "response_cascade"):
        polygon = {"type": "Polygon", "coordinates": [[[0, 0], [336, 0], [336, 336], [0, 336]]]}
        annotation = json.dumps({"geometry": polygon, "properties": {"name": "Tumor"}})
        (directory / "regions").mkdir()
        # A study is not validated on the patients that train its gate.
        cohort = "outlined" if method == "gated_cnn" else "train"
        if cohort not in project.tables:
            project.add_cohort(cohort, 12, "slides", first_seed=300)
        for patient_id in project.tables[cohort]:
            (directory / "regions" / f"{patient_id}.json").write_text(annotation)
        project.config["cohorts"][cohort]["annotations"] = "regions"
    if method == "gated_cnn":
        gate = {"kind": "tumour", "train": cohort, "size_px": 112, "folds": 2, "threshold": 0.01}
        project.config["gates"] = {"tumour": gate | {"options": NETWORK_OPTIONS}}
    return project


def predict_scores(project, export_directory, **environment):
    slide_directory = project.root / "new"
    arguments = ("predict", str(export_directory), str(slide_directory), "--json")
    rows = json.loads(project.run_cli(*arguments, env=os.environ | environment).stdout)
    return np.array([list(row["scores"].values()) for row in rows])


@pytest.mark.parametrize("method", STUDIES)
def test_model_trained_on_cuda_predicts_the_same_on_cpu(tmp_path, method):
    project = build_project(tmp_path / "project", method)
    assert project.run_pipeline_cli()["failed"] == []
    query = "SELECT count(DISTINCT patient_id) FROM patient_predictions WHERE cohort = 'new'"
    assert project.query_scalar(query) == 2
    export_directory = tmp_path / "export"
    project.run_cli("export", "model", "kind", str(export_directory))
    cuda_scores = predict_scores(project, export_directory)
    cpu_scores = predict_scores(project, export_directory, CUDA_VISIBLE_DEVICES="")
    print(f"largest score difference {np.abs(cuda_scores - cpu_scores).max():.1e}")
    assert len(cuda_scores) == 2
    np.testing.assert_allclose(cuda_scores, cpu_scores, atol=SCORE_TOLERANCE)


def test_run_waits_for_the_gpu_lock(tmp_path):
    project = ProjectBuilder(tmp_path, encoder="encoder", tiles=TILES)
    project.add_cohort("new", 1, "slides")
    save_encoder(tmp_path / "encoder")
    with lock_gpu():
        process = subprocess.Popen(project.build_command("run"), stderr=subprocess.PIPE, text=True)
        assert any("Waiting for the GPU" in line for line in process.stderr)
        assert process.poll() is None
    process.communicate()
    assert process.returncode == 0
    assert project.query_scalar("SELECT count(*) FROM embeddings") == 1
