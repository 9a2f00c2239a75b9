"""The base class of multiple-instance learning (MIL) methods. Importing it does not load torch."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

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
from molpath_platform.methods.explanations import TileLayers
from molpath_platform.methods.mil.options import MilOptions

if TYPE_CHECKING:
    from torch import nn

ATTENTION_POOLING = TileLayers(
    "The patient's score is calibrated from the mean of the tiles' outputs, weighted by attention."
)


class MilMethod(Method):
    """A method that trains a head over tile embeddings.

    A subclass implements `build_head` and `describe`. If it has further options, its `Options`
    extends `MilOptions`.
    """

    targets: tuple[TargetKind, ...] = ("classes", "number", "survival")
    uses_gpu = True

    class Options(MilOptions):
        pass

    @abstractmethod
    def build_head(self, feature_count: int, output_count: int, options: Any) -> nn.Module:
        """Build an untrained module that maps a `TileBatch` to a `HeadOutput`.

        Its outputs are added to those of a ridge model, so its last layer should start at zero.
        Import torch inside this method, because every run imports the method's module.

        Args:
            feature_count: The length of a tile's embedding.
            output_count: The number of classes, or 1 for a numeric or survival target.
            options: An instance of `Options`.
        """

    def get_window_tiles(self, options: Any) -> int | None:
        """Return the maximum number of tiles that the head relates, or None for a whole bag.

        With a number, each slide is partitioned into spatially compact windows of at most that
        many tiles. Training samples whole windows, and prediction passes a bounded number of them
        at a time. The head must then return `HeadOutput.tiles`, and no `HeadOutput.bags`.
        """
        return None

    def fit(self, training: TrainingData, options: Any) -> FitResult:
        from molpath_platform.methods.mil.training import train_ensemble

        build_head = partial(self.build_head, options=options)
        return train_ensemble(build_head, training, options, self.get_window_tiles(options))

    def predict(
        self, arrays: Arrays, patient: Patient, tiles: Sequence[EncodedTiles], options: Any
    ) -> Prediction:
        from molpath_platform.methods.mil.prediction import predict_patient

        build_head = partial(self.build_head, options=options)
        return predict_patient(build_head, arrays, tiles, self.get_window_tiles(options))
