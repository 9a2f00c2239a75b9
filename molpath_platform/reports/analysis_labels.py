"""The display names of an analysis's variables, groups, subgroups and times."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from molpath_platform.config.analyses import Grouping
from molpath_platform.config.cohorts import DAYS_PER_UNIT
from molpath_platform.config.display import Display
from molpath_platform.config.outcomes import Dates, Outcome

_MIN_FOLLOW_UP_FOR_YEARS = 3
_MIN_NOTABLE_INFLATION = 1.05


class TimeScale(NamedTuple):
    """The conversion of stored times for display."""

    factor: float
    unit: str
    """Such as "years", or "units of OS.time" if the unit is unknown."""


@dataclass(frozen=True)
class AnalysisLabels:
    """Format the names in one survival or association analysis."""

    name: str
    analysis: Grouping
    predicted_subjects: Mapping[str, str]
    """For each covariate that is a study's prediction, what is predicted."""
    display: Display

    @property
    def title(self) -> str:
        """The analysis's display name."""
        return self.display.get_name(self.name)

    @property
    def by_title(self) -> str:
        """The grouping variable, such as "stage" or "predicted subtype"."""
        return self.format_variable(self.analysis.by)

    def format_variable(self, name: str) -> str:
        """Format the covariate `name`. A study's prediction is marked as such."""
        if name not in self.predicted_subjects:
            return self.display.get_name(name)
        return f"predicted {self.display.get_name(self.predicted_subjects[name])}"

    def format_level(self, level: str, name: str) -> str:
        """Format one `level` of the covariate `name`."""
        return self.display.get_name(level, self.predicted_subjects.get(name, name))

    def format_group(self, group_name: str) -> str:
        """Format a level of the grouping variable, such as "Basal (predicted)"."""
        title = self.format_level(group_name, self.analysis.by)
        is_predicted = self.analysis.by in self.predicted_subjects and group_name != "the rest"
        return f"{title} (predicted)" if is_predicted else title

    def format_term(self, row: Mapping[str, Any]) -> str:
        """Format a row of `cox_terms`, such as "stage: III vs I" or "age, per unit"."""
        covariate = row["covariate"]
        title = self.format_variable(covariate)
        if row["reference"] is None:
            return title if row["hazard_ratio"] is None else f"{title}, per unit"
        level = self.format_level(row["term"].removeprefix(f"{covariate}="), covariate)
        return f"{title}: {level} vs {self.format_level(row['reference'], covariate)}"

    def format_subgroup(self, analysis_name: str) -> str:
        """Format a value of the `analysis` column, such as `os[ER=positive]`, without `name`."""
        parts = []
        for part in re.split(r"\]\[", analysis_name.removeprefix(self.name)[1:-1]):
            column, separator, level = part.partition("=")
            if separator:
                parts.append(f"{self.format_variable(column)} = {self.format_level(level, column)}")
            else:
                parts.append(part.replace("_", " "))
        return ", ".join(parts)

    def format_population(self, analysis_name: str | None = None) -> str:
        """Format the cohort, the `where` filter, and the subgroup in `analysis_name`, if any."""
        parts = [self.display.get_name(self.analysis.cohort)]
        if self.analysis.where:
            parts.append(f"where {self.analysis.where}")
        if analysis_name not in (None, self.name):
            parts.append(self.format_subgroup(str(analysis_name)))
        return ", ".join(parts)

    def describe_groups(self) -> str:
        """Return the sentences that name the patients, and say whether the groups are predicted."""
        text = f"The patients are those of {self.format_population()}, grouped by {self.by_title}."
        if self.analysis.by in self.predicted_subjects:
            study_title = self.display.get_name(self.analysis.by.partition(".")[0])
            text += (
                f" The groups are what the study {study_title} predicted from the slides, not the "
                "patients' labels."
            )
        return text

    def select_time_scale(self, outcome: Outcome, tables: Mapping[str, pl.DataFrame]) -> TimeScale:
        """Return the scale of the times of `outcome` in the survival analysis's `tables`."""
        stored_unit = tables["survival_groups"]["time_unit"].first()
        if not isinstance(stored_unit, str):
            return TimeScale(1, f"units of {format_time_columns(outcome, self.display)}")
        stored_days = DAYS_PER_UNIT[stored_unit]
        max_days = stored_days * tables["survival_curves"]["time"].to_numpy().max()
        is_long = max_days > _MIN_FOLLOW_UP_FOR_YEARS * DAYS_PER_UNIT["years"]
        default_unit = "years" if is_long else "months" if max_days > 180 else stored_unit
        unit = self.display.time_unit or default_unit
        return TimeScale(stored_days / DAYS_PER_UNIT[unit], unit)


def describe_variance_inflation(tests: pl.DataFrame) -> str:
    """Return a sentence with a leading space if one of `tests` has a notable correction, or ''."""
    inflation = max(tests["variance_inflation"].drop_nulls(), default=1)
    if inflation < _MIN_NOTABLE_INFLATION:
        return ""
    return (
        " Out-of-fold predictions are not independent of each other, so the p-values and intervals "
        f"allow for up to {inflation:.2g} times the usual variance."
    )


def format_endpoint(outcome: Outcome, display: Display) -> str:
    """Format the event of `outcome`, such as "OS", or "the event" if it is coded as censoring."""
    if outcome.event:
        return display.get_name(outcome.event)
    return f"event (not {display.get_name(str(outcome.censored))})"


def format_time_columns(outcome: Outcome, display: Display) -> str:
    """Format the columns that give the time of `outcome`."""
    time = outcome.time
    if isinstance(time, Dates):
        return f"{display.get_name(time.start)} to {' or '.join(map(display.get_name, time.end))}"
    return " or ".join(map(display.get_name, time))
