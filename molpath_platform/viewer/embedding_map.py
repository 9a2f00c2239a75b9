"""Project the mean embedding of each slide onto a plane."""

import numpy as np
import polars as pl
from scipy.linalg import eigh

from molpath_platform.viewer.embedding_sets import find_embedding_set, read_embedding_rows
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import Json, encode_columns
from molpath_platform.viewer.snapshot import Snapshot

_AXIS_COUNT = 2
_COORDINATE_DECIMALS = 4


def build_embedding_map(snapshot: Snapshot, study: str | None) -> Json:
    """Return the position, from 0 to 1, of each slide with embeddings in the cohorts of `study`."""
    snapshot.require_results()
    embedding_set = find_embedding_set(snapshot, study)
    rows = read_embedding_rows(snapshot, embedding_set) if embedding_set else pl.DataFrame()
    if study is not None and len(rows):
        cohorts = list(snapshot.project.config.studies[study].cohorts)
        rows = rows.filter(pl.col("cohort").is_in(cohorts))
    if rows.is_empty():
        raise ViewerError(
            ErrorCode.UNAVAILABLE,
            "These slides have no embeddings. Add a study of them that takes embeddings, and run.",
        )
    means = rows["mean"].list.to_array(rows["n_features"][0]).to_numpy()
    positions, variance_fraction = snapshot.get_derived_value(
        ("map", study), lambda: compute_positions(means)
    )
    x, y = positions.round(_COORDINATE_DECIMALS).T
    caption = (
        "The first two principal components of each slide's mean embedding, which hold "
        f"{variance_fraction:.0%} of the variance. No label was used."
    )
    points = rows.select("cohort", "slide_id", x=pl.Series(x), y=pl.Series(y))
    return {"method": caption} | encode_columns(points)


def compute_positions(means: np.ndarray) -> tuple[np.ndarray, float]:
    """Project `means`, (slides, features), onto two principal components with a common scale.

    Only these two are computed: `stats.pca` would take 10 s for 10,000 slides.

    Returns:
        The positions in the unit square, (slides, 2), and the fraction of the variance in them.
    """
    centred = means - means.mean(axis=0, dtype=np.float64)
    centred = np.pad(centred, [(0, 0), (0, max(0, _AXIS_COUNT - means.shape[1]))])
    scatter = centred.T @ centred
    variances, axes = eigh(scatter, subset_by_index=[len(scatter) - _AXIS_COUNT, len(scatter) - 1])
    # A fixed sign keeps the map from being mirrored when a slide is added.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), range(_AXIS_COUNT)])
    scores = centred @ axes[:, ::-1]
    scores -= (scores.max(axis=0) + scores.min(axis=0)) / 2
    total_variance = np.trace(scatter)
    variance_fraction = float(variances.sum() / total_variance) if total_variance else 1.0
    return 0.5 + scores / (np.ptp(scores, axis=0).max() or 1), variance_fraction
