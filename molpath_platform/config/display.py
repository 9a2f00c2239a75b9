"""The `display` section of `molpath.yaml`: the names and time axes of reports and figures."""

from typing import Annotated, Literal

from pydantic import Field

from molpath_platform.config.fields import OneOrMany, StrictModel


class Display(StrictModel):
    """Settings that change how results are shown, and never a number in a table."""

    names: dict[str, Annotated[str, Field(min_length=1, max_length=80)]] = Field(
        default_factory=dict
    )
    """The text to show for a study, cohort, analysis, column, gene or value."""
    time_unit: Literal["days", "months", "years"] | None = None
    """The unit of time axes, for the times whose own unit is known."""
    max_time: float | None = Field(default=None, gt=0)
    """The end of time axes, in their unit."""
    time_step: float | None = Field(default=None, gt=0)
    """The distance between the ticks of time axes, and between the numbers at risk."""
    characteristics: OneOrMany[str] = ()
    """The clinical columns of Table 1. By default, the usual ones and those that a study uses."""

    def get_name(self, name: str, column: str | None = None) -> str:
        """Return the display name of `name`, or `name` itself. Case is ignored.

        Args:
            name: A study, cohort, analysis, column, gene or value.
            column: The column of which `name` is a value. The key `COLUMN=VALUE` takes precedence.
        """
        name_by_key = {key.casefold(): text for key, text in self.names.items()}
        default = name_by_key.get(name.casefold(), name)
        return name_by_key.get(f"{column}={name}".casefold(), default) if column else default
