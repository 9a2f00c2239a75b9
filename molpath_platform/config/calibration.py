"""What `calibrate_on` and `threshold` fitted. The field names are stored in exports."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from molpath_platform.config.fields import StrictModel
from molpath_platform.config.threshold import Threshold


class Recalibration(StrictModel):
    """The map `scale * x + shift` of log probabilities or a number, with its refitted rules."""

    scale: float = Field(gt=0)
    shift: tuple[float, ...]
    thresholds: tuple[float, ...] = ()
    """For each class, the probability that maximises Youden's J."""
    set_floor: tuple[float, ...] = ()
    """For each class, the minimum probability in a prediction set."""


class OperatingThreshold(StrictModel):
    """The probability from which one class is called."""

    class_index: NonNegativeInt
    probability: float
    class_patient_count: NonNegativeInt
    is_extrapolated: bool = False
    """Whether there were too few patients for an order statistic, so that a normal fit was used."""


class Adjustment(StrictModel):
    """The result of one fit: to all calibration patients, or to all but one fold of them."""

    patient_count: NonNegativeInt
    recalibration: Recalibration | None = None
    threshold: OperatingThreshold | None = None


class TargetCalibration(StrictModel):
    """The cross-fitted adjustments of one target and variant."""

    final: Adjustment
    folds: tuple[Adjustment, ...] = ()
    fold_by_identity: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """For each identity key of a calibration patient, the index in `folds` that left them out."""
    adjusts_fold_models: bool = False
    """Whether it was fitted to cross-validated scores, and so applies to the fold models too."""

    @model_validator(mode="after")
    def _validate_fold_indices(self) -> Self:
        if max(self.fold_by_identity.values(), default=-1) >= len(self.folds):
            raise ValueError("`fold_by_identity` has an index that is not in `folds`.")
        return self


class Calibration(StrictModel):
    """The adjustments that one study fitted. Those of an imported model are applied before them."""

    cohorts: tuple[str, ...]
    threshold: Threshold | None = None
    targets: dict[NonNegativeInt, TargetCalibration]
    """By index in the model's targets."""
