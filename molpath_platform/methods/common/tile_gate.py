"""Gates: binary tile classifiers that select the tiles a study uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Gate
from molpath_platform.encoders.presets import resolve_timm_name
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import StudyError
from molpath_platform.methods.base import Arrays
from molpath_platform.methods.common.tile_cnn import CANCER_REGION_NAMES, CnnOptions

if TYPE_CHECKING:
    from molpath_platform.networks.tile_dataset import TileDataset

_DEFAULT_OPTIONS = {"epochs": 10, "patience": 3, "batch_size": 32, "max_tiles": 200}
_DEFAULT_OPTIONS_BY_KIND: dict[str, dict[str, Any]] = {
    "tissue": {
        "architecture": "small_cnn",
        "pretrained": False,
        "learning_rate": 3e-3,
        "epochs": 30,
        "patience": 8,
    },
    "tumour": {"architecture": "inception_v3", "learning_rate": 3e-4},
}
_KEPT_CLASSES_BY_KIND = {
    "tissue": ("tissue", "proper", "tumor", "tumour", "normal", "stroma"),
    "tumour": CANCER_REGION_NAMES,
}
_MIN_TILES_PER_CLASS = 10
_MIN_SOURCES = 3
_INNER_FOLDS = 6


@dataclass(frozen=True)
class LabelledTiles:
    """Labelled tiles from one source slide or patient. A source is never split across folds."""

    source: str
    preparation: str | None
    tiles: Any
    """RGB pixels, shape (tiles, height, width, 3). May be memory-mapped."""
    is_kept: np.ndarray
    """Whether the gate should keep each tile, shape (tiles,)."""


def parse_gate_options(gate: Gate) -> CnnOptions:
    """Validate `gate.options`, with the defaults for `gate.kind`."""
    defaults = _DEFAULT_OPTIONS | _DEFAULT_OPTIONS_BY_KIND[gate.kind] | {"input_px": gate.size_px}
    return CnnOptions.model_validate(defaults | gate.options)


def has_tumour_gate(study: Study, config: Config) -> bool:
    """Return whether `study.gates` lists a gate of `config` whose kind is `tumour`."""
    return any(config.gates[name].kind == "tumour" for name in study.gates if name in config.gates)


def get_kept_classes(gate: Gate) -> tuple[str, ...]:
    """Return the names of the tile classes or annotated regions that `gate` keeps."""
    return gate.keep or _KEPT_CLASSES_BY_KIND[gate.kind]


def get_gate_threshold(gate: Gate) -> float:
    """Return the probability above which a tile passes `gate`."""
    return gate.threshold or (0.9 if gate.kind == "tumour" else 0.5)


def assign_source_folds(examples: Sequence[LabelledTiles], n_folds: int, seed: int) -> np.ndarray:
    """Assign a fold to each of `examples`, grouped by source and stratified by tile label.

    Args:
        examples: The labelled tiles.
        n_folds: The number of folds.
        seed: Seeds the assignment.

    Raises:
        StudyError: There are too few tiles in a class, or too few sources.
    """
    from molpath_platform.stats.folds import assign_folds

    is_kept = np.concatenate([group.is_kept for group in examples])
    kept_count = is_kept.sum()
    dropped_count = (~is_kept).sum()
    source_count = len({group.source for group in examples})
    if min(kept_count, dropped_count) < _MIN_TILES_PER_CLASS or source_count < _MIN_SOURCES:
        raise StudyError(
            f"A gate needs {_MIN_TILES_PER_CLASS} tiles to keep and {_MIN_TILES_PER_CLASS} to "
            f"drop, from at least {_MIN_SOURCES} slides outside each fold. It has {kept_count} to "
            f"keep and {dropped_count} to drop, from {source_count} slides. Check `keep` and "
            "`folds`."
        )
    tile_counts = [len(group.is_kept) for group in examples]
    tile_sources = np.repeat([group.source for group in examples], tile_counts)
    tile_folds = assign_folds(is_kept.tolist(), tile_sources.tolist(), n_folds, seed)
    return tile_folds[np.cumsum(tile_counts) - 1]


def fit_gate(
    examples: Sequence[LabelledTiles],
    options: CnnOptions,
    weights: Weights | None,
    seed: int,
    get_checkpoint_path: Callable[[str], Path],
) -> Arrays:
    """Train a gate, with early stopping on an inner fold, and return the network's arrays.

    Args:
        examples: The labelled tiles.
        options: The architecture and hyperparameters.
        weights: Pretrained weights, or None for random initialisation.
        seed: Seeds the inner folds, the initialisation and the training.
        get_checkpoint_path: Maps a name to the path of a checkpoint file.
    """
    import torch

    from molpath_platform.networks.augment import Augmentation
    from molpath_platform.networks.classifier import build_classifier
    from molpath_platform.networks.training import TrainingConfig, train_classifier

    is_validation = _select_validation_examples(examples, seed + 1)
    training_config = TrainingConfig(
        lambda network: torch.optim.AdamW(network.parameters(), options.learning_rate, fused=True),
        # A gate's input is not stain-normalised, so training uses stain augmentation.
        Augmentation(quarter_turns=True, stain=0.4),
        options.epochs,
        options.patience,
        options.batch_size,
        use_class_weights=True,
    )
    torch.manual_seed(seed)
    network = build_classifier(
        resolve_timm_name(options.architecture), "linear", 2, options.input_px, weights=weights
    )
    train_classifier(
        network,
        _build_tile_set(examples, ~is_validation),
        _build_tile_set(examples, is_validation),
        training_config,
        seed=seed,
        checkpoint_path=get_checkpoint_path("gate"),
    )
    return network.to_arrays()


def _select_validation_examples(examples: Sequence[LabelledTiles], seed: int) -> np.ndarray:
    """Return a mask over `examples` that selects one inner fold for early stopping.

    Early stopping needs both classes, and a rare class may occur in few sources. The folds are
    ranked by their minority-class tile count. The first from the median upwards that has both
    classes is selected, but the highest-ranked fold always stays in the training set.
    """
    folds = assign_source_folds(examples, _INNER_FOLDS, seed)
    minority_counts = {}
    for fold_index in np.unique(folds):
        labels = _build_tile_set(examples, folds == fold_index).labels
        minority_counts[fold_index] = np.bincount(labels, minlength=2).min()
    ranked_folds = sorted(minority_counts, key=minority_counts.__getitem__)
    for fold_index in ranked_folds[len(ranked_folds) // 2 : -1]:
        if minority_counts[fold_index]:
            return folds == fold_index
    return folds == ranked_folds[-2]


def _build_tile_set(examples: Sequence[LabelledTiles], is_selected: np.ndarray) -> TileDataset:
    from molpath_platform.networks.tile_dataset import TileDataset

    selected = list(compress(examples, is_selected))
    labels = np.concatenate([group.is_kept for group in selected]).astype(np.intp)
    return TileDataset([group.tiles for group in selected], labels)
