"""Sample the tiles that train `multiscale_svm`, from one read of each slide for all fits.

A slide's tiles have a fixed random order, and every sample is taken from its start. The cached
prefix of that order therefore affects only the speed of a fit, never its result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from molpath_platform.methods.base import Arrays, Bag, TrainingData
from molpath_platform.methods.common.spill import SpilledRows, SpillFile
from molpath_platform.methods.multiscale_svm.clusters import assign_clusters, project_embeddings
from molpath_platform.methods.multiscale_svm.options import MultiscaleSvmOptions
from molpath_platform.slides.features import Features

_MAX_CLUSTERED_TILES = 40_000
# A slide is read again only if less than about 1 / _CACHED_MULTIPLE of its tiles are cancer-rich.
_CACHED_MULTIPLE = 8


@dataclass(frozen=True)
class SlidePrefix:
    """The first tiles of a slide in its sampling order. The attributes are those of `Features`."""

    embeddings: SpilledRows
    n_scales: int
    xy: np.ndarray
    """-1 if the features have no coordinates."""
    region: np.ndarray | None
    """None unless some tile of the whole slide is annotated."""
    cellularity: np.ndarray
    """NaN if it was not measured."""


# The folds and variants of a study share their `Bag` objects.
_prefix_cache: WeakKeyDictionary[Bag, SlidePrefix] = WeakKeyDictionary()


class TileSampler:
    """Sample the slides of one fit.

    Args:
        training: The patients of the fit.
        options: The method's options.

    Attributes:
        bags: The slides of all patients, in order.
        clustered_tile_count: The maximum number of tiles of a slide for the PCA and k-means.
        training_tile_count: The maximum number of tiles of a slide for the SVM.
    """

    def __init__(self, training: TrainingData, options: MultiscaleSvmOptions) -> None:
        self.bags = [bag for patient in training.patients for bag in patient.slides]
        self.clustered_tile_count = max(1, _MAX_CLUSTERED_TILES // len(self.bags))
        # The Gram matrix is quadratic in the tile count, so a large cohort gets fewer per slide.
        self.training_tile_count = max(
            1, min(options.training_tiles, options.max_training_tiles // len(self.bags))
        )
        self._spill_file = SpillFile.for_training(training)

    def load_prefix(self, bag: Bag) -> SlidePrefix:
        """Return the first `clustered_tile_count` tiles of `bag` or more, from the cache."""
        prefix = _prefix_cache.get(bag)
        if prefix is None or len(prefix.embeddings) < min(bag.n_tiles, self.clustered_tile_count):
            # Another fold may have fewer slides, and so need more tiles of each.
            tile_count = max(
                2 * self.clustered_tile_count, _CACHED_MULTIPLE * self.training_tile_count
            )
            prefix = self._store_prefix(bag.load_features(), tile_count)
            _prefix_cache[bag] = prefix
        return prefix

    def sample_cancer_rich_tiles(self, arrays: Arrays, bag: Bag) -> np.ndarray:
        """Return the projections of the first `training_tile_count` cancer-rich tiles of `bag`.

        If it has none in the clusters of the model `arrays`, its first tiles are returned.
        """
        rich_chunks = []
        for embeddings in self._iterate_chunks(bag):
            projected = project_embeddings(arrays, embeddings)
            rich_chunks.append(projected[arrays["is_rich"][assign_clusters(arrays, projected)]])
            if sum(map(len, rich_chunks)) >= self.training_tile_count:
                break
        rich_tiles = np.vstack(rich_chunks)[: self.training_tile_count]
        if len(rich_tiles):
            return rich_tiles
        return project_embeddings(arrays, next(self._iterate_chunks(bag)))

    def _iterate_chunks(self, bag: Bag) -> Iterator[np.ndarray]:
        """Yield all embeddings of `bag` in its sampling order, `training_tile_count` at a time."""
        cached = self.load_prefix(bag).embeddings
        all_embeddings = None
        for start in range(0, bag.n_tiles, self.training_tile_count):
            stop = min(start + self.training_tile_count, bag.n_tiles)
            if stop <= len(cached):
                yield cached.read_rows(start, stop)
                continue
            if all_embeddings is None:
                values = bag.load_features().values
                all_embeddings = values[_compute_sampling_order(bag.n_tiles)].astype(np.float32)
            yield all_embeddings[start:stop]

    def _store_prefix(self, features: Features, tile_count: int) -> SlidePrefix:
        indices = _compute_sampling_order(len(features.values))[:tile_count]
        region = features.region
        cellularity = features.cellularity
        return SlidePrefix(
            self._spill_file.append_rows(features.values[indices]),
            features.n_scales,
            np.full((len(indices), 2), -1) if features.xy is None else features.xy[indices],
            region[indices] if region is not None and any(region) else None,
            np.full(len(indices), np.nan) if cellularity is None else cellularity[indices],
        )


def _compute_sampling_order(tile_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(tile_count)
