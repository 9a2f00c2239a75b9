"""The `linear_probe` method."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from molpath_platform.config.fields import StrictModel
from molpath_platform.config.studies import TargetKind
from molpath_platform.methods.base import (
    Arrays,
    EncodedTiles,
    FitResult,
    Method,
    Patient,
    Prediction,
    TrainingData,
)


class LinearProbeOptions(StrictModel):
    """The options of `linear_probe`."""

    penalty: float | None = Field(default=None, gt=0)


class LinearProbe(Method[LinearProbeOptions]):
    """A ridge-penalised linear model on each patient's mean embedding."""

    version = 2
    targets: tuple[TargetKind, ...] = ("classes", "number", "survival")
    averaged_quantity = "outputs"

    Options = LinearProbeOptions

    def describe(self, options: LinearProbeOptions) -> str:
        penalty = f"of {options.penalty:g}" if options.penalty else "chosen on inner folds"
        return (
            "Each patient's tile embeddings were averaged and standardised, and a linear model "
            f"was fitted with a ridge penalty {penalty}."
        )

    def fit(self, training: TrainingData, options: LinearProbeOptions) -> FitResult:
        from molpath_platform.methods.common.linear import tune_ridge

        patient_means = np.array([patient.mean for patient in training.patients])
        tuned = tune_ridge(patient_means, training.target, training.splits, options.penalty)
        return FitResult({"weights": tuned.model.weights, "bias": tuned.model.bias}, tuned.held_out)

    def predict(
        self,
        arrays: Arrays,
        patient: Patient,
        tiles: Sequence[EncodedTiles],
        options: LinearProbeOptions,
    ) -> Prediction:
        weights = arrays["weights"]
        bias = arrays["bias"]
        slide_outputs = np.array([bag.mean for bag in patient.slides]) @ weights + bias
        tile_outputs = (
            np.vstack([slide.values @ weights.astype(np.float32) for slide in tiles]) + bias
        )
        return Prediction(patient.mean @ weights + bias, slide_outputs, tile_outputs)
