"""The options of the MIL trainer."""

from pydantic import Field

from molpath_platform.config.fields import StrictModel


class MilOptions(StrictModel):
    """The options that every MIL method has."""

    learning_rate: float = Field(default=2e-3, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    epochs: int = Field(default=60, ge=1)
    patience: int = Field(default=10, ge=1)
    batch_patients: int = Field(default=32, ge=2)
    max_tiles: int = Field(default=512, ge=1)
