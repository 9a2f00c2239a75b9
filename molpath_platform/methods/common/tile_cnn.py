"""The base class and training code of the methods that train a CNN on tiles."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field

from molpath_platform.config.fields import StrictModel
from molpath_platform.encoders.presets import resolve_imagenet_weights, resolve_timm_name
from molpath_platform.methods.base import (
    FIT_COLUMNS,
    Arrays,
    Bag,
    EncodedTiles,
    FitResult,
    IndexArray,
    InputKind,
    Method,
    Patient,
    Prediction,
    TrainingData,
)
from molpath_platform.warehouse.schema import Table

if TYPE_CHECKING:
    from molpath_platform.networks.tile_dataset import TileDataset
    from molpath_platform.networks.training import TrainingConfig
    from molpath_platform.slides.features import Features

CANCER_REGION_NAMES = ("tumor", "tumour", "cancer", "invasive", "metastasis")
LEARNING_CURVES = Table(
    "Each epoch of each tile network's training.",
    f"""{FIT_COLUMNS}
    restart INTEGER Which of the runs, from 0.
    epoch INTEGER From 1.
    train_loss DOUBLE The mean loss on augmented training tiles.
    validation_loss DOUBLE The loss on the inner split's tiles.
    validation_accuracy DOUBLE The accuracy on them.
    is_kept BOOLEAN Whether this epoch's weights became the model.""",
)


class CnnOptions(StrictModel):
    """The options that tile CNNs and gates share. Subclasses supply the defaults."""

    architecture: str
    pretrained: bool = True
    input_px: int = Field(ge=16, le=1024)
    learning_rate: float = Field(gt=0)
    epochs: int = Field(ge=1)
    patience: int = Field(ge=1)
    batch_size: int = Field(ge=4)
    max_tiles: int = Field(default=1000, ge=1)
    restarts: int = Field(default=1, ge=1)


class TrainedNetwork(NamedTuple):
    """The result of `train_with_restarts`."""

    arrays: Arrays
    validation_logits: np.ndarray
    """Shape (validation tiles, outputs)."""
    learning_curves: pl.DataFrame
    """A row for each epoch of each restart."""


class TileCnn[OptionsT: CnnOptions = Any](Method[OptionsT]):
    """A tile classifier, trained on patient labels, whose tile probabilities are averaged."""

    inputs: tuple[InputKind, ...] = ("pixels",)
    tables: ClassVar[Mapping[str, Table]] = {"learning_curves": LEARNING_CURVES}
    saliency_name = "Grad-CAM"
    uses_gpu = True
    averaged_quantity: Literal["outputs", "probabilities"] | None = "probabilities"
    head: Literal["linear", "dense"] = "linear"

    @abstractmethod
    def build_training_config(self, options: OptionsT) -> TrainingConfig:
        """Build the optimiser, augmentation and early-stopping settings from `options`."""

    def select_training_slides(
        self, patient: Patient, label: str, options: OptionsT
    ) -> Sequence[Bag]:
        """Select the slides to train on for a `patient` of class `label`. By default, all."""
        return patient.slides

    def get_pretrained_source(self, options: OptionsT) -> str | None:
        return resolve_imagenet_weights(options.architecture) if options.pretrained else None

    def fit(self, training: TrainingData, options: OptionsT) -> FitResult:
        patients = training.patients
        target = training.target
        train_indices, validation_indices = select_early_stopping_split(training)
        labels = [target.classes[value] for value in target.values]
        train_slides = {
            index: self.select_training_slides(patients[index], labels[index], options)
            for index in train_indices
        }
        validation_slides = {index: patients[index].slides for index in validation_indices}
        train_tiles, _ = _build_tile_set(train_slides, target.values)
        validation_tiles, tile_patients = _build_tile_set(validation_slides, target.values)
        network = train_with_restarts(
            self, training, options, train_tiles, validation_tiles, target.n_outputs
        )

        held_out = np.full((len(patients), target.n_outputs), np.nan)
        for index in validation_indices:
            held_out[index] = _pool_logits(network.validation_logits[tile_patients == index])
        return FitResult(
            network.arrays, held_out, tables={"learning_curves": network.learning_curves}
        )

    def encode(self, arrays: Arrays, batch: Features) -> np.ndarray:
        from molpath_platform.networks.scoring import compute_streamed_logits

        return compute_streamed_logits([arrays], [batch.values])[0]

    def encode_slide(self, models: Sequence[Arrays], bag: Bag) -> list[EncodedTiles]:
        from molpath_platform.networks.scoring import compute_streamed_logits

        corners = []

        def iterate_pixels() -> Iterator[np.ndarray]:
            for batch in bag.iter_batches():
                if batch.xy is not None:
                    corners.append(batch.xy)
                yield batch.values

        logits_by_model = compute_streamed_logits(models, iterate_pixels())
        xy = np.vstack(corners) if corners else None
        return [EncodedTiles(logits, xy) for logits in logits_by_model]

    def compute_saliency(self, arrays: Arrays, pixels: np.ndarray, output_index: int) -> np.ndarray:
        from molpath_platform.networks.classifier import deserialize_classifier

        return deserialize_classifier(arrays).compute_grad_cam(pixels, output_index)

    def predict(
        self, arrays: Arrays, patient: Patient, tiles: Sequence[EncodedTiles], options: OptionsT
    ) -> Prediction:
        tile_logits = np.vstack([slide.values for slide in tiles])
        slide_outputs = np.array([_pool_logits(slide.values) for slide in tiles])
        return Prediction(_pool_logits(tile_logits), slide_outputs, tile_logits)


