"""The kinds of input that a method can take: their asset keys, settings and bags."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol, get_protocol_members

import numpy as np

from molpath_platform.assets import input_loaders
from molpath_platform.config.cohorts import Cohort
from molpath_platform.config.tiles import Nuclei, Tiles
from molpath_platform.errors import ConfigError, format_list
from molpath_platform.files import compute_digest
from molpath_platform.methods.base import Bag
from molpath_platform.nuclei.storage import MAX_NUCLEUS_SAMPLE_SIZE
from molpath_platform.slides.features import Features
from molpath_platform.warehouse.schema import Row

_SUFFIX_DIGEST_CHARS = 6


class PixelOptions(Protocol):
    """Declare the options of a method whose `inputs` include `pixels`."""

    @property
    def input_px(self) -> int:
        """The side, in pixels, to which tiles are resized for the network."""

    @property
    def max_tiles(self) -> int:
        """The maximum number of tiles to store for each training slide."""


class RegionOptions(PixelOptions, Protocol):
    """Declare the options of a method whose `inputs` include `regions`."""

    @property
    def region_tiles(self) -> Tiles:
        """The tiling within which nuclei are grouped into regions."""

    @property
    def cancer_regions(self) -> tuple[str, ...]:
        """The names of the annotated regions that are cancer."""


def require_options(options: object, protocol: type, method_name: str) -> None:
    """Check that `options` has every member of `protocol`.

    Args:
        options: The parsed options of a method.
        protocol: `PixelOptions` or `RegionOptions`.
        method_name: The method's name, for the error message.

    Raises:
        ConfigError: A member is missing.
    """
    missing_names = [
        f"`{name}`" for name in sorted(get_protocol_members(protocol)) if not hasattr(options, name)
    ]
    if missing_names:
        raise ConfigError(
            f"The Options of method {method_name} lack {format_list(missing_names)}, which its "
            f"`inputs` require. Add every member of {__name__}.{protocol.__name__}."
        )


@dataclass(frozen=True)
class FeatureFileSpec:
    """Specify the input of a cohort of precomputed feature files, which has no tiling."""

    regions: tuple[str, ...] | None = None
    """A study's `tiles.regions`, if they select other tiles than the project's do."""

    @property
    def name(self) -> str | None:
        """Return the value of the `tiling` column in this input's table."""
        return None if self.regions is None else f"regions{format_digest_suffix(self.regions)}"

    @property
    def key(self) -> str:
        """Return the key of the asset that provides this input."""
        return "/".join(filter(None, ("features", self.name, "embeddings")))

    def build_bag(self, root: Path, cohort: Cohort, row: Row, mean: np.ndarray) -> Bag:
        """Build the bag of one feature file. The parameters are those of `InputSpec.build_bag`."""
        assert cohort.features is not None
        load_features = partial(input_loaders.load_feature_file, root, cohort.features, row)
        # A model recognises its training data by the feature file, with or without the slide.
        fingerprint = row["file_fingerprint"] or row["fingerprint"]
        return replace(_build_bag(row, mean, load_features), fingerprint=fingerprint)


@dataclass
class InputSpec(ABC):
    """Specify an input that is computed from the tiles of slides."""

    tiling: str
    studies_by_cohort: dict[str, list[str]] = field(default_factory=dict, kw_only=True)
    """For each cohort, the studies that need this input. An empty list selects every slide."""

    @property
    def name(self) -> str:
        """Return the value of the `tiling` column in this input's table."""
        return self.tiling

    @property
    @abstractmethod
    def key(self) -> str:
        """Return the key of the asset that provides this input."""

    @abstractmethod
    def build_bag(self, root: Path, cohort: Cohort, row: Row, mean: np.ndarray) -> Bag:
        """Build the bag of one slide, which reads its files on demand.

        Args:
            root: The project directory.
            cohort: The config of the slide's cohort.
            row: The slide's row in this input's table, joined to its row in `study_slides`.
            mean: The row's `mean` column, shape (features,).
        """


