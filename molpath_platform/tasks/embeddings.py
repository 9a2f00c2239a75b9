"""Embed the tiles of one slide in a worker process."""

from dataclasses import replace
from typing import Any

import numpy as np

from molpath_platform.devices import WorkerResources
from molpath_platform.encoders.plugin import EncoderPlugin
from molpath_platform.encoders.spec import EncoderSpec
from molpath_platform.encoders.weights import Weights
from molpath_platform.engine.cache import CacheEntry, SlideJob
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.features import Features, read_features, write_features
from molpath_platform.slides.tiles import CornerArray
from molpath_platform.tasks.features import summarize_features
from molpath_platform.tasks.pixels import load_kept_tiles
from molpath_platform.tasks.results import EmbeddingResult, load_tiling_result
from molpath_platform.tasks.tile_inference import (
    TileInference,
    match_corners,
    parse_stain_fit,
    run_inference_alone,
)


def embed_tiles(job: SlideJob, resources: WorkerResources, **arguments: Any) -> EmbeddingResult:
    """Embed the kept tiles of `job` with `resources`. `TileEmbedder` describes `arguments`."""
    (xy,) = load_kept_tiles(arguments["patches"].get_path(".npz"))
    return run_inference_alone(TileEmbedder(job, resources, xy, **arguments), resources)


class TileEmbedder(TileInference[EmbeddingResult]):
    """Embed a slide's kept tiles, reusing the embeddings cached for other selections of them.

    Args:
        job: The slide and its cache entry, which receives the embeddings (`.h5`).
        resources: The worker's device and thread count.
        xy: The corners of the tiles that may be kept, (tiles, 2).
        size_px: The side at which tiles are read.
        patches: The cache entry of the slide's tile grid.
        stain: The fields of a `StainFit`, or None for no normalisation.
        weights: The encoder's weights, or its plugin.
        weights_version: The digest of the weights' files, or the plugin's version.
        scales: The scales of the concentric views whose embeddings are concatenated.
        **read_settings: `slide_mpp`, `mpp` and `apply_icc`, which the reader takes from `job`.
    """

    def __init__(
        self,
        job: SlideJob[EmbeddingResult],
        resources: WorkerResources,
        xy: CornerArray,
        *,
        size_px: int,
        patches: CacheEntry,
        stain: dict[str, Any] | None,
        weights: Weights | EncoderPlugin,
        weights_version: str,
        scales: tuple[int, ...],
        **read_settings: Any,
    ) -> None:
        spec = EncoderSpec(weights, weights_version)
        super().__init__(job, resources, xy, spec, size_px, parse_stain_fit(stain), scales)
        self._patches = patches
        self._load_cached_embeddings()

    def write_result(self) -> EmbeddingResult:
        """Write the embeddings of the kept tiles that were readable.

        Raises:
            SlideError: No tile is readable, or an embedding is not finite.
        """
        xy, region_indices, nucleus_densities = load_kept_tiles(
            self._patches.get_path(".npz"), "region", "nuclei_per_mm2"
        )
        values, is_embedded = self.collect_outputs(xy)
        if not is_embedded.any():
            raise SlideError("None of its tiles could be read.", SlideFailureCode.UNREADABLE)
        if not np.isfinite(values.sum(dtype=np.float64)):
            raise SlideError(
                "The encoder returned NaN or infinity for this slide.",
                SlideFailureCode.BAD_FEATURES,
            )
        features = Features(values, xy[is_embedded])
        if len(self._scales) > 1:
            grid = load_tiling_result(self._patches)
            region_names = np.array([name or "" for name in grid.regions], object)
            features = replace(
                features,
                n_scales=len(self._scales),
                region=region_names[region_indices[is_embedded]],
                cellularity=nucleus_densities[is_embedded],
            )
        write_features(self.job.entry.get_path(".h5"), features)
        summary = summarize_features(features).to_summary()
        return EmbeddingResult(**summary, files=[".h5"], computed=self.computed_count)

    def _load_cached_embeddings(self) -> None:
        """Load embeddings from the entries whose key equals this one's up to the dash."""
        entry = self.job.entry
        key_prefix = entry.key.partition("-")[0]
        for path in sorted(entry.get_path("").parent.glob(f"{key_prefix}-*.h5")):
            if CacheEntry(entry.directory, path.stem).read_result() is None:
                continue
            try:
                cached = read_features(path)
            except SlideError:
                continue
            assert cached.xy is not None
            rows, cached_rows = match_corners(self.xy, cached.xy)
            self.store_outputs(rows, cached.values[cached_rows])
