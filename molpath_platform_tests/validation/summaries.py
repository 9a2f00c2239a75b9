"""Count the false positives and the coverage of the pipeline's statistics over simulated runs."""

from collections import defaultdict
from itertools import pairwise, takewhile

import polars as pl

from molpath_platform.methods.base import Variant
from molpath_platform.studies.comparisons import ClassScores, compare_curves
from molpath_platform.studies.evaluation import compute_metric_rows
from molpath_platform.studies.model_store import TargetModel
from molpath_platform_tests.validation.cohorts import CLASSES

_CHANCE_LEVELS = {"auc": 0.5, "c_index": 0.5, "pearson_r": 0, "kappa": 0}


def evaluate_runs(scenario, runs):
    """Return the overall rows of `metrics` for each of `runs`, as a frame for each metric."""
    classes = list(CLASSES[: len(scenario.class_fractions)]) if scenario.kind == "classes" else []
    target = TargetModel("target", scenario.kind, Variant(), classes)
    rows_by_metric = defaultdict(list)
    for run in runs:
        rows = compute_metric_rows(run.predictions, target, "patient", seed=0)
        for row in takewhile(lambda row: "fold" not in row, rows):
            if row["class"] is None:
                truth = run.true_metrics.get(row["metric"])
                rows_by_metric[row["metric"]].append(row | {"truth": truth})
    return {
        metric: pl.DataFrame(rows, infer_schema_length=None)
        for metric, rows in rows_by_metric.items()
    }


def measure_false_positives(frames):
    """Return, for the `frames` of runs without a signal, how often an interval excludes chance."""
    return {
        metric: 1 - _measure_coverage(frames[metric], chance)
        for metric, chance in _CHANCE_LEVELS.items()
        if metric in frames
    }


def measure_coverages(frames):
    """Return each metric's coverage of its run's truth, and of the mean truth over all runs."""
    return {
        metric: (
            _measure_coverage(frame, pl.col("truth")),
            _measure_coverage(frame, pl.col("truth").mean()),
        )
        for metric, frame in frames.items()
        if not frame["truth"].has_nulls()
    }


def measure_comparisons(run_pairs, is_paired=True):
    """Return how often each test finds a difference between the ROC curves of two runs."""
    rows = []
    for run_a, run_b in run_pairs:
        curve_b = _select_curve(run_b, 0 if is_paired else len(run_a.predictions))
        rows += compare_curves(ClassScores(_select_curve(run_a, 0)), ClassScores(curve_b), seed=0)
    is_significant = pl.col("p") < 0.05
    rates = pl.DataFrame(rows).group_by("test", maintain_order=True).agg(is_significant.mean())
    return dict(rates.rows())


def pair_equal_cohorts(runs):
    """Pair each run with the next one that has the same class sizes.

    Without a signal, two such runs are distributed as two encoders' results on one cohort.
    """
    runs_by_size = defaultdict(list)
    for run in runs:
        runs_by_size[(run.predictions["label"] == CLASSES[1]).sum()].append(run)
    groups = [group for group in runs_by_size.values() if len(group) > 2]
    return [pair for group in groups for pair in pairwise([*group, group[0]])]


def _measure_coverage(frame, truth):
    # A row without an interval claims nothing, and is not counted.
    return frame.select(((pl.col("ci_low") <= truth) & (pl.col("ci_high") >= truth)).mean()).item()


def _select_curve(run, first_id):
    """Select a run's curve. Numbering patients by class and fold aligns equal cohorts."""
    return run.predictions.sort("label", "fold", "patient_id").select(
        "repeat",
        "fold",
        person=first_id + pl.int_range(pl.len()),
        is_case=pl.col("label") == CLASSES[1],
        score=pl.col("scores").list.get(1),
        threshold=pl.col("thresholds").list.get(1),
    )