@dataclass
class EmbeddingSpec(InputSpec):
    """Specify the embeddings of tiles by an encoder."""

    encoder: str
    """The encoder's slug, a key of `AssetPlan.encoders`."""
    scales: tuple[int, ...] = (1,)
    """The scales of the concentric views whose embeddings are concatenated."""

    @property
    def key(self) -> str:
        scale_suffix = "".join(f"_x{scale}" for scale in self.scales[1:])
        return f"tiles/{self.tiling}/{self.encoder}{scale_suffix}/embeddings"

    def build_bag(self, root: Path, cohort: Cohort, row: Row, mean: np.ndarray) -> Bag:
        load_features = partial(input_loaders.load_embeddings, root / row["file"], row["n_tiles"])
        return _build_bag(row, mean, load_features)


@dataclass
class PixelSpec(InputSpec):
    """Specify the pixels of tiles. The method's options implement `PixelOptions`."""

    input_px: int
    max_stored_tiles: int
    """The maximum number of tiles to store for each training slide."""

    @property
    def key(self) -> str:
        return f"tiles/{self.tiling}/{self._store_name}/tile_store"

    @property
    def _store_name(self) -> str:
        return f"{self.input_px}px_max{self.max_stored_tiles}"

    def build_bag(self, root: Path, cohort: Cohort, row: Row, mean: np.ndarray) -> Bag:
        assert cohort.slides is not None
        path = root / (row["file"] or "")  # Only the slides of training cohorts have a file.
        bag = _build_bag(row, mean, partial(input_loaders.load_stored_tiles, path, row["input_px"]))
        source = json.loads(row["source"])
        stream = partial(
            input_loaders.stream_tile_pixels, root, cohort.slides, row["input_px"], source
        )
        return replace(bag, stream_features=stream)


@dataclass
class RegionSpec(PixelSpec):
    """Specify pixels with nuclei and cancer regions. The options implement `RegionOptions`."""

    nuclei_key: str
    """The key of the nuclei asset that accompanies the pixels."""
    cancer_regions: tuple[str, ...]
    """The case-folded names of the annotated regions that are cancer."""
    cancer_gates: tuple[str, ...]
    """The names of the tumour gates whose scores label tiles as cancer."""

    @property
    def _store_name(self) -> str:
        suffix = format_digest_suffix(self.nuclei_key, self.cancer_regions, self.cancer_gates)
        return super()._store_name + suffix

    def build_bag(self, root: Path, cohort: Cohort, row: Row, mean: np.ndarray) -> Bag:
        biopsy = input_loaders.load_biopsy(root, json.loads(row["source"]))
        return replace(super().build_bag(root, cohort, row, mean), biopsy=biopsy)


@dataclass
class NucleusSpec(InputSpec):
    """Specify the measurements of the nuclei in tiles."""

    nuclei_override: Nuclei | None = None
    """An imported model's segmentation settings, if they differ from the project's."""

    @property
    def name(self) -> str:
        if self.nuclei_override:
            return self.tiling + format_digest_suffix(self.nuclei_override)
        return self.tiling

    @property
    def key(self) -> str:
        return f"tiles/{self.name}/nuclei"

    def build_bag(self, root: Path, cohort: Cohort, row: Row, mean: np.ndarray) -> Bag:
        nucleus_count = min(row["n_kept"], MAX_NUCLEUS_SAMPLE_SIZE)
        load_features = partial(
            input_loaders.load_nucleus_features, root / row["file"], nucleus_count
        )
        return replace(
            _build_bag(row, mean, load_features),
            content_digest=f"{row['content']}-{nucleus_count}",
            n_nuclei=nucleus_count,
        )


def format_digest_suffix(*values: object) -> str:
    """Return a suffix that distinguishes a name by `values`."""
    return f"_{compute_digest(*values)[:_SUFFIX_DIGEST_CHARS]}"


def _build_bag(row: Row, mean: np.ndarray, load_features: Callable[[], Features]) -> Bag:
    return Bag(
        row["slide_id"],
        row["content"],
        row["n_tiles"],
        mean,
        load_features,
        fingerprint=row["fingerprint"],
        preparation=row["preparation"],
    )
