"""`response_cascade`: routing, the stored forest, and a study from slides."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier

from molpath_platform.assets.project import load_project
from molpath_platform.demo.patients import simulate_biopsy_patient
from molpath_platform.errors import ConfigError
from molpath_platform.methods.base import EncodedTiles
from molpath_platform.methods.common.forest import compute_vote_fractions, fit_forest
from molpath_platform.methods.response_cascade import fit
from molpath_platform.methods.response_cascade.options import ResponseCascadeOptions
from molpath_platform.methods.response_cascade.routing import (
    find_majority_grade,
    fit_margin_threshold,
    is_cnn_preferred,
    select_route,
)
from molpath_platform_tests.helpers.commands import predict_rows
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.methods.helpers import SMALL_CNN_OPTIONS, add_demo_cohort
from molpath_platform_tests.methods.mil_helpers import build_training_data, simulate_noise_slide


@pytest.mark.parametrize(
    ("margin", "has_nuclei", "known_subtype", "svm_subtype", "svm_score", "stage", "reason"),
    [
        (0.31, True, "a", "a", 0.9, "cnn", "passed"),
        (0.31, True, "a", "b", 0.1, "cnn", "passed"),
        (0.31, False, None, None, 0, "cnn", "passed"),
        (0.30, False, "a", None, 0, "cnn", "too few nuclei"),
        (0.10, False, None, None, 0, "cnn", "too few nuclei"),
        (0.30, True, "a", "a", 0.5, "svm", "subtype right"),
        (0.10, True, "a", "a", 0.49, "forest", "score was low"),
        (0.10, True, "a", "b", 0.9, "forest", "subtype wrong"),
        (0.10, True, "a", None, 0.9, "forest", "subtype wrong"),
        (0.10, True, None, "a", 0.9, "forest", "no known subtype"),
        (0.10, True, None, None, 0.9, "forest", "no known subtype"),
    ],
)
def test_select_route(margin, has_nuclei, known_subtype, svm_subtype, svm_score, stage, reason):
    route = select_route(
        margin=margin,
        threshold=0.3,
        has_nuclei=has_nuclei,
        known_subtype=known_subtype,
        svm_subtype=svm_subtype,
        svm_score=svm_score,
        min_svm_score=0.5,
    )
    assert route.stage == stage
    assert reason in route.reason


@pytest.mark.parametrize(
    ("outcomes", "min_precision", "expected_count"),
    [
        # Without an error, n patients have the lower bound 0.05 ** (1 / n).
        ("1" * 58, 0.95, 0),
        ("1" * 59, 0.95, 59),
        ("1" * 59 + "01", 0.95, 59),
        ("11110", 0.5, 0),
        ("11111000", 0.5, 5),
        ("111111010000", 0.5, 8),
        ("0000", 0.01, 0),
    ],
)
def test_margin_threshold_uses_lower_bound(outcomes, min_precision, expected_count):
    margins = np.linspace(0.9, 0.1, len(outcomes))
    threshold = fit_margin_threshold(margins, np.array(list(outcomes)) == "1", min_precision)
    assert (margins > threshold).sum() == expected_count


def test_unproven_cnn_decides_only_if_it_is_precise_and_better_than_nuclei():
    grades = np.arange(6) % 2
    correct_scores = np.eye(2)[grades]
    flat_scores = np.full((6, 2), 0.5)
    scores_with_error = np.vstack([correct_scores[:5], [1, 0]])
    assert is_cnn_preferred(correct_scores, flat_scores, grades, 0.95)
    assert not is_cnn_preferred(scores_with_error, flat_scores, grades, 0.95)
    assert not is_cnn_preferred((correct_scores + flat_scores) / 2, correct_scores, grades, 0.95)


def test_margin_threshold_does_not_split_equal_margins():
    assert fit_margin_threshold(np.full(20, 0.9), np.arange(20) < 10, 0.5) == 1


@pytest.mark.parametrize("validation_count", [20, 100, 1000])
@pytest.mark.parametrize("slope", [1, 6])
def test_margin_threshold_keeps_its_promise_on_new_patients(validation_count, slope):
    rng = np.random.default_rng(0)
    grid = np.linspace(0, 1, 1001)
    true_precisions = []
    for _ in range(200):
        margins = rng.random(validation_count)
        is_correct = rng.random(validation_count) < expit(slope * margins)
        threshold = fit_margin_threshold(margins, is_correct, 0.95)
        if threshold < 1:
            true_precisions.append(expit(slope * grid[grid > threshold]).mean())
    assert np.sum(np.array(true_precisions) < 0.95) / 200 <= 0.08
    if (validation_count, slope) == (1000, 6):
        assert len(true_precisions) >= 190


def test_majority_vote_breaks_ties_by_mean_probability():
    assert find_majority_grade(np.array([[1, 0, 0], [0.4, 0.6, 0], [0.4, 0.6, 0]])) == 1
    assert find_majority_grade(np.array([[0.5, 0.1, 0.4], [0.1, 0.5, 0.4], [0, 0.1, 0.9]])) == 2


def test_stored_forest_matches_scikit_learn():
    rng = np.random.default_rng(0)
    train_features, test_features = np.split(rng.normal(size=(200, 12)).astype(np.float32), [120])
    labels = rng.integers(3, size=120)
    reference = RandomForestClassifier(25, random_state=4).fit(train_features, labels)
    forest = fit_forest(train_features, labels, tree_count=25, seed=4)
    np.testing.assert_allclose(
        compute_vote_fractions(forest.arrays, test_features, 3),
        reference.predict_proba(test_features),
    )


def test_study_requires_annotations_or_tumour_gate(tmp_path):
    (tmp_path / "molpath.yaml").write_text(
        "cohorts: {a: {slides: a}}\nstudies: {s: {method: response_cascade, target: t, train: a}}"
    )
    with pytest.raises(ConfigError, match="`annotations`, or list a tumour gate"):
        load_project(tmp_path)


def generate_pcr_patient(seed, rng):
    morphology, row = simulate_biopsy_patient(seed, rng)
    return morphology, row | {"pcr": "yes" if seed % 4 >= 2 else "no"}


def test_study_with_cancer_labels_from_gate(tmp_path):
    project = ProjectBuilder(tmp_path / "project")
    add_demo_cohort(project, "train", generate_pcr_patient, range(0, 72, 3))
    add_demo_cohort(project, "annotated", generate_pcr_patient, range(100, 108))
    project.config["cohorts"]["annotated"]["annotations"] = "annotated/regions"
    cnn_options = SMALL_CNN_OPTIONS | {"epochs": 6}
    project.config["gates"] = {
        "tumour": {
            "kind": "tumour",
            "train": "annotated",
            "size_px": 128,
            "folds": 2,
            "threshold": 0.5,
            "options": cnn_options | {"learning_rate": 3e-3},
        }
    }
    options = cnn_options | {
        "subtype": "receptors",
        "learning_rate": 0.03,
        "trees": 30,
        "min_nuclei": 20,
        "region_px": 384,
        "region_mpp": 0.5,
    }
    settings = {
        "method": "response_cascade",
        "target": "pcr",
        "gates": ["tumour"],
        "folds": 2,
        "tiles": {"size_px": 192, "mpp": 0.5},
    }
    project.add_study("pcr", **settings, options=options).run_successfully()

    assert project.query_scalar("SELECT count(*) FROM patches WHERE rejected = 'gate'") == 0
    prediction_counts = dict(
        project.query_rows("SELECT variant, count(*) FROM patient_predictions GROUP BY ALL")
    )
    part_names = {"cnn", "svm", "forest", "vote", "svm_grade_only", "forest_grade_only"}
    assert prediction_counts.keys() == {None, *part_names}
    assert (
        prediction_counts[None] == project.query_scalar("SELECT count(*) FROM cascade_routes") == 24
    )
    matches_selected_stage = project.query_scalar("""
        SELECT bool_and(main.predicted = part.predicted) FROM cascade_routes AS r
        JOIN patient_predictions AS main ON main.patient_id = r.patient_id AND main.variant IS NULL
        JOIN patient_predictions AS part ON part.patient_id = r.patient_id AND part.variant = stage
    """)
    assert matches_selected_stage
    kappa_count = project.query_scalar(
        "SELECT count(*) FROM metrics WHERE metric = 'kappa' AND level = 'patient' AND fold IS NULL"
    )
    assert kappa_count == 7
    assert project.query_scalar("SELECT count(*) FROM feature_importance WHERE fold IS NULL") == 960
    report = (project.root / "reports" / "pcr.html").read_text()
    assert "t-SNE" in report
    assert "Accuracy by region" in report
    # So few validation patients support no threshold, so the CNN decides for all or for none.
    thresholds = [row[0] for row in project.query_rows("SELECT cnn_threshold FROM cascade_routes")]
    assert set(thresholds) <= {0, 1}
    notice = f"For {thresholds.count(1)} of 24 patients, no margin could select the CNN"
    assert (notice in report) == (1 in thresholds)

    # `molpath predict` reproduces the stored route and confidence.
    ((patient_id, subtype, stage, confidence),) = project.query_rows("""
        SELECT patient_id, known_subtype, stage, confidence
        FROM cascade_routes JOIN stg_calls USING (patient_id)
        WHERE known_subtype IS NOT NULL ORDER BY stage DESC LIMIT 1
    """)
    slide_path = project.root / "train" / "slides" / f"{patient_id}.svs"
    row = predict_rows(project.root, "pcr", [slide_path], patient_values={"subtype": subtype})[0]
    assert row["stage"] == stage
    assert row["confidence"] == pytest.approx(confidence)

    # A second study reuses the cached nuclei, and fails if no region reaches `min_nuclei`.
    cache_files = sorted(project.root.glob(".molpath/cache/nuclei/*/*"))
    project.add_study("second", **settings, options=options | {"min_nuclei": 9999})
    summary = project.run()
    assert "Too few regions" in summary.errors["studies/second/model"]
    assert not summary.slides_processed
    assert sorted(project.root.glob(".molpath/cache/nuclei/*/*")) == cache_files


@pytest.mark.parametrize(("nuclei_confidence", "expected_threshold"), [(0.6, 0), (0.99, 1)])
def test_faultless_cnn_is_compared_and_calibrated_on_the_right_scale(
    monkeypatch, nuclei_confidence, expected_threshold
):
    """The CNN gives the true grade a probability of 0.9, on too few patients for a threshold."""

    def compute_log_probabilities(patient_or_bag, confidence):
        is_true_grade = np.arange(2) == grade_by_object[patient_or_bag]
        return np.log(np.where(is_true_grade, confidence, 1 - confidence))

    def encode_slide(models, bag):
        return [
            EncodedTiles(np.r_[compute_log_probabilities(bag, 0.9), -20][None], np.zeros((1, 2)))
        ]

    def predict_cascade(arrays, patient, tiles, options):
        return Mock(patient=compute_log_probabilities(patient, nuclei_confidence))

    training = build_training_data([simulate_noise_slide(0)] * 16)
    patients = [
        replace(patient, slides=[replace(patient.slides[0], biopsy=Mock())])
        for patient in training.patients
    ]
    grade_by_object = {
        key: index % 2
        for index, patient in enumerate(patients)
        for key in (patient, *patient.slides)
    }
    for name in ("_build_tile_set", "select_cancer_regions"):
        monkeypatch.setattr(fit, name, Mock(return_value=[]))
    models = Mock(arrays={}, summary_row={}, feature_importances={})
    for name in ("train_with_restarts", "fit_region_models"):
        monkeypatch.setattr(fit, name, Mock(return_value=models))
    monkeypatch.setattr(fit, "predict_cascade", predict_cascade)
    result = fit.fit_cascade(
        Mock(encode_slide=encode_slide),
        replace(training, patients=patients),
        ResponseCascadeOptions(),
    )
    assert result.tables["cascade_fits"]["cnn_threshold"].item() == expected_threshold
    confidences = np.exp(result.held_out[training.splits[0][1]]).max(axis=1)
    np.testing.assert_allclose(confidences, max(0.9, nuclei_confidence), atol=1e-3)
