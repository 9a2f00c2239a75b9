"""Table 1: the characteristics and outcomes of each group of analysed patients."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.clinical import load_patients
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.cohorts.outcomes import get_days_per_unit
from molpath_platform.cohorts.patients import ColumnNotFoundError, Patients, convert_to_text
from molpath_platform.cohorts.values import find_canonical_spellings, get_class_key
from molpath_platform.config.cohorts import DAYS_PER_UNIT
from molpath_platform.config.outcomes import Outcome
from molpath_platform.engine.context import StepContext
from molpath_platform.errors import ConfigError, InputError
from molpath_platform.exports.paper.population import PatientGroup
from molpath_platform.methods.registry import resolve_study_name
from molpath_platform.reports.content import ReportTable
from molpath_platform.stats.survival import fit_kaplan_meier
from molpath_platform.studies.model_store import TargetModel

type _Row = list[str]
"""A characteristic, its level, and a cell for each group."""

_MAX_LEVEL_COUNT = 12
_MAX_NUMERIC_LEVEL_COUNT = 6
_COMMON_COLUMN_PATTERNS = (
    r"age([ _]at[ _].*)?|diagnosis[ _]age",
    r"sex|gender",
    r"race([ _]category)?",
    r"(ajcc[ _])?(pathologic(al)?[ _])?(tumou?r[ _])?stage",
    r"(histologic(al)?[ _]|tumou?r[ _])?grade",
)
_NOTE = (
    "Cells give n (%) of all patients in the column, or the median (interquartile range). Median "
    "follow-up is the reverse Kaplan-Meier estimate."
)


def build_table_one(
    study: StudyResults, context: StepContext, groups: Sequence[PatientGroup]
) -> ReportTable:
    """Build the table, with a column for each of `groups`.

    Args:
        study: The study, whose config selects the characteristics.
        context: A context that can read the patients of the study's cohorts.
        groups: The analysed patients.

    Raises:
        ConfigError: `display.characteristics` names a column that no cohort of the study has.
    """
    display = study.display
    cohorts = {name: load_patients(context, name) for name in study.study.cohorts}
    patients = [cohorts[group.cohort].select_subset(group.patient_ids) for group in groups]
    rows = [
        ["Patients", "", *(f"{len(group.patient_ids):,}" for group in groups)],
        ["Slides", "", *(f"{group.slide_count:,}" for group in groups)],
    ]
    site_counts = [item.frame["site"].drop_nulls().n_unique() for item in patients]
    if any(site_counts):
        rows.append(["Sites", "", *(f"{count:,}" if count else "" for count in site_counts)])
    targets: dict[str, TargetModel] = {}
    for target in study.model.targets:
        if target.members and target.name:
            targets.setdefault(target.name.casefold(), target)
    described_names = set(targets)
    for name in _select_characteristics(study, patients):
        columns = _read_characteristic(study, name, patients)
        column_names = {column.name.casefold() for column in columns if column is not None}
        if column_names - described_names:
            described_names |= column_names
            rows += _describe_columns(study, name, columns)
    for target in targets.values():
        rows += _describe_target(study, target, groups, patients)
    headings = [f"{display.get_name(group.cohort)}, {group.split_title}" for group in groups]
    note = _NOTE if isinstance(study.study.target, Outcome) else _NOTE.partition(" Median")[0]
    return ReportTable("Table 1. Patients", ["Characteristic", "Level", *headings], rows, note=note)


def _select_characteristics(study: StudyResults, patients: Sequence[Patients]) -> list[str]:
    """Return `display.characteristics`, or else the usual columns and those that the study uses."""
    if study.display.characteristics:
        return list(study.display.characteristics)
    settings = study.study
    used_names = [*settings.covariates, *settings.baseline]
    used_names += (subgroup.column for subgroup in settings.subgroups)
    for analysis in study.config.survival.values():
        if resolve_study_name(study.config, analysis.by) == study.name:
            used_names += analysis.adjust
    names: list[str] = []
    for pattern in _COMMON_COLUMN_PATTERNS:
        for item in patients:
            matches = (
                name
                for name in (*used_names, *item.frame.columns)
                if re.fullmatch(pattern, name.rpartition(".")[2], re.IGNORECASE)
            )
            names += islice(matches, 1)
    return [name for name in dict.fromkeys((*names, *used_names)) if name.casefold() != "site"]


def _read_characteristic(
    study: StudyResults, name: str, patients: Sequence[Patients]
) -> list[pl.Series | None]:
    """Return each group's column `name`, or None where its cohort has no valid such column."""
    is_requested = bool(study.display.characteristics)
    columns: list[pl.Series | None] = []
    problem = None
    for item in patients:
        try:
            columns.append(item.get_covariate(name))
        except (ColumnNotFoundError, InputError) as error:
            if is_requested and isinstance(error, InputError):
                raise
            columns.append(None)
            problem = error
    if is_requested and all(column is None for column in columns):
        raise ConfigError(f"display.characteristics: {problem}")
    return columns


