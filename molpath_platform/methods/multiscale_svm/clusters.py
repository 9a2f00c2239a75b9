"""Per-scale PCA of tile embeddings, k-means clustering, and selection of cancer-rich clusters."""

from dataclasses import dataclass

import numpy as np
from sklearn.cluster import MiniBatchKMeans

from molpath_platform.methods.base import Arrays

_CANCER_FRACTION_THRESHOLD = 0.8
_MIN_LABELLED_TILES = 3


@dataclass(frozen=True)
class ClusterSummary:
    """A row of the `tile_clusters` table."""

    cluster: int
    n_tiles: int
    nuclei_per_mm2: float | None
    cancer_share: float | None
    is_cancer_rich: bool
    chosen_by: str


def fit_clusters(
    embeddings: np.ndarray, n_scales: int, component_count: int, cluster_count: int, seed: int
) -> tuple[Arrays, np.ndarray]:
    """Fit a PCA to each scale, and k-means to the concatenated components.

    Args:
        embeddings: The embeddings of all scales concatenated, shape (tiles, n_scales * features).
        n_scales: The number of scales.
        component_count: The maximum number of principal components per scale.
        cluster_count: The maximum number of clusters.
        seed: Seeds k-means.

    Returns:
        The arrays `centre` and `axes` of the projection, and the centroids as `clusters`. Then
        the cumulative share of the variance by component, shape (n_scales, features).
    """
    mean_embedding = embeddings.mean(axis=0)
    axes = []
    total_variance = 0.0
    cumulative_shares = []
    for centred in np.split(embeddings - mean_embedding, n_scales, axis=1):
        eigenvalues, eigenvectors = np.linalg.eigh(centred.T @ centred)
        axes.append(eigenvectors[:, ::-1][:, :component_count])
        total_variance += eigenvalues[::-1][:component_count].sum() / len(embeddings)
        cumulative_sums = eigenvalues[::-1].clip(1e-30).cumsum(dtype=np.float64)
        cumulative_shares.append(cumulative_sums / cumulative_sums[-1])
    # Scale the axes so that projected tiles have a mean squared norm of 1 for any encoder.
    arrays = {
        "centre": mean_embedding,
        "axes": (np.array(axes) / np.sqrt(max(total_variance, 1e-12))).astype(np.float32),
    }
    k_means = MiniBatchKMeans(min(cluster_count, len(embeddings)), n_init=3, random_state=seed)
    k_means.fit(project_embeddings(arrays, embeddings))
    return arrays | {"clusters": k_means.cluster_centers_}, np.array(cumulative_shares)


def project_embeddings(arrays: Arrays, embeddings: np.ndarray) -> np.ndarray:
    """Project `embeddings` onto the axes in `arrays`, giving shape (tiles, scales * components)."""
    scales = np.split(embeddings - arrays["centre"], len(arrays["axes"]), axis=1)
    return np.hstack([scale @ axes for scale, axes in zip(scales, arrays["axes"], strict=True)])


def compute_squared_distances(arrays: Arrays, projected: np.ndarray) -> np.ndarray:
    """Compute squared distances from `projected` tiles to centroids, shape (tiles, clusters)."""
    centroids = arrays["clusters"]
    tile_norms = (projected**2).sum(axis=1)
    centroid_norms = (centroids**2).sum(axis=1)
    return tile_norms[:, None] - 2 * projected @ centroids.T + centroid_norms


def assign_clusters(arrays: Arrays, projected: np.ndarray) -> np.ndarray:
    """Return the index of the nearest centroid in `arrays` for each of the `projected` tiles."""
    return compute_squared_distances(arrays, projected).argmin(axis=1)


def summarise_clusters(
    tile_clusters: np.ndarray,
    cluster_count: int,
    cancer_labels: np.ndarray,
    label_source: str,
    cellularity: np.ndarray,
) -> list[ClusterSummary]:
    """Summarise each cluster, and decide whether it is cancer-rich.

    The first of these rules that selects any cluster applies: over 80% of the cluster's labelled
    tiles are cancer; its mean cellularity is at least that of the median tile; every cluster.

    Args:
        tile_clusters: The cluster index of each tile.
        cluster_count: The number of clusters.
        cancer_labels: For each tile, 1 for cancer, 0 for other tissue, or NaN if unlabelled.
        label_source: The value of `chosen_by` if the first rule applies.
        cellularity: Nuclei per mm² of each tile, or NaN if it was not measured.
    """
    masks = [tile_clusters == index for index in range(cluster_count)]
    mean_cellularities = [_compute_nan_mean(cellularity[mask], 1) for mask in masks]
    cancer_fractions = [
        _compute_nan_mean(cancer_labels[mask], _MIN_LABELLED_TILES) for mask in masks
    ]

    rule = label_source
    is_rich = [(fraction or 0) > _CANCER_FRACTION_THRESHOLD for fraction in cancer_fractions]
    if not any(is_rich):
        rule = "cellularity"
        median_cellularity = np.median(cellularity)
        is_rich = [bool((mean or -1) >= median_cellularity) for mean in mean_cellularities]
    if not any(is_rich):
        rule = "nothing"
        is_rich = [True] * cluster_count
    return [
        ClusterSummary(
            cluster=index,
            n_tiles=int(masks[index].sum()),
            nuclei_per_mm2=mean_cellularities[index],
            cancer_share=cancer_fractions[index],
            is_cancer_rich=is_rich[index],
            chosen_by=rule,
        )
        for index in range(cluster_count)
    ]


def select_voting_tiles(arrays: Arrays, projected: np.ndarray, max_count: int) -> np.ndarray:
    """Return the sorted indices of a deterministic random sample of a slide's cancer-rich tiles.

    Args:
        arrays: The model.
        projected: The slide's projected tiles. If none is cancer-rich, all are candidates.
        max_count: The maximum sample size.
    """
    is_rich = arrays["is_rich"][assign_clusters(arrays, projected)]
    candidates = np.flatnonzero(is_rich | ~is_rich.any())
    return np.sort(np.random.default_rng(0).permutation(candidates)[:max_count])


def _compute_nan_mean(values: np.ndarray, min_count: int) -> float | None:
    """Average the non-NaN `values`, or return None if there are fewer than `min_count`."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if len(valid_values) >= min_count else None
