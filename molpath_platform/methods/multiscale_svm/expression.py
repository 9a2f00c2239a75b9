"""The checks of `multiscale_svm` against expression: gene contrasts and label confidence."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from molpath_platform.methods.base import Arrays
from molpath_platform.methods.expression import (
    GeneContrast,
    LabelConfidence,
    PatientGroup,
    TableReader,
)
from molpath_platform.methods.multiscale_svm.predict import MIXED_GROUP
from molpath_platform.stats.label_confidence import compute_centroid_ratios


def build_gene_contrasts(genes: Sequence[str], read_table: TableReader) -> list[GeneContrast]:
    """Contrast the heterogeneity groups, and each class's correct and incorrect predictions.

    Args:
        genes: The genes to test in each pair of groups.
        read_table: Reads `heterogeneity` and `patient_predictions`.
    """
    heterogeneity = read_table("heterogeneity")
    if heterogeneity.is_empty():
        return []
    class_a, class_b = heterogeneity.select("class_a", "class_b").row(0)
    groups = [
        PatientGroup(name, heterogeneity.filter(group_name=name)["patient_id"].to_list())
        for name in dict.fromkeys((class_a, class_b, MIXED_GROUP))
    ]
    pairs = [("heterogeneity", *pair) for pair in combinations(groups, 2)]
    predictions = read_table("patient_predictions")

    def select_patients(label: str, predicted: str) -> PatientGroup:
        rows = predictions.filter(label=label, predicted=predicted)
        return PatientGroup(f"{label} called {predicted}", rows["patient_id"].to_list())

    for label, other_class in ((class_a, class_b), (class_b, class_a)):
        correct = select_patients(label, label)
        incorrect = select_patients(label, other_class)
        pairs.append(("agreement", correct, incorrect))
    return [
        GeneContrast(comparison, gene, group_a, group_b)
        for gene in genes
        for comparison, group_a, group_b in pairs
    ]


def compute_label_confidence(
    arrays: Arrays, profiles: np.ndarray, labels: np.ndarray, max_ratio: float
) -> LabelConfidence | None:
    """Compare each patient's distance to their label's centroid with that to the nearest centroid.

    Args:
        arrays: The model, which holds the centroids of its training patients.
        profiles: The log expression of the subtyping genes, shape (patients, genes).
        labels: The class indices, shape (patients,).
        max_ratio: A label has low confidence if the ratio of the distances exceeds this value.

    Returns:
        None if the model was fitted without expression, or with another number of genes.
    """
    if len(arrays.get("label_plane", ())) != profiles.shape[1]:
        return None
    projections = profiles @ arrays["label_plane"]
    ratios = compute_centroid_ratios(projections, labels, arrays["label_centroids"])
    return LabelConfidence(ratios, ratios > max_ratio)
