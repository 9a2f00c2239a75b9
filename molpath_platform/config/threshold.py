"""A study's `threshold`: the sensitivity or specificity at which one class is called."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from molpath_platform.config.fields import StrictModel


class Threshold(StrictModel):
    """The operating point of one class against all others."""

    model_config = ConfigDict(serialize_by_alias=True)

    class_name: str = Field(alias="class", min_length=1)
    sensitivity: float | None = None
    specificity: float | None = None
    confidence: float | None = Field(default=None, ge=0.5, lt=1)
    """The probability that the rate is reached. If it is None, the rate is reached on average."""

    @property
    def metric(self) -> Literal["sensitivity", "specificity"]:
        """Return the name of the rate that the threshold is chosen for."""
        return "specificity" if self.sensitivity is None else "sensitivity"

    @property
    def rate(self) -> float:
        """Return the required value of `metric`."""
        return float(getattr(self, self.metric))

    @model_validator(mode="after")
    def _validate_rate(self) -> Self:
        if (self.sensitivity is None) == (self.specificity is None):
            raise ValueError("set either `sensitivity` or `specificity`, but not both.")
        if not 0 < self.rate < 1:
            raise ValueError(
                f"`{self.metric}` must be a fraction above 0 and below 1, such as 0.95, not "
                f"{self.rate:g}."
            )
        return self
