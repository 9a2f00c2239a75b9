"""Aggregate tile margins into a predicted class, a score and a heterogeneity group."""

import json
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from molpath_platform.methods.base import Arrays, EncodedTiles, Patient, Prediction
from molpath_platform.methods.common import svm
from molpath_platform.methods.multiscale_svm.clusters import (
    project_embeddings,
    select_voting_tiles,
)
from molpath_platform.warehouse.schema import Row

MIXED_GROUP = "mixed"
NEITHER_GROUP = "neither"


class VotingSettings(TypedDict):
    """The settings that are stored as JSON in the model's `about` array."""

    gamma: float
    pair: list[int]
    """The indices of the two classes whose heterogeneity is measured. May be empty."""
    names: list[str]
    """The names of the classes in `pair`."""
    voting_tiles: int
    mixed_share: float
    thresholds: list[float]
    """The minimum vote fraction of each class in `pair`."""
    classes: NotRequired[list[str]]
    """The names of all classes. Without them, `mixed_tumour_votes` gets no rows."""
    calls_by_vote: NotRequired[bool]
    """Whether the vote, not the calibrated scores, gives the class. True if it is not stored."""


def predict_by_vote(arrays: Arrays, patient: Patient, tiles: Sequence[EncodedTiles]) -> Prediction:
    """Score each slide and the patient by the mean margin of their voting tiles.

    With `calls_by_vote`, a slide's class is that of most tiles, and the patient's of most slides.

    Args:
        arrays: The model.
        patient: The patient.
        tiles: The embeddings and coordinates of each of their slides.
    """
    settings: VotingSettings = json.loads(arrays["about"].tobytes())
    tile_margins = []
    voting_masks = []
    slide_voting_margins = []
    for slide in tiles:
        projected = project_embeddings(arrays, slide.values)
        margins = svm.compute_margins(
            projected, arrays["support"], arrays["coefficients"], settings["gamma"]
        )
        voting_indices = select_voting_tiles(arrays, projected, settings["voting_tiles"])
        is_voting = np.isin(np.arange(len(projected)), voting_indices)
        tile_margins.append(margins)
        voting_masks.append(is_voting)
        slide_voting_margins.append(margins[is_voting])

    voting_margins = np.vstack(slide_voting_margins)
    patient_scores = voting_margins.mean(axis=0)
    slide_scores = np.array([margins.mean(axis=0) for margins in slide_voting_margins])
    slide_calls = [
        _find_majority_class(margins.argmax(axis=1), scores)
        for margins, scores in zip(slide_voting_margins, slide_scores, strict=True)
    ]
    patient_call = _find_majority_class(np.array(slide_calls), patient_scores)
    calls_by_vote = settings.get("calls_by_vote", True)
    rows = {}
    if settings["pair"]:
        rows["heterogeneity"] = [_build_heterogeneity_row(settings, voting_margins.argmax(axis=1))]
        if rows["heterogeneity"][0]["group_name"] == MIXED_GROUP and "classes" in settings:
            rows["mixed_tumour_votes"] = [
                {"slide_id": bag.slide_id, "x": x, "y": y, "vote": settings["classes"][vote]}
                for bag, slide, is_voting, margins in zip(
                    patient.slides, tiles, voting_masks, slide_voting_margins, strict=True
                )
                if slide.xy is not None
                for (x, y), vote in zip(
                    slide.xy[is_voting].tolist(), margins.argmax(axis=1), strict=True
                )
            ]
    return Prediction(
        patient_scores,
        slide_scores,
        np.vstack(tile_margins),
        attention=np.concatenate(voting_masks) / len(voting_margins),
        calls=np.array([patient_call, *slide_calls]) if calls_by_vote else None,
        rows=rows,
    )


def classify_heterogeneity(
    vote_fractions: Sequence[float],
    thresholds: Sequence[float],
    class_names: Sequence[str],
    mixed_fraction: float,
) -> str:
    """Return one of `class_names`, MIXED_GROUP or NEITHER_GROUP.

    Args:
        vote_fractions: The fraction of voting tiles predicted as each of the two classes.
        thresholds: The minimum fraction of each class. If both are met, the larger excess decides.
        class_names: The names of the two classes.
        mixed_fraction: A tumour is mixed if both fractions exceed this value.
    """
    if min(vote_fractions) > mixed_fraction:
        return MIXED_GROUP
    excess = np.subtract(vote_fractions, thresholds)
    return class_names[int(excess.argmax())] if excess.max() >= 0 else NEITHER_GROUP


def _build_heterogeneity_row(settings: VotingSettings, tile_votes: np.ndarray) -> Row:
    names = settings["names"]
    fractions = [float((tile_votes == index).mean()) for index in settings["pair"]]
    group = classify_heterogeneity(
        fractions, settings["thresholds"], names, settings["mixed_share"]
    )
    return {
        "group_name": group,
        "class_a": names[0],
        "share_a": fractions[0],
        "class_b": names[1],
        "share_b": fractions[1],
    }


def _find_majority_class(votes: np.ndarray, mean_margins: np.ndarray) -> int:
    """Return the most frequent class in `votes`. The higher of `mean_margins` breaks a tie."""
    vote_counts = np.bincount(votes, minlength=len(mean_margins))
    return int(np.lexsort((mean_margins, vote_counts))[-1])