def select_early_stopping_split(training: TrainingData) -> tuple[IndexArray, IndexArray]:
    """Select the split of `training.splits` whose validation patients cover the most classes.

    Training a CNN on every inner split would take too long.
    """
    return max(training.splits, key=lambda split: len(set(training.target.values[split[1]])))


def train_with_restarts(
    method: TileCnn,
    training: TrainingData,
    options: CnnOptions,
    train_tiles: TileDataset,
    validation_tiles: TileDataset,
    n_outputs: int,
) -> TrainedNetwork:
    """Train `options.restarts` networks and return the one with the lowest validation loss.

    Args:
        method: Supplies the head type and the training config.
        training: Supplies the seed, the initial weights and the checkpoint paths.
        options: The architecture and hyperparameters.
        train_tiles: The tiles to train on.
        validation_tiles: The tiles for early stopping and for comparing restarts.
        n_outputs: The number of tile classes.
    """
    import torch

    from molpath_platform.networks.classifier import build_classifier
    from molpath_platform.networks.training import find_best_epoch, train_classifier

    training_config = method.build_training_config(options)
    epoch_rows = []
    best_row = None
    for restart in range(options.restarts):
        seed = training.seed + 1000 * restart
        torch.manual_seed(seed)
        network = build_classifier(
            resolve_timm_name(options.architecture),
            method.head,
            n_outputs,
            options.input_px,
            weights=training.weights,
            base_arrays=training.base_model,
        )
        checkpoint_path = (
            training.get_checkpoint_path(f"restart{restart}")
            if training.get_checkpoint_path
            else None
        )
        curve, logits = train_classifier(
            network,
            train_tiles,
            validation_tiles,
            training_config,
            seed=seed,
            checkpoint_path=checkpoint_path,
        )
        restart_rows = [epoch | {"restart": restart} for epoch in curve]
        epoch_rows += restart_rows
        candidate_row = restart_rows[find_best_epoch(curve, training_config)]
        if best_row is None or candidate_row["validation_loss"] < best_row["validation_loss"]:
            best_row = candidate_row
            best_arrays = network.to_arrays()
            best_logits = logits
    learning_curves = pl.DataFrame([row | {"is_kept": row is best_row} for row in epoch_rows])
    return TrainedNetwork(best_arrays, best_logits, learning_curves)


def _build_tile_set(
    slides_by_patient: Mapping[int, Sequence[Bag]], patient_labels: np.ndarray
) -> tuple[TileDataset, np.ndarray]:
    """Label each tile with its patient's class. Also return each tile's patient index."""
    from molpath_platform.networks.tile_dataset import TileDataset

    slide_pixels = []
    patient_indices = []
    for patient_index, bags in slides_by_patient.items():
        for bag in bags:
            pixels = bag.load_features().values
            slide_pixels.append(pixels)
            patient_indices.append(np.full(len(pixels), patient_index))
    tile_patients = np.concatenate(patient_indices)
    return TileDataset(slide_pixels, patient_labels[tile_patients]), tile_patients


def _pool_logits(tile_logits: np.ndarray) -> np.ndarray:
    """Return the logarithm of the mean tile probability of each class."""
    from scipy.special import softmax

    return np.log(softmax(tile_logits.astype(np.float64), axis=1).mean(axis=0) + 1e-12)
