"""The methods' own report sections, built from rows in memory."""

from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import cohen_kappa_score

from molpath_platform.config.display import Display
from molpath_platform.methods.base import EncodedTiles
from molpath_platform.methods.multiscale_svm.method import MultiscaleSvm
from molpath_platform.methods.response_cascade.method import ResponseCascade
from molpath_platform.methods.response_cascade.region_report import measure_region_accuracy
from molpath_platform.methods.response_cascade.report import _describe_statistic
from molpath_platform.nuclei.cooccurrence import REGION_FEATURE_NAMES
from molpath_platform.reports.figures.rendering import render_formats
from molpath_platform_tests.methods.mil_helpers import (
    build_grid,
    build_training_data,
    predict_slides,
)


def build_report(method, options, tables):
    """Build a `TargetReport` of the classes a and b over `tables`, whose maps are recorded."""
    declarations = {**method.tables, **method.patient_tables}

    def read_table(name):
        if name not in declarations:
            return pl.DataFrame(tables[name])
        return declarations[name].build_frame(tables.get(name, []))

    return Mock(
        title="Kind",
        classes=["a", "b"],
        class_titles={"a": "Alpha", "b": "Beta"},
        variant=None,
        options=options,
        has_slides=True,
        display=Display(),
        read_fit_table=read_table,
        read_prediction_table=read_table,
        render_slide_map=Mock(return_value=[("slide", b"")]),
    )


def simulate_slide(seed, b_tile_count):
    """Simulate 40 tiles, of which the first `b_tile_count` are of class b."""
    values = np.random.default_rng(seed).normal(size=(40, 5))
    values[:b_tile_count] += 6
    return EncodedTiles(values.astype(np.float32), build_grid(5, 8))


def test_mixed_tumour_map_shows_the_votes_that_made_it_mixed():
    method = MultiscaleSvm()
    options = method.Options(clusters=2, components=3, pair=["a", "b"])
    slides = [simulate_slide(index, 40 * (index % 2)) for index in range(16)]
    result = method.fit(build_training_data(slides), options)
    tables = {name: frame.to_dicts() for name, frame in result.tables.items()}
    for patient_id, b_tile_count in (("pure", 0), ("even", 16), ("uneven", 14)):
        slide = simulate_slide(99, b_tile_count)
        for name, rows in predict_slides(method, result.arrays, [slide], options).rows.items():
            key = {"cohort": "c", "patient_id": patient_id}
            tables.setdefault(name, []).extend(row | key for row in rows)
    report = build_report(method, options, tables)
    heterogeneity, clusters = method.build_report_sections(report)

    assert [heading for heading, _ in heterogeneity.galleries] == [
        "Mixed tumour even: 60% Alpha, 40% Beta",
        "Mixed tumour uneven: 65% Alpha, 35% Beta",
    ]
    squares = report.render_slide_map.call_args_list[0].args[2]
    assert squares["class_index"].to_list() == [1] * 16 + [0] * 24
    np.testing.assert_array_equal(squares.select("x", "y"), build_grid(5, 8))
    assert [row[1:3] for row in heterogeneity.tables[0].rows] == [["Alpha", 1], ["Mixed", 2]]
    reference = PCA().fit(np.vstack([slide.values for slide in slides]))
    np.testing.assert_allclose(
        clusters.figures["PCA variance"].data["cumulative_share"],
        reference.explained_variance_ratio_.cumsum(),
        atol=1e-5,
    )
    assert (
        b"Votes for Beta"
        in render_formats(heterogeneity.figures["votes c"], ["svg"], simulated=True)["svg"]
    )


def test_region_accuracy_interval_resamples_patients():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40)
    calls = np.where(rng.random(40) < 0.6, labels, rng.integers(3, size=40))
    patient_ids = np.arange(40).astype(str)
    single = measure_region_accuracy(labels, calls, patient_ids)
    repeated = measure_region_accuracy(
        *(values.repeat(16) for values in (labels, calls, patient_ids))
    )
    assert single["kappa"] == pytest.approx(cohen_kappa_score(labels, calls))
    assert single["ci_low"] < single["value"] == (labels == calls).mean() < single["ci_high"]
    assert repeated == pytest.approx(single | {"n_regions": 640})
    perfect = measure_region_accuracy(labels * 0, labels * 0, patient_ids)
    assert (perfect["value"], perfect["ci_low"], perfect["kappa"]) == (1, None, None)


REGION_ROW = {
    "cohort": "c",
    "patient_id": "p",
    "slide_id": "s",
    "x": 0,
    "y": 512,
    "grade_scores": [0.9, 0.1],
    "crossed_scores": [0.8, 0.2],
    "forest_scores": [0.3, 0.7],
}


@pytest.mark.parametrize(
    ("stage", "expected_scores"), [("cnn", []), ("svm", [[0.8, 0.2]]), ("forest", [[0.3, 0.7]])]
)
def test_decision_has_the_regions_of_the_stage_that_decided(stage, expected_scores):
    method = ResponseCascade()
    rows = {"cascade_routes": [{"stage": stage, "why": "why"}], "region_predictions": [REGION_ROW]}
    decision = method.explain_decision(method.Options(), rows)
    assert decision.uses_tile_scores == (stage == "cnn")
    assert [region.scores for region in decision.regions] == expected_scores
    assert all(region.side_um == 512 for region in decision.regions)
    assert method.explain_decision(method.Options(), {}) is None


@pytest.mark.parametrize(
    ("label", "region_rows", "expected_accuracies"),
    [("b", [REGION_ROW], ["0.00", "0.00", "1.00"]), (None, [REGION_ROW], []), ("b", [], [])],
)
def test_cascade_sections_of_an_imported_model(label, region_rows, expected_accuracies):
    method = ResponseCascade()
    key = {"cohort": "c", "patient_id": "p"}
    patients = pl.DataFrame(
        [key | {"split": "applied", "label": label, "predicted": "b"}],
        schema_overrides={"label": pl.String},
    )
    tables = {
        "patient_predictions": patients,
        "cascade_routes": [key | {"stage": "forest", "why": "why", "cnn_threshold": 1.0}],
        "region_predictions": region_rows,
    }
    routing, regions = method.build_report_sections(build_report(method, method.Options(), tables))
    assert "For 1 of 1 patients, no margin could select the CNN" in routing.text
    assert routing.tables[0].rows == [["c", "forest", "why", 1, *(["1 of 1"] if label else [])]]
    assert [row[3] for row in regions.tables[0].rows] == expected_accuracies
    assert len(regions.galleries) == len(region_rows)


def test_every_region_statistic_has_its_own_description():
    assert len(set(map(_describe_statistic, REGION_FEATURE_NAMES))) == 32
