"""Coverage, accuracy, shift and fold stability on the public TCGA features.

Run with `-s` to print the figures of docs/predictions.md.
"""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from molpath_platform.config.studies import Study
from molpath_platform.stats.shift import compute_shift_test
from molpath_platform.studies.splits import build_split_plan
from molpath_platform_tests.studies.helpers import (
    cross_validate_classes,
    fit_reference_model,
    load_pam50_examples,
    load_real_patients,
    load_stad_examples,
)

SEEDS = range(12)
# Logistic regression with C = 0.01 on the same patients: 10 folds, pooled, the mean of 12 seeds.
STAD_BASELINE_AUCS = {"CDH1": 0.680, "ERBB2": 0.495, "KRAS": 0.580, "PIK3CA": 0.763, "TP53": 0.645}


def compute_within_fold_auc(folds, is_case, scores):
    masks = [folds == fold for fold in np.unique(folds)]
    return np.average(
        [roc_auc_score(is_case[mask], scores[mask]) for mask in masks],
        weights=[is_case[mask].sum() * (~is_case[mask]).sum() for mask in masks],
    )


def measure_classes(name, examples, fold_count):
    """Return, by class, the mean within-fold AUC, pooled AUC, coverage, recall and set size."""
    results = []
    for seed in SEEDS:
        folds, labels, scores, predicted, sets = cross_validate_classes(examples, fold_count, seed)
        results.append(
            [
                (
                    compute_within_fold_auc(folds, labels == index, scores[:, index]),
                    roc_auc_score(labels == index, scores[:, index]),
                    sets[labels == index, index].mean(),
                    (predicted[labels == index] == index).mean(),
                    sets.sum(axis=1).mean(),
                )
                for index in range(scores.shape[1])
            ]
        )
    means = np.mean(results, axis=0)
    print(f"\n{name}, {fold_count} folds, {np.bincount(labels)} patients\n{means.round(3)}")
    return dict(zip(("auc", "pooled_auc", "coverage", "recall", "set_size"), means.T, strict=True))


@pytest.mark.slow
def test_stad_genes_reach_baseline_auc_and_cover_each_class():
    results = [measure_classes(gene, load_stad_examples(gene), 10) for gene in STAD_BASELINE_AUCS]
    assert min(result["coverage"].min() for result in results) >= 0.85
    baseline_auc = np.mean(list(STAD_BASELINE_AUCS.values()))
    assert np.mean([result["auc"][0] for result in results]) >= baseline_auc - 0.01


@pytest.mark.slow
def test_pam50_sets_cover_each_class():
    assert measure_classes("PAM50", load_pam50_examples(), 5)["coverage"].min() >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("training_count", [30, 100, 700])
def test_stomach_is_shifted_from_breast_and_held_out_breast_is_not(training_count):
    breast = list(load_real_patients("TCGA-BRCA").values())
    breast_means = np.array([patient.mean for patient in breast])
    stomach_means = np.array([patient.mean for patient in load_real_patients("TCGA-STAD").values()])
    cohort_sizes = (1, 3, 10, 75, 250)
    rng = np.random.default_rng(0)
    flags = []
    for _ in range(200):
        training_indices, other_indices = np.split(rng.permutation(len(breast)), [training_count])
        model = fit_reference_model([breast[index] for index in training_indices])
        arrays = (model.shift_reference, model.novelty_model)
        flags.append(
            [
                [compute_shift_test(*arrays, means[:size]).is_shifted for size in cohort_sizes]
                for means in (breast_means[other_indices], rng.permutation(stomach_means))
            ]
        )
    breast_rates, stomach_rates = np.mean(flags, axis=0)
    print(f"\n{training_count} training, {cohort_sizes} tested: {breast_rates}, {stomach_rates}")
    assert breast_rates.max() <= 0.05
    assert stomach_rates[3:].min() == 1


@pytest.mark.slow
@pytest.mark.parametrize("fold_count", [5, 10])
@pytest.mark.parametrize("split", ["patient", "site"])
@pytest.mark.parametrize("target", ["PAM50", "PIK3CA"])
def test_removing_one_patient_moves_fewer_than_five(target, split, fold_count):
    examples = load_pam50_examples() if target == "PAM50" else load_stad_examples(target)
    examples.sort(key=lambda example: example.patient.id)
    study = Study(train="c", split=split, folds=fold_count)
    rng = np.random.default_rng(0)
    move_counts = []
    size_ranges = []
    # A site moves rarely but whole, so its mean needs more seeds.
    for seed in range(250 if split == "site" else 50):
        roles = np.array(build_split_plan(examples, "classes", study, seed).roles)
        fold_sizes = np.unique(roles, return_counts=True)[1]
        size_ranges.append((fold_sizes.min(), fold_sizes.max()))
        for index in rng.choice(len(examples), 3):
            others = examples[:index] + examples[index + 1 :]
            new_roles = build_split_plan(others, "classes", study, seed).roles
            move_counts.append((np.delete(roles, index) != new_roles).sum())
    print(f"\n{target} {study.folds} {split}: {np.mean(move_counts)}, {np.mean(size_ranges, 0)}")
    assert np.mean(move_counts) < 5
