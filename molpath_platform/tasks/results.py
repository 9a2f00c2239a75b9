"""The result of each per-slide job. Field names are the keys of the cached JSON."""

from dataclasses import dataclass
from typing import Any

from molpath_platform.engine.cache import CacheEntry, JobResult


@dataclass(frozen=True)
class HeaderResult(JobResult):
    """Hold the metadata of a readable slide."""

    header: dict[str, Any]
    """The fields of a `SlideHeader`."""


@dataclass(frozen=True)
class CandidatesResult(JobResult):
    """Hand a slide's `Candidates` to its tiling job, which deletes this entry."""

    scalars: dict[str, Any]
    """The fields that are not arrays."""


@dataclass(frozen=True)
class TilingResult(JobResult):
    """Summarise a slide's tile grid. It has a `failure` if no tile is kept."""

    counts: dict[str, int]
    """The number of tiles that are `kept`, and that are rejected for each reason."""
    extent_px: int
    """The tile side in level-0 pixels."""
    regions: list[str | None]
    """The name of each region index of the grid. None stands for unannotated tissue."""
    colour_mean: list[float] | None
    """The mean raw RGB value of the kept tiles, or None if no tile is kept."""
    colour_std: list[float] | None
    """The standard deviation of the same pixels."""
    white_point: list[float]
    """The RGB colour of the slide's glass."""
    pen_circles: int | None
    """The number of regions circled in pen, or None if none was sought."""


@dataclass(frozen=True)
class StainResult(JobResult):
    """Hold a slide's stain normalisation. It has a preview file if the slide has tissue."""

    fit: dict[str, Any]
    """The fields of a `StainFit`."""


@dataclass(frozen=True)
class FeatureResult(JobResult):
    """Summarise a slide's tile features."""

    n_tiles: int
    mean: list[float]
    content: str
    """A digest of the features, their coordinates and their regions."""
    encoder: str | None
    """The encoder that the file names."""


@dataclass(frozen=True)
class EmbeddingResult(FeatureResult):
    """Summarise the embeddings that were computed from a slide."""

    computed: int
    """The number of tiles whose embeddings were not cached."""


@dataclass(frozen=True)
class TileSampleResult(JobResult):
    """Summarise a slide's tiles for a network that takes pixels."""

    n_tiles: int
    mean: list[float]
    """The result of `compute_appearance_descriptor`."""
    n_stored: int


@dataclass(frozen=True)
class GateExamplesResult(JobResult):
    """Count the training tiles that were stored for a gate."""

    counts: list[int]
    """The number of negative tiles, then of positive tiles."""


@dataclass(frozen=True)
class GateScoresResult(JobResult):
    """Mark that a gate's scores were written."""


@dataclass(frozen=True)
class NucleusResult(JobResult):
    """Summarise a slide's nuclei. The fields are columns of `slide_nuclei`."""

    n_tiles: int
    n_found: int
    nuclei_per_mm2: float
    mean: list[float]
    corner: list[int]
    extent_px: int


def load_tiling_result(patches: CacheEntry) -> TilingResult:
    """Load the summary of the tile grid in `patches`, which an earlier step has written."""
    result = TilingResult.from_summary(patches.read_result() or {})
    assert isinstance(result, TilingResult)
    return result
