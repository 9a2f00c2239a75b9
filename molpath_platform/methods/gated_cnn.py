"""The `gated_cnn` method."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from molpath_platform.cohorts.patients import WILD_TYPE
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Tiles
from molpath_platform.methods.base import Bag, InputKind, Patient
from molpath_platform.methods.common.tile_cnn import CnnOptions, TileCnn
from molpath_platform.methods.common.tile_gate import has_tumour_gate

if TYPE_CHECKING:
    from molpath_platform.networks.training import TrainingConfig


class GatedCnnOptions(CnnOptions):
    """The options of `gated_cnn`."""

    architecture: str = "inception_v3"
    pretrained: bool = False
    input_px: int = Field(default=360, ge=16, le=1024)
    learning_rate: float = Field(default=0.1, gt=0)
    epochs: int = Field(default=50, ge=1)
    patience: int = Field(default=3, ge=1)
    batch_size: int = Field(default=128, ge=4)
    max_tiles: int = Field(default=500, ge=1)
    max_ratio: float = Field(default=1.4, ge=1)
    max_slides: int = Field(default=2, ge=1)
    only_all_wild_type: bool = False


class GatedCnn(TileCnn[GatedCnnOptions]):
    """A CNN that predicts mutations from the tiles that pass a tissue and a tumour gate."""

    inputs: tuple[InputKind, ...] = ("pixels", "wild_type")
    tiles = Tiles(size_px=360, mpp=0.5, stain="macenko")
    study_defaults: ClassVar[Mapping[str, Any]] = {"folds": 10, "slides": "primary"}
    fits_per_preparation = True

    Options = GatedCnnOptions

    def describe(self, options: GatedCnnOptions) -> str:
        initialisation = "from ImageNet weights" if options.pretrained else "from scratch"
        return (
            f"For each target and preparation, {options.architecture} was trained {initialisation} "
            f"with RMSProp on flipped and rotated tiles from up to {options.max_slides} slides "
            "a patient. "
            f"Each epoch drew the commoner class up to {options.max_ratio:g} times the rarer. The "
            f"best epoch of {options.restarts} run(s) was chosen on inner validation patients, and "
            "tile probabilities were averaged."
        )

    def get_study_warnings(self, study: Study, config: Config) -> Iterable[str]:
        if not has_tumour_gate(study, config):
            yield "There is no tumour gate, so all tissue was used."

    def select_training_slides(
        self, patient: Patient, label: str, options: GatedCnnOptions
    ) -> Sequence[Bag]:
        if options.only_all_wild_type and label == WILD_TYPE and not patient.is_all_wild_type:
            return ()
        return patient.slides[: options.max_slides]

    def build_training_config(self, options: GatedCnnOptions) -> TrainingConfig:
        from timm.optim import RMSpropTF

        from molpath_platform.networks.augment import Augmentation
        from molpath_platform.networks.training import TrainingConfig

        return TrainingConfig(
            # The paper uses TensorFlow's RMSProp, which adds `eps` inside the square root.
            lambda network: RMSpropTF(
                network.parameters(), options.learning_rate, alpha=0.9, eps=1.0, momentum=0.9
            ),
            Augmentation(quarter_turns=True),
            options.epochs,
            options.patience,
            options.batch_size,
            max_ratio=options.max_ratio,
        )
