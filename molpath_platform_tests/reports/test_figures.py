"""Figures' curves, axes and files."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from molpath_platform.config.display import Display
from molpath_platform.reports.content import Report, Section, Summary
from molpath_platform.reports.evaluation_set import EvaluationSet
from molpath_platform.reports.figures.kaplan_meier import select_time_ticks
from molpath_platform.reports.figures.rendering import render_formats
from molpath_platform.reports.figures.roc_plots import RocCurve, build_roc_figure, iter_roc_curves
from molpath_platform.stats.mean_roc import FALSE_POSITIVE_RATES
from molpath_platform.stats.strata import NO_GROUPS
from molpath_platform.stats.time_auc import compute_time_auc, compute_time_roc_curve

DIAGONAL = RocCurve("_a", np.array([0, 1]), np.array([0, 1]), "0.50", "black")


def test_areas_of_class_macro_and_micro_curves_equal_scikit_learns():
    rng = np.random.default_rng(0)
    is_label = np.eye(3)[rng.choice(3, 200, p=[0.6, 0.3, 0.1])]
    scores = rng.random((200, 3)) + is_label * [0.6, 0.3, 0.1]
    labels = np.array(list("abc"))[is_label.argmax(axis=1)]
    patients = pl.DataFrame(
        {"label": labels, "scores": scores.tolist(), "thresholds": [[0.5] * 3] * 200}
    )
    auc_texts = {("auc", name): "x" for name in (None, *"abc")} | {("auc_micro", None): "x"}
    evaluation_set = EvaluationSet("new", "applied", "", patients, NO_GROUPS)
    curves = iter_roc_curves(evaluation_set, {name: name for name in "abc"}, range(3), auc_texts)
    areas = [np.trapezoid(curve.sensitivities, curve.false_positive_rates) for curve in curves]
    averages = [roc_auc_score(is_label, scores, average=name) for name in ("macro", "micro")]
    assert areas == pytest.approx(
        [*roc_auc_score(is_label, scores, average=None), *averages], abs=0.004
    )


@pytest.mark.parametrize("stratum_count", [1, 3])
@pytest.mark.parametrize("decimal_count", [0, 3])
def test_area_of_time_dependent_curve_equals_its_auc(stratum_count, decimal_count):
    rng = np.random.default_rng(0)
    risk = rng.normal(size=300).round(decimal_count)
    arguments = (
        rng.exponential(np.exp(-risk)),
        rng.random(300) < 0.7,
        risk,
        1.0,
        rng.integers(stratum_count, size=300),
    )
    area = np.trapezoid(compute_time_roc_curve(*arguments), FALSE_POSITIVE_RATES)
    assert area == pytest.approx(compute_time_auc(*arguments), abs=0.004)


def test_time_axis_omits_a_long_tail_unless_the_user_sets_it():
    curves = pl.DataFrame({"time": np.r_[np.linspace(0.1, 9, 199), 24], "events": 1, "censored": 0})
    ticks, max_time = select_time_ticks(curves, Display())
    assert (ticks.tolist(), max_time) == ([0, 2, 4, 6, 8, 10], 10)
    ticks, max_time = select_time_ticks(curves, Display(max_time=20, time_step=5))
    assert (ticks.tolist(), max_time) == ([0, 5, 10, 15, 20], 20)


def test_figure_has_its_title_and_is_reproducible():
    figure = build_roc_figure("ROC: $TP53$", "tcga (n = 9)", [DIAGONAL])
    images = render_formats(figure, ("svg", "pdf"), simulated=True)
    for text in ("ROC: $TP53$", "tcga (n = 9)", "Simulated data", "_a: AUC 0.50"):
        assert text in images["svg"].decode()
    assert images["pdf"].startswith(b"%PDF")
    assert render_formats(figure, ("svg", "pdf"), simulated=True) == images


def test_file_stems_are_unique_and_stay_in_the_directory():
    figures = {"ROC": build_roc_figure("", "", [DIAGONAL])}
    sections = [
        Section("", figures=figures, subject=name) for name in ("ER+", "ER-", "../x", "癌" * 100)
    ]
    stems = [stem for stem, _ in Report("", "", Summary(), sections).iter_figures()]
    assert stems[:3] == ["er_roc", "er_roc_2", "x_roc"]
    assert len(stems[3].encode()) < 250
