"""The choice of the slides to show, and the agreement of their colours with the call."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.reports.evaluation_set import list_plotted_classes
from molpath_platform.reports.slide_cases import select_case_patients
from molpath_platform.reports.tile_evidence import build_class_scale, build_number_scale

CLASSES = ["mutant", "wild_type"]
PROBABILITIES = st.floats(0.01, 0.99)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (CLASSES, "mutant"),
        (["no", "yes"], "yes"),
        (["Basal", "other"], "Basal"),
        (["MSI", "non-MSI"], "MSI"),
    ],
)
def test_positive_class_is_not_an_absence(classes, expected):
    assert [classes[index] for index in list_plotted_classes(classes)] == [expected]


@given(score=PROBABILITIES, threshold=PROBABILITIES)
def test_tile_with_the_patients_score_has_the_colour_of_the_call(score, threshold):
    call = CLASSES[score < threshold]
    patient = {
        "predicted": call,
        "scores": [score, 1 - score],
        "thresholds": [threshold, 1 - threshold],
    }
    scale = build_class_scale(patient, CLASSES, CLASSES, 0)
    assert scale.statement.startswith(f"Called {call}")
    assert scale.direction * (score - scale.anchors[1]) >= 0
    assert scale.bar.labels[2 if scale.direction > 0 else 0].endswith(call)


def test_threshold_is_not_cited_for_a_call_that_it_did_not_make():
    patient = {"predicted": "wild_type", "scores": [0.6, 0.4], "thresholds": [0.2, 0.8]}
    assert "threshold" not in build_class_scale(patient, CLASSES, CLASSES, 0).statement


def test_slides_of_a_number_share_one_scale():
    values = np.array([-1.0, 0, 0.5, 3])
    low, high = (build_number_scale(value, values, "risk") for value in (-1, 3))
    assert low.anchors == high.anchors
    assert (low.direction, high.direction) == (-1, 1)


def select_cases(labels):
    scores = [0.9, 0.7, 0.1, 0.4, 0.8, 0.05]
    patients = pl.DataFrame(
        {
            "cohort": "train",
            "patient_id": list("abcdef"),
            "label": pl.Series(labels, dtype=pl.String),
            "predicted": [CLASSES[score < 0.5] for score in scores],
            "scores": [[score, 1 - score] for score in scores],
            "thresholds": [[0.5, 0.5]] * 6,
        }
    )
    cases = select_case_patients(patients, "classes", CLASSES, [0], 1)
    return [(case.kind, case.row["patient_id"]) for case in cases]


def test_most_confident_wrong_call_follows_the_right_one():
    assert select_cases(["mutant"] * 4 + ["wild_type"] * 2) == [
        ("Right", "a"),
        ("False negative", "c"),
        ("Right", "f"),
        ("False positive", "e"),
    ]
    assert select_cases([None] * 6) == [("Unlabelled", "a"), ("Unlabelled", "f")]


def test_censored_patient_is_not_an_early_event():
    patients = pl.DataFrame(
        {
            "cohort": "train",
            "patient_id": list("abcdef"),
            "risk": [3.0, 2, -1, -2, -3, 1],
            "time": [1.0, 1, 2, 9, 1, 8],
            "event": [False, True, True, False, False, True],
        }
    )
    cases = select_case_patients(patients, "survival", [], [], 1)
    assert [(case.status, case.row["patient_id"]) for case in cases] == [
        ("pass", "b"),
        ("fail", "c"),
        ("pass", "d"),
        ("fail", "f"),
    ]
