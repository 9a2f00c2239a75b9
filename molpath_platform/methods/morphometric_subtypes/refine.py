"""Re-cluster a scored cohort, and match its clusters to the subtypes of the training cohort."""

from collections.abc import Sequence

import numpy as np

from molpath_platform.methods.base import Arrays, RowsByTable
from molpath_platform.methods.morphometric_subtypes.options import (
    MorphometricSubtypesOptions,
    get_subtype_names,
)
from molpath_platform.methods.morphometric_subtypes.stability import (
    MIN_CLUSTER_SIZE,
    cluster_profiles,
)
from molpath_platform.stats.association import run_chi_square_test
from molpath_platform.stats.consensus import match_labels
from molpath_platform.stats.permanova import run_permanova
from molpath_platform.warehouse.schema import Row


def refine_subtypes(
    arrays: Arrays, options: MorphometricSubtypesOptions, profile_rows: Sequence[Row]
) -> RowsByTable:
    """Compute a cohort's rows of `subtype_separation` and `refined_subtypes`.

    Patients keep their transferred subtypes unless the cohort's own clusters are stable or
    `options.subtypes` is set.

    Args:
        arrays: The model.
        options: The method's options.
        profile_rows: The cohort's rows of `morphometric_profiles`.
    """
    names = get_subtype_names(len(arrays["means"]))
    seed = int(arrays["seed"])
    profiles = np.array([row["profile"] for row in profile_rows])
    transferred = np.array([names.index(row["subtype"]) for row in profile_rows], np.intp)
    separation_rows = [{"labels": "transferred"} | _measure_separation(profiles, transferred, seed)]

    refined = transferred
    if len(names) > 1 and len(profile_rows) >= MIN_CLUSTER_SIZE * len(names):
        clustering, stability = cluster_profiles(profiles, len(names), options, seed)
        labels = _match_clusters(clustering.labels, transferred, profiles, arrays["means"])
        separation_row: Row = {
            "pac": stability["pac"],
            "gap_p": stability["gap_p"],
            "is_stable": stability["is_stable"],
            "labels": "refined",
            "agreement": float(np.mean(labels == transferred)),
        }
        if len(set(transferred)) > 1:
            agreement_test = run_chi_square_test(labels, transferred)[0]
            separation_row["chi2"] = agreement_test.statistic
            separation_row["chi2_p"] = agreement_test.p
        separation_rows.append(separation_row | _measure_separation(profiles, labels, seed))
        if stability["is_stable"] or options.subtypes:
            refined = labels

    subtype_rows = [
        {"patient_id": row["patient_id"], "group_name": names[label], "transferred": row["subtype"]}
        for row, label in zip(profile_rows, refined, strict=True)
    ]
    return {"subtype_separation": separation_rows, "refined_subtypes": subtype_rows}


def _match_clusters(
    cluster_labels: np.ndarray,
    transferred: np.ndarray,
    profiles: np.ndarray,
    subtype_means: np.ndarray,
) -> np.ndarray:
    """Renumber `cluster_labels` to maximise their overlap with the `transferred` subtypes.

    If a shift between cohorts left a subtype empty, the profiles are first re-centred on
    `subtype_means` and assigned again.
    """
    if len(set(transferred)) < len(subtype_means):
        recentred = profiles - profiles.mean(axis=0) + subtype_means.mean(axis=0)
        transferred = ((recentred[:, None] - subtype_means) ** 2).sum(axis=2).argmin(axis=1)
    return match_labels(cluster_labels, transferred, len(subtype_means))


def _measure_separation(profiles: np.ndarray, labels: np.ndarray, seed: int) -> Row:
    """Return the patient count, and the PERMANOVA columns if the test is defined for `labels`."""
    row: Row = {"n": len(labels)}
    if 1 < len(set(labels)) < len(labels):
        result = run_permanova(profiles, labels, seed=seed)
        row |= {"permanova_f": result.f, "permanova_r2": result.r2, "permanova_p": result.p}
    return row
