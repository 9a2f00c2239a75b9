"""`gated_cnn`, and the tissue and tumour gates."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from molpath_platform.assets import input_loaders
from molpath_platform.demo.patients import simulate_breast_patient
from molpath_platform.methods.base import Patient
from molpath_platform.methods.gated_cnn import GatedCnn
from molpath_platform.slides.tissue_gate import compute_tissue_probabilities, serialize_tissue_gate
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.methods.helpers import SMALL_CNN_OPTIONS, add_demo_cohort
from molpath_platform_tests.slides.images import load_rgb, tile_image


def test_training_slides_respect_max_slides_and_only_all_wild_type():
    method = GatedCnn()
    options = GatedCnn.Options(only_all_wild_type=True)
    carrier = Patient("p", ("a", "b", "c"))
    non_carrier = replace(carrier, is_all_wild_type=True)
    assert method.select_training_slides(carrier, "mutant", options) == ("a", "b")
    assert method.select_training_slides(carrier, "wild_type", options) == ()
    assert method.select_training_slides(non_carrier, "wild_type", options) == ("a", "b")


@pytest.fixture
def mutation_project(tmp_path):
    """Build a project in which the mutation affects only the nuclei in tumour regions."""
    project = ProjectBuilder(tmp_path)
    add_demo_cohort(project, "train", simulate_breast_patient, range(48))
    add_demo_cohort(project, "annotated", simulate_breast_patient, range(100, 110))
    project.config["cohorts"]["annotated"]["annotations"] = "annotated/regions"
    project.config["gates"] = {
        "tumour": {
            "kind": "tumour",
            "train": "annotated",
            "size_px": 112,
            "folds": 2,
            "threshold": 0.7,
            "options": SMALL_CNN_OPTIONS | {"learning_rate": 3e-3},
        }
    }
    return project.add_study(
        "genes",
        method="gated_cnn",
        target=["tp53", "subtype"],
        gates=["tumour"],
        tiles={"size_px": 112},
        options=SMALL_CNN_OPTIONS | {"input_px": 56, "epochs": 8},
    )


@pytest.mark.slow
def test_mutation_planted_in_tumour_is_recovered(mutation_project, tiny_encoder, monkeypatch):
    project = mutation_project
    stream_spy = Mock(wraps=input_loaders.stream_tile_pixels)
    monkeypatch.setattr(input_loaders, input_loaders.stream_tile_pixels.__name__, stream_spy)
    benign_rgb = np.asarray(
        Image.open(require_data_file("artefacts/histolab/very-low-nuclei-score-level0.jpg"))
    )
    Image.fromarray(benign_rgb).save(project.root / "train/slides/benign.png")
    project.config["cohorts"]["train"]["mpp"] = 0.5
    project.add_study(
        "probe",
        target="tp53",
        gates=["tumour"],
        tiles={"size_px": 224},
        encoder=str(tiny_encoder),
        where="patient_id < 'P3'",
    )
    project.run_successfully()

    assert project.query_scalar("SELECT auc FROM gates") > 0.85
    tp53_auc = project.query_scalar(
        "SELECT auc FROM leaderboard WHERE study = 'genes' AND target = 'tp53'"
    )
    assert tp53_auc > 0.8
    streamed_paths = [call.args[-1]["path"] for call in stream_spy.call_args_list]
    assert len(streamed_paths) == len(set(streamed_paths)) == 48, "one read serves all targets"
    assert "No tile passed the gates" in project.query_scalar(
        "SELECT reason FROM slide_quality WHERE slide_id = 'benign' AND tiling LIKE '112%gated%'"
    )
    assert (
        project.query_scalar("SELECT count(*) FROM slide_predictions WHERE slide_id = 'benign'")
        == 0
    )
    all_scored_tiles_passed = project.query_scalar("""
        SELECT bool_and(passed)
        FROM tile_predictions JOIN gate_scores USING (cohort, slide_id, x, y)
        WHERE study = 'genes'
    """)
    assert all_scored_tiles_passed
    rejected_fraction = project.query_scalar(
        "SELECT sum(gate) / sum(gate + kept) FROM slide_quality WHERE tiling LIKE '224%gated%'"
    )
    assert 0.2 < rejected_fraction < 0.7
    assert project.run_successfully().materialized == []


def test_each_preparation_gets_separate_model(slide_project):
    project = slide_project
    project.config["survival"] = {}
    csv_lines = ["slide,patient,preparation"]
    for index, patient_id in enumerate(list(project.tables["train"])):
        frozen_slide_id = f"f{patient_id}"
        project.add_patient("train", frozen_slide_id, 400 + index)
        del project.tables["train"][frozen_slide_id]
        csv_lines.append(f"{patient_id},{patient_id},FFPE")
        csv_lines.append(f"{frozen_slide_id},{patient_id},frozen")
    (project.root / "slides.csv").write_text("\n".join(csv_lines))
    project.config["cohorts"]["train"]["slide_table"] = "slides.csv"
    project.add_study(
        "kind",
        method="gated_cnn",
        apply=["new"],
        tiles={"size_px": 112},
        options=SMALL_CNN_OPTIONS | {"epochs": 1},
    )
    project.run_successfully()

    slide_counts = project.query_rows("""
        SELECT variant, preparation, count(*)
        FROM slide_predictions JOIN slides USING (cohort, slide_id) GROUP BY ALL ORDER BY 3, 1
    """)
    assert slide_counts == [(None, None, 2), ("frozen", "frozen", 12), (None, "ffpe", 12)]
    is_paired = project.query_scalar("""
        SELECT paired FROM comparisons
        WHERE variant_a = 'frozen' AND cohort_b = 'train' AND test = 'venkatraman' AND class = 'b'
    """)
    assert is_paired
    assert "all tissue was used" in (project.root / "reports" / "kind.html").read_text()


@pytest.mark.slow
def test_tumour_gate_on_real_tiles(tmp_path):
    cohort = {
        "labelled_tiles": str(require_data_file("tiles")),
        "mpp": 0.495,
        "slide_table": str(require_data_file("tiles/labels.csv")),
        "patient_column": "source_slide",
    }
    gate = {
        "kind": "tumour",
        "train": "crc",
        "size_px": 150,
        "mpp": 0.495,
        "options": {"architecture": "resnet18", "input_px": 96, "epochs": 4},
    }
    project = ProjectBuilder(tmp_path, cohorts={"crc": cohort}, gates={"tumour": gate})
    project.run_successfully()
    ((source_count, auc, sensitivity, specificity),) = project.query_rows(
        "SELECT n_sources, auc, sensitivity, specificity FROM gates"
    )
    print(f"\ntumour gate: AUC {auc:.3f}; at 0.9, {sensitivity=} and {specificity=}")
    assert source_count == 10
    assert auc >= 0.95


@pytest.mark.slow
def test_builtin_tissue_gate_on_real_artefacts(tmp_path):
    """Classes are model-labelled from the file names. No image trained the mask network."""
    keywords_by_class = {
        False: ("no-tissue", "white", "blurred", "very-low-nuclei-score-red"),
        True: ("level0", "sharp", "lung", "template"),
    }
    model_path = tmp_path / "gate.safetensors"
    model_path.write_bytes(serialize_tissue_gate())
    labels = []
    scores = []
    for path in sorted(require_data_file("artefacts").glob("*/*.jpg")):
        for is_tissue, keywords in keywords_by_class.items():
            if any(keyword in path.name for keyword in keywords):
                patches = tile_image(tmp_path, load_rgb(path), size_px=128, min_tissue=0.25)
                labels += [is_tissue] * len(patches.xy)
                scores += compute_tissue_probabilities(
                    model_path, patches.reason, patches.tissue, patches.sharpness
                ).tolist()
    labels = np.array(labels)
    has_passed = np.array(scores) > 0.5
    auc = roc_auc_score(labels, scores)
    print(
        f"\n{len(labels)} tiles: AUC {auc}", has_passed[labels].mean(), has_passed[~labels].mean()
    )
    assert auc > 0.97
    assert has_passed[labels].mean() > 0.95
    assert has_passed[~labels].mean() < 0.1
