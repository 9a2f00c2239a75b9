"""A time-to-event outcome in `molpath.yaml`."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from molpath_platform.config.fields import OneOrMany, StrictModel


class Dates(StrictModel):
    """A duration, defined by start and end date columns."""

    start: str
    end: OneOrMany[str] = Field(min_length=1)
    """Columns by priority, such as death, then last contact. The first non-null value is used."""


class Outcome(StrictModel):
    """A time-to-event outcome."""

    time: OneOrMany[str] | Dates
    """One column; or the time to the event, then to last follow-up; or two dates."""
    event: str | None = None
    censored: str | None = None

    @field_validator("time", mode="before")
    @classmethod
    def _parse_time(cls, time: Any) -> Any:
        if isinstance(time, list) and len(time) not in (1, 2):
            raise ValueError("list one column, or two: time to the event, then to last follow-up.")
        return Dates.model_validate(time) if isinstance(time, dict) else time

    @model_validator(mode="after")
    def _validate_event_column(self) -> Self:
        if (self.event is None) == (self.censored is None):
            raise ValueError("set either `event` (1 is an event) or `censored` (1 is censored).")
        return self
