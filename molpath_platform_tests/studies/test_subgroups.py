"""Metrics in subgroups, tests of heterogeneity, and the comparison of macro AUCs."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import recall_score, roc_auc_score

from molpath_platform.methods.base import Variant
from molpath_platform.stats.heterogeneity import compare_means
from molpath_platform.studies.comparisons import ClassScores
from molpath_platform.studies.macro_comparisons import can_compare_macro, compare_macro_aucs
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.subgroups import add_heterogeneity_q_values, compute_subgroup_rows
from molpath_platform_tests.helpers.rates import MAX_FALSE_POSITIVES, assert_compatible


def simulate_level(level, level_index, labels, effect, class_count=2, seed=0):
    """Return one model's predictions, whose logit of the true class is higher by `effect`."""
    labels = np.array(labels)
    noise = np.random.default_rng([seed, level_index]).normal(size=(len(labels), class_count))
    scores = softmax(noise + effect * np.eye(class_count)[labels], axis=1)
    return pl.DataFrame(
        {
            "patient_id": [f"{level}{index}" for index in range(len(labels))],
            "label": np.take(list("abc"), labels),
            "predicted": np.take(list("abc"), scores.argmax(axis=1)),
            "scores": scores.tolist(),
            "thresholds": [[0.5] * class_count] * len(labels),
        }
    ).with_columns(level=pl.lit(level), level_index=level_index, fold=pl.lit(None, pl.Int32))


def evaluate_levels(*levels, classes="ab"):
    target = TargetModel("target", "classes", Variant(), list(classes))
    return pl.DataFrame(list(compute_subgroup_rows(pl.concat(levels), target, seed=0)))


def test_values_match_scikit_learn_and_a_difference_is_found():
    levels = [simulate_level("x", 0, [0, 1] * 60, 2), simulate_level("y", 1, [0, 1] * 40, 0)]
    rows = evaluate_levels(*levels)
    for index, level in enumerate(levels):
        values = dict(rows.filter(level_index=index).select("metric", "value").rows())
        assert values == pytest.approx(
            {
                "auc": roc_auc_score(level["label"], level["scores"].list.get(1)),
                "accuracy": (level["label"] == level["predicted"]).mean(),
                "sensitivity": recall_score(level["label"], level["predicted"], pos_label="b"),
                "specificity": recall_score(level["label"], level["predicted"], pos_label="a"),
            }
        )
    assert rows["p_heterogeneity"].max() < 0.01
    assert rows["value"].is_between(rows["ci_low"], rows["ci_high"]).all()


def test_sensitivity_is_that_of_the_mutants():
    names = {"a": "mutant", "b": "wild_type"}
    level = simulate_level("x", 0, [0, 1, 1] * 20, 1)
    level = level.with_columns(pl.col("label", "predicted").replace(names))
    (row,) = evaluate_levels(level, classes=names.values()).filter(metric="sensitivity").to_dicts()
    assert row["class"] == "mutant"
    assert row["value"] == recall_score(level["label"], level["predicted"], pos_label="mutant")


def test_small_one_class_and_missing_levels_are_explained():
    rows = evaluate_levels(
        simulate_level("large", 0, [0, 1] * 20, 1),
        simulate_level("tiny", 1, [0, 1], 1),
        simulate_level("controls", 2, [0] * 12, 1),
        simulate_level("few", 3, [0] * 10 + [1] * 2, 1),
        simulate_level("(missing)", 4, [0, 1] * 20, 1),
    )
    aucs = rows.filter(metric="auc")
    assert aucs.select("n", pl.col("value").is_not_null(), "reason").rows() == [
        (40, True, "No other level can be tested."),
        (2, False, "The level has fewer than 5 patients."),
        (12, False, "Every patient is a."),
        (12, True, "Fewer than 5 patients are b."),
        (40, True, "Patients without a value are not tested."),
    ]
    assert aucs["p_heterogeneity"].is_null().all()
    assert rows.filter("is_tested", metric="specificity")["level_index"].to_list() == [0, 2, 3]
    assert evaluate_levels(simulate_level("(missing)", 0, [0, 1] * 20, 1)).is_empty()


def test_a_level_without_a_class_is_not_tested():
    levels = [("x", [0, 1, 2]), ("y", [0, 1, 2]), ("z", [0, 1])]
    frames = [
        simulate_level(name, index, labels * 8, 30, 3)
        for index, (name, labels) in enumerate(levels)
    ]
    rows = evaluate_levels(*frames, classes="abc").filter(metric="auc")
    assert rows["is_tested"].to_list() == [True, True, False]
    assert rows["p_heterogeneity"].to_list() == [1, 1, 1]


