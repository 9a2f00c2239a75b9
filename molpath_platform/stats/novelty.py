"""Novelty detection: the distance of a slide from the distribution of the training slides."""

import numpy as np

from molpath_platform.stats.roc import FloatArray

_MAX_COMPONENTS = 16
_POWER_ITERATIONS = 4


def fit_novelty(embeddings: FloatArray) -> dict[str, np.ndarray]:
    """Fit probabilistic PCA by subspace iteration. The model stores no slide's embedding.

    Args:
        embeddings: (slides, features) the mean embedding of each training slide.

    Returns:
        The arrays `centre` and `spread` (features,) that standardise an embedding, `axes`
        (features, components), and `variances` (components + 1,), of which the last is the noise.
    """
    slide_count, feature_count = embeddings.shape
    mean = embeddings.mean(axis=0)
    std = embeddings.std(axis=0)
    scale = std + 0.1 * std.mean() + 1e-12
    standardised = (embeddings - mean) / scale
    rank = min(_MAX_COMPONENTS, slide_count // 5, feature_count // 2)
    axes = np.random.default_rng(0).normal(size=(feature_count, rank))
    for _ in range(_POWER_ITERATIONS):
        axes = np.linalg.qr(standardised.T @ (standardised @ axes)).Q
    scores = standardised @ axes
    covariance = scores.T @ scores / slide_count
    variances, rotation = np.linalg.eigh(covariance)
    total_variance = (standardised**2).sum() / slide_count
    noise_variance = (total_variance - variances.sum()) / (feature_count - rank)
    variances = np.maximum(np.r_[variances, noise_variance], max(noise_variance, 1e-9))
    return {"centre": mean, "spread": scale, "axes": axes @ rotation, "variances": variances}


def compute_novelty_distance(model: dict[str, np.ndarray], embeddings: FloatArray) -> FloatArray:
    """Compute each slide's Mahalanobis distance from the training distribution.

    Args:
        model: The result of `fit_novelty`.
        embeddings: (slides, features) mean embeddings.
    """
    return np.linalg.norm(whiten_embeddings(model, embeddings), axis=1)


def whiten_embeddings(model: dict[str, np.ndarray], embeddings: FloatArray) -> FloatArray:
    """Return the principal scores and the residuals, each divided by its standard deviation.

    The arguments are those of `compute_novelty_distance`. The shape of the result is
    (slides, components + features).
    """
    standardised = (embeddings - model["centre"]) / model["spread"]
    scores = standardised @ model["axes"]
    residuals = standardised - scores @ model["axes"].T
    stds = np.sqrt(model["variances"])
    return np.hstack([scores / stds[:-1], residuals / stds[-1]])