def _describe_columns(
    study: StudyResults, name: str, columns: Sequence[pl.Series | None], levels: Sequence[str] = ()
) -> Iterator[_Row]:
    """Yield the rows of one characteristic. It is categorical if it has `levels`, in that order."""
    title = study.display.get_name(name)
    filled = [column for column in columns if column is not None and column.count()]
    if not filled:
        return
    is_numeric = not levels and all(column.dtype.is_numeric() for column in filled)
    if is_numeric and pl.concat(filled).drop_nulls().n_unique() > _MAX_NUMERIC_LEVEL_COUNT:
        yield [title, "Median (IQR)", *map(_format_quartiles, columns)]
    else:
        yield from _count_levels(study, name, columns, levels)
    if any(column is not None and column.has_nulls() for column in columns):
        cells = (
            "" if column is None else _format_count(column.null_count(), len(column))
            for column in columns
        )
        yield [title, "Missing", *cells]


def _count_levels(
    study: StudyResults, name: str, columns: Sequence[pl.Series | None], levels: Sequence[str]
) -> Iterator[_Row]:
    texts = [[] if column is None else convert_to_text(column) for column in columns]
    spellings = find_canonical_spellings([*levels, *(text for item in texts for text in item)])
    counters = [Counter(get_class_key(text) for text in item if text) for item in texts]
    totals = sum(counters, Counter[str]())
    keys = list(map(get_class_key, levels))
    if not levels:
        keys = list(totals)
        if len(keys) > _MAX_LEVEL_COUNT:
            # A value that one patient alone has may be an identifier.
            keys = [key for key, count in totals.most_common(_MAX_LEVEL_COUNT - 1) if count > 1]
        keys.sort(key=_get_sort_key)
    keys_by_title = [(study.display.get_name(spellings[key], name), [key]) for key in keys]
    if other_keys := list(totals.keys() - keys):
        keys_by_title.append((f"Other ({len(other_keys):,} values)", other_keys))
    for level_title, level_keys in keys_by_title:
        cells = (
            _format_count(sum(counter[key] for key in level_keys), len(item)) if counter else ""
            for counter, item in zip(counters, texts, strict=True)
        )
        yield [study.display.get_name(name), level_title, *cells]


def _describe_target(
    study: StudyResults,
    target: TargetModel,
    groups: Sequence[PatientGroup],
    patients: Sequence[Patients],
) -> Iterator[_Row]:
    name = target.name or ""
    labels = [group.labels.filter(target=name) for group in groups]
    outcome = study.study.target
    if not isinstance(outcome, Outcome):
        columns = [
            rows["label"] if target.classes else rows["label"].cast(pl.Float64) for rows in labels
        ]
        yield from _describe_columns(study, name, columns, target.classes)
        return
    labels = [rows.drop_nulls("time") for rows in labels]
    title = study.display.get_name(name)
    event_cells = (_format_count(int(rows["event"].sum()), len(rows)) for rows in labels)
    yield [title, "Events", *event_cells]
    # `labels` has days only where the cohort's unit is known.
    has_unit = all(get_days_per_unit(item, outcome) for item in patients)
    unit = (study.display.time_unit or "years") if has_unit else None
    follow_ups = []
    for rows in labels:
        time = rows["time"].to_numpy() / (DAYS_PER_UNIT[unit] if unit else 1)
        if not len(rows):
            follow_ups.append("")
        elif median := fit_kaplan_meier(time, ~rows["event"].to_numpy()).compute_median()[0]:
            follow_ups.append(_format_value(median))
        else:
            follow_ups.append("not reached")
    yield [title, f"Median follow-up ({unit})" if unit else "Median follow-up", *follow_ups]


def _get_sort_key(text: str) -> list[tuple[int, str]]:
    """Order numbers inside `text` by their value, so that `T2` precedes `T10`."""
    return [(int(digits or -1), rest) for digits, rest in re.findall(r"(\d*)(\D*)", text)]


def _format_count(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})" if total else ""


def _format_quartiles(column: pl.Series | None) -> str:
    if column is None or not column.count():
        return ""
    low, median, high = np.quantile(column.drop_nulls().to_numpy(), [0.25, 0.5, 0.75]).tolist()
    separator = " to " if low < 0 else "–"
    return f"{_format_value(median)} ({_format_value(low)}{separator}{_format_value(high)})"


def _format_value(value: float) -> str:
    return f"{value:z.3g}" if abs(value) < 100 else f"{value:,.0f}"