def simulate_site(target, index, size, seed):
    """Return the out-of-fold predictions of one site. All sites have the same true performance."""
    rng = np.random.default_rng([seed, index, 1])
    fractions = (0.6, 0.3, 0.1) if len(target.classes) == 3 else (0.6, 0.4)
    labels = rng.choice(len(fractions), size, p=fractions)
    rows = simulate_level(f"H{index}-", index, labels, 1.3, len(fractions), seed)
    risks = rng.normal(size=size)
    event_times = rng.exponential(np.exp(-0.7 * risks))
    times = np.minimum(event_times, rng.exponential(1.5, size))
    folds = rng.integers(5, size=size)
    return rows.with_columns(fold=folds, risk=risks, time=times, event=times == event_times)


def measure_false_heterogeneity(kind, classes, site_sizes, run_count):
    target = TargetModel("target", kind, Variant(), list(classes))
    p_values = []
    for seed in range(run_count):
        sites = [simulate_site(target, index, size, seed) for index, size in enumerate(site_sizes)]
        p_values.append(next(compute_subgroup_rows(pl.concat(sites), target, 0))["p_heterogeneity"])
    return np.mean(np.array(p_values) < 0.05)


def test_small_sites_with_extreme_c_indices_are_not_overweighted():
    assert_compatible(measure_false_heterogeneity("survival", "", [15] * 30, 10), 10, 0, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "classes"), [("classes", "ab"), ("classes", "abc"), ("survival", "")]
)
def test_many_small_sites_keep_the_level(kind, classes):
    rate = measure_false_heterogeneity(kind, classes, [10, 15, 30, 50, 80] * 3, 300)
    print(f"\n{kind} {classes}, 15 sites, 300 runs: {rate:.3f}")
    assert rate <= MAX_FALSE_POSITIVES


def test_each_test_counts_once_in_the_adjustment():
    scope = {"cohort": "c", "split": "cv", "metric": "auc", "target": "t"}
    tests = [("race", 0.01)] * 3 + [("site", 0.5), ("age", None)]
    rows = [scope | {"subgroup": name, "p_heterogeneity": p} for name, p in tests]
    add_heterogeneity_q_values(rows)
    assert [row.get("q_heterogeneity") for row in rows] == [0.02, 0.02, 0.02, 0.5, None]


def test_permutations_agree_with_the_analysis_of_variance():
    groups = np.random.default_rng(0).integers(3, size=200)
    values = np.random.default_rng(1).normal(size=200) + 0.15 * groups
    expected = stats.f_oneway(*(values[groups == index] for index in range(3))).pvalue
    assert compare_means(values, groups, seed=0) == pytest.approx(expected, abs=0.03)
    assert compare_means(np.ones(200), groups, seed=0) == 1


def select_class_scores(predictions):
    return {
        name: ClassScores(
            predictions.select(
                "fold",
                repeat=0,
                person="patient_id",
                is_case=pl.col("label") == name,
                score=pl.col("scores").list.get(index),
                threshold=0.5,
            )
        )
        for index, name in enumerate("abc")
    }


def test_macro_test_agrees_with_a_paired_bootstrap():
    labels = np.arange(240) % 3
    sides = [
        simulate_level("x", 0, labels, effect, 3, seed) for seed, effect in enumerate((1.3, 1))
    ]
    row = compare_macro_aucs(*map(select_class_scores, sides))
    scores = [np.array(side["scores"].to_list()) for side in sides]
    expected = [roc_auc_score(labels, values, multi_class="ovr") for values in scores]
    assert [row["auc_a"], row["auc_b"]] == pytest.approx(expected)

    def compute_macro_aucs(values, indices):
        is_case = np.eye(3)[labels[indices]]
        ranks = stats.rankdata(values[indices], axis=1)
        means = [(ranks * side).sum(axis=1) / side.sum(axis=1) for side in (is_case, 1 - is_case)]
        return 0.5 + (means[0] - means[1]).mean(axis=1) / len(labels)

    indices = np.random.default_rng(0).integers(240, size=(500, 240))
    differences = compute_macro_aucs(scores[0], indices) - compute_macro_aucs(scores[1], indices)
    assert row["statistic"] == pytest.approx(
        (expected[0] - expected[1]) / differences.std(), rel=0.15
    )


def test_macro_test_pairs_shared_patients_and_checks_their_labels():
    predictions = simulate_level("x", 0, np.arange(60) % 3, 1, 3)
    frames = select_class_scores(predictions)
    row = compare_macro_aucs(frames, select_class_scores(predictions.head(30)))
    assert (row["paired"], row["n_a"], row["p"]) == (True, 30, 1)
    other = select_class_scores(simulate_level("y", 1, np.arange(45) % 3, 1, 3))
    assert compare_macro_aucs(frames, other).items() >= {("paired", False), ("n_b", 45)}
    relabelled = select_class_scores(predictions.with_columns(pl.col("label").reverse()))
    assert "different labels" in compare_macro_aucs(frames, relabelled)["reason"]
    assert not can_compare_macro(frames, {name: frames[name] for name in "ab"})
