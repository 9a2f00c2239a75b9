"""The options of `multiscale_svm`."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from molpath_platform.cohorts.values import normalize_key
from molpath_platform.config.fields import OneOrMany, StrictModel
from molpath_platform.errors import ConfigError, format_suggestion
from molpath_platform.methods.common.tile_cnn import CANCER_REGION_NAMES

LINEAR_VARIANT = "linear"
BALANCED_VARIANT = "linear_balanced"
_DEFAULT_PAIR_SUFFIXES = (("basal",), ("luma", "luminala", "luminal"))


class MultiscaleSvmOptions(StrictModel):
    """The options of `multiscale_svm`."""

    components: int = Field(default=768, ge=2)
    clusters: int = Field(default=24, ge=1, le=100)
    cancer_regions: OneOrMany[str] = CANCER_REGION_NAMES
    cancer_clusters: OneOrMany[int] = ()
    clusters_of: str | None = None
    training_tiles: int = Field(default=60, ge=1)
    voting_tiles: int = Field(default=80, ge=1)
    calls_by_vote: bool = False
    max_training_tiles: int = Field(default=30_000, ge=100, le=60_000)
    cost: float = Field(default=1.0, gt=0)
    low_confidence_ratio: float = Field(default=1.33, gt=1)
    pair: OneOrMany[str] = ()
    mixed_share: float = Field(default=0.33, gt=0, lt=0.5)
    genes: OneOrMany[str] = ("ESR1", "PGR")

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if bool(self.cancer_clusters) != bool(self.clusters_of):
            raise ValueError(
                "`cancer_clusters` and `clusters_of` must be set together: cluster numbers are "
                "valid only for the model version whose report shows them."
            )
        if len(self.pair) not in (0, 2):
            raise ValueError(f"`pair` must name two classes, not {len(self.pair)}.")
        return self


def find_class_pair(options: MultiscaleSvmOptions, classes: Sequence[str]) -> tuple[int, ...]:
    """Find the indices of the two classes whose heterogeneity is measured.

    Args:
        options: `options.pair` names the classes. It defaults to Basal and Luminal A.
        classes: The target's class names.

    Returns:
        Two indices into `classes`, or none if a default class is absent or ambiguous.

    Raises:
        ConfigError: A name in `options.pair` is not in `classes`.
    """
    class_keys = [normalize_key(name) for name in classes]
    for name in options.pair:
        if normalize_key(name) not in class_keys:
            raise ConfigError(
                f"`pair`: {name!r} is not a class. {format_suggestion(name, classes)}"
            )
    if options.pair:
        return tuple(class_keys.index(normalize_key(name)) for name in options.pair)

    stems = ["".join(filter(str.isalnum, key)).removesuffix("like") for key in class_keys]
    pair = []
    for suffixes in _DEFAULT_PAIR_SUFFIXES:
        matches = [index for index, stem in enumerate(stems) if stem.endswith(suffixes)]
        if len(matches) != 1:
            return ()
        pair.append(matches[0])
    return tuple(pair)
