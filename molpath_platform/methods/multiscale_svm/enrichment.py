"""Cluster a sample of the training tiles, and find the clusters that are rich in cancer."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.errors import ConfigError
from molpath_platform.methods.base import Arrays, TrainingData
from molpath_platform.methods.multiscale_svm.clusters import (
    assign_clusters,
    compute_squared_distances,
    fit_clusters,
    project_embeddings,
    summarise_clusters,
)
from molpath_platform.methods.multiscale_svm.options import MultiscaleSvmOptions
from molpath_platform.methods.multiscale_svm.sampling import TileSampler

_EXAMPLES_PER_CLUSTER = 6


class _TileSample(NamedTuple):
    embeddings: np.ndarray
    cancer_labels: np.ndarray
    """1 for cancer, 0 for other tissue, NaN if the slide has no annotations."""
    cellularity: np.ndarray
    """Nuclei per mm², NaN if it was not measured."""
    xy: np.ndarray
    """Level-0 pixels, -1 if the features have no coordinates."""
    slide_ids: np.ndarray


def fit_cancer_enrichment(
    training: TrainingData, sampler: TileSampler, options: MultiscaleSvmOptions
) -> tuple[Arrays, dict[str, pl.DataFrame]]:
    """Fit the projection and the clusters, and flag the cancer-rich clusters.

    Args:
        training: The patients, and the base model if `options.clusters_of` is set.
        sampler: The sampler of their slides.
        options: The method's options.

    Returns:
        The arrays of `fit_clusters` plus `is_rich`, and the tables that describe them.

    Raises:
        ConfigError: `options.cancer_clusters` lists a cluster that the base model lacks.
    """
    sample, n_scales = _sample_tiles(sampler, options.cancer_regions)
    arrays, cumulative_shares = fit_clusters(
        sample.embeddings, n_scales, options.components, options.clusters, training.seed
    )
    if training.base_model is None:
        label_source = "annotations"
        cancer_labels = sample.cancer_labels
    else:
        label_source = "user"
        cancer_labels = _label_by_base_model(
            training.base_model, sample.embeddings, options.cancer_clusters
        )

    distances = compute_squared_distances(arrays, project_embeddings(arrays, sample.embeddings))
    tile_clusters = distances.argmin(axis=1)
    summaries = summarise_clusters(
        tile_clusters, distances.shape[1], cancer_labels, label_source, sample.cellularity
    )
    arrays["is_rich"] = np.array([summary.is_cancer_rich for summary in summaries])

    tiles = pl.DataFrame(
        {
            "cluster": tile_clusters,
            "slide_id": sample.slide_ids.tolist(),
            "x": sample.xy[:, 0],
            "y": sample.xy[:, 1],
        }
    )
    nearest_first = np.lexsort((distances.min(axis=1), tile_clusters))
    examples = (
        tiles[nearest_first]
        .filter(pl.col("x") >= 0)
        .group_by("cluster", maintain_order=True)
        .head(_EXAMPLES_PER_CLUSTER)
    )
    summary_rows = [asdict(summary) for summary in summaries]
    scales, components = np.indices(cumulative_shares.shape).reshape(2, -1) + 1
    variance = {
        "scale": scales,
        "component": components,
        "cumulative_share": cumulative_shares.ravel(),
    }
    return arrays, {
        "component_variance": pl.DataFrame(variance),
        "tile_clusters": pl.DataFrame(summary_rows, infer_schema_length=None),
        "cluster_examples": examples,
    }


def _sample_tiles(sampler: TileSampler, cancer_regions: Sequence[str]) -> tuple[_TileSample, int]:
    """Sample up to an equal number of tiles from each slide. Also return the number of scales."""
    cancer_keys = [normalize_key(name) for name in cancer_regions]
    slide_samples = []
    n_scales = 1
    for bag in sampler.bags:
        prefix = sampler.load_prefix(bag)
        n_scales = prefix.n_scales
        tile_count = min(bag.n_tiles, sampler.clustered_tile_count)
        cancer_labels = np.full(tile_count, np.nan)
        if prefix.region is not None:
            region_keys = [normalize_key(name) for name in prefix.region[:tile_count]]
            cancer_labels = np.isin(region_keys, cancer_keys).astype(float)
        slide_samples.append(
            _TileSample(
                prefix.embeddings.read_rows(0, tile_count),
                cancer_labels,
                prefix.cellularity[:tile_count],
                prefix.xy[:tile_count],
                np.full(tile_count, bag.slide_id, object),
            )
        )
    columns = [np.concatenate(column) for column in zip(*slide_samples, strict=True)]
    return _TileSample(*columns), n_scales


def _label_by_base_model(
    base_model: Arrays, embeddings: np.ndarray, cancer_clusters: Sequence[int]
) -> np.ndarray:
    """Label a tile 1 if `base_model` assigns it to one of `cancer_clusters`, otherwise 0.

    Cluster numbers differ between models, so the user's selection is transferred through tiles.
    """
    cluster_count = len(base_model["clusters"])
    if not set(cancer_clusters) <= set(range(cluster_count)):
        raise ConfigError(
            f"`cancer_clusters` must be between 0 and {cluster_count - 1}, "
            f"not {list(cancer_clusters)}."
        )
    tile_clusters = assign_clusters(base_model, project_embeddings(base_model, embeddings))
    return np.isin(tile_clusters, cancer_clusters).astype(float)
