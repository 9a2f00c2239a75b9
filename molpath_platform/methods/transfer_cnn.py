"""The `transfer_cnn` method."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from molpath_platform.config.tiles import Tiles
from molpath_platform.methods.common.tile_cnn import CnnOptions, TileCnn

if TYPE_CHECKING:
    from molpath_platform.networks.classifier import TileClassifier
    from molpath_platform.networks.training import TrainingConfig

_L2_PENALTY = 1e-4


class TransferCnnOptions(CnnOptions):
    """The options of `transfer_cnn`."""

    architecture: str = "resnet101"
    input_px: int = Field(default=128, ge=16, le=1024)
    learning_rate: float = Field(default=1e-5, gt=0)
    epochs: int = Field(default=20, ge=1)
    patience: int = Field(default=5, ge=1)
    batch_size: int = Field(default=64, ge=4)


class TransferCnn(TileCnn[TransferCnnOptions]):
    """A CNN with a dense head, trained on tiles by two-step transfer learning."""

    tiles = Tiles(size_px=512, mpp=0.25, stain="macenko", min_tissue=0.9, min_nuclei_per_mm2=200)
    head = "dense"

    Options = TransferCnnOptions

    def describe(self, options: TransferCnnOptions) -> str:
        return (
            f"A {options.architecture} with two dense layers was trained on up to "
            f"{options.max_tiles:,} augmented {options.input_px} px tiles a slide, with class "
            f"weights and Adam (learning rate {options.learning_rate:g}), for up to "
            f"{options.epochs} epochs, keeping the best on inner validation patients. Tile "
            "probabilities were averaged."
        )

    def build_training_config(self, options: TransferCnnOptions) -> TrainingConfig:
        import torch

        from molpath_platform.networks.augment import Augmentation
        from molpath_platform.networks.training import TrainingConfig

        def build_optimiser(network: TileClassifier) -> torch.optim.Optimizer:
            penalised = [tensor for tensor in network.head.parameters() if tensor.ndim == 2]
            penalised_ids = {id(tensor) for tensor in penalised}
            unpenalised = [
                tensor for tensor in network.parameters() if id(tensor) not in penalised_ids
            ]
            # The gradient of _L2_PENALTY * w² is 2 * _L2_PENALTY * w.
            parameter_groups: list[dict[str, Any]] = [
                {"params": unpenalised},
                {"params": penalised, "weight_decay": 2 * _L2_PENALTY},
            ]
            return torch.optim.Adam(parameter_groups, options.learning_rate, eps=1e-7, fused=True)

        return TrainingConfig(
            build_optimiser,
            Augmentation(rotation_degrees=20, zoom=0.05, shift=0.1, shear_degrees=0.05),
            options.epochs,
            options.patience,
            options.batch_size,
            monitor="accuracy",
            decay_per_step=options.learning_rate / options.epochs,
            use_class_weights=True,
        )
