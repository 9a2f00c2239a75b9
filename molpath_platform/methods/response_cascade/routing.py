"""The rules that select which stage of the cascade predicts a patient's grade."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import betaincinv

type Stage = Literal["cnn", "svm", "forest"]

MAX_MARGIN = 1.0
"""No margin exceeds this threshold."""
_ALPHA = 0.05


class Route(NamedTuple):
    """The selected stage, and the reason that is stored in `cascade_routes.why`."""

    stage: Stage
    reason: str


def select_route(
    *,
    margin: float,
    threshold: float,
    has_nuclei: bool,
    known_subtype: str | None,
    svm_subtype: str | None,
    svm_score: float,
    min_svm_score: float,
) -> Route:
    """Select the stage whose prediction is used.

    Args:
        margin: The difference between the CNN's two highest grade probabilities.
        threshold: The CNN is selected if `margin` exceeds this value.
        has_nuclei: Whether any region has enough nuclei for the SVM and the forest.
        known_subtype: The patient's recorded subtype, or None.
        svm_subtype: The subtype that the SVM predicts. It must equal `known_subtype` to select it.
        svm_score: The SVM's highest probability over the combinations of grade and subtype.
        min_svm_score: The minimum `svm_score` to select the SVM.
    """
    if margin > threshold:
        return Route("cnn", "the CNN's margin passed its threshold")
    if not has_nuclei:
        return Route("cnn", "the CNN was unsure, but there were too few nuclei in cancer")
    if known_subtype is None:
        return Route(
            "forest", "the CNN was unsure, and there was no known subtype to check the SVM by"
        )
    if svm_subtype != known_subtype:
        return Route("forest", "the CNN was unsure, and the SVM got the subtype wrong")
    if svm_score < min_svm_score:
        return Route("forest", "the CNN was unsure, and the SVM's score was low")
    return Route("svm", "the CNN was unsure, and the SVM got the subtype right with a high score")


def compute_margin(scores: np.ndarray) -> np.ndarray:
    """Compute the difference between the two highest `scores` along the last axis."""
    sorted_scores = np.sort(scores, axis=-1)
    return sorted_scores[..., -1] - sorted_scores[..., -2]


def fit_margin_threshold(
    margins: np.ndarray, is_correct: np.ndarray, min_precision: float
) -> float:
    """Find the lowest threshold above which the CNN is shown to reach `min_precision`.

    The observed precision of the best threshold is optimistic, so the threshold is judged by its
    one-sided 95% Clopper-Pearson bound.

    Args:
        margins: The CNN's margin for each held-out patient.
        is_correct: Whether the CNN predicted each patient's grade correctly.
        min_precision: The required fraction of correct predictions above the threshold.

    Returns:
        The threshold, or MAX_MARGIN if no lower bound reaches `min_precision`.
    """
    order = np.argsort(-margins)
    sorted_margins = np.r_[margins[order], 0]
    is_correct = is_correct[order]
    correct_counts = is_correct.cumsum()
    error_counts = (~is_correct).cumsum()
    lower_bounds = betaincinv(np.maximum(correct_counts, 1), error_counts + 1, _ALPHA)
    # A threshold cannot separate equal margins, so only the last of them is a candidate.
    is_last_of_tie = np.diff(sorted_margins) < 0
    has_correct_patient = np.isin(sorted_margins[:-1], sorted_margins[:-1][is_correct])
    candidates = np.flatnonzero(
        is_last_of_tie & has_correct_patient & (lower_bounds >= min_precision)
    )
    if not len(candidates):
        return MAX_MARGIN
    last_index = candidates[-1]
    return float(sorted_margins[last_index] + sorted_margins[last_index + 1]) / 2


def is_cnn_preferred(
    cnn_scores: np.ndarray, nuclei_scores: np.ndarray, grades: np.ndarray, min_precision: float
) -> bool:
    """Return whether the CNN should decide for all patients, where no threshold qualifies.

    No threshold is searched for here, so the observed precision is not optimistic.

    Args:
        cnn_scores: The CNN's probabilities for the validation patients, (patients, grades).
        nuclei_scores: Those of the stages that would replace it.
        grades: Each patient's true grade index.
        min_precision: The required fraction of correct predictions among all patients.
    """
    one_hot = np.eye(cnn_scores.shape[1])[grades]
    has_lower_brier = (
        np.square(cnn_scores - one_hot).sum() < np.square(nuclei_scores - one_hot).sum()
    )
    return bool(has_lower_brier and (cnn_scores.argmax(axis=1) == grades).mean() >= min_precision)


def describe_unreached_precision(
    min_precision: float, validation_count: int, prefers_cnn: bool
) -> str:
    """Explain which stage decides, where `validation_count` patients support no threshold."""
    outcome = (
        "It decides nevertheless, because it reached that on all of them, and predicted them "
        "better than the SVM and the forest."
        if prefers_cnn
        else "The SVM and the forest decide wherever there are nuclei."
    )
    return (
        f"The CNN could not be shown to reach `cnn_precision` ({min_precision:g}) on "
        f"{validation_count:,} validation patients, who can show at most "
        f"{_ALPHA ** (1 / validation_count):.2f}. {outcome} Lower `cnn_precision`, or add training "
        "patients."
    )


def find_majority_grade(stage_scores: np.ndarray) -> int:
    """Return the grade that most stages predict. The mean probability breaks a tie.

    Args:
        stage_scores: Probabilities, shape (stages, grades).
    """
    vote_counts = np.bincount(stage_scores.argmax(axis=1), minlength=stage_scores.shape[1])
    return int(np.argmax(vote_counts + stage_scores.mean(axis=0) / 2))
