"""Parse time-to-event outcomes from duration, date and status columns."""

import re
from datetime import date, datetime

import polars as pl
from dateutil import parser as date_parser

from molpath_platform.cohorts.patients import Patients, convert_to_text
from molpath_platform.cohorts.spreadsheets import normalize_header
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.config.cohorts import DAYS_PER_UNIT
from molpath_platform.config.outcomes import Dates, Outcome
from molpath_platform.errors import InputError, format_list

# Inverted when the column is configured as `censored`.
_BOOLEAN_VALUES = {
    **dict.fromkeys(("1", "yes", "y", "true", "t"), True),
    **dict.fromkeys(("0", "no", "n", "false", "f"), False),
}
# By letters only. The same whether the column is configured as `event` or as `censored`.
_EVENT_BY_STATUS = {
    **dict.fromkeys(("dead", "deceased", "died", "death", "event", "uncensored"), True),
    **dict.fromkeys(("recurred", "recurrence", "relapse", "relapsed"), True),
    **dict.fromkeys(("progressed", "progression", "recurredprogressed", "deadwithtumor"), True),
    **dict.fromkeys(("alive", "living", "censored", "noevent", "aliveordeadtumorfree"), False),
    **dict.fromkeys(("diseasefree", "eventfree", "progressionfree", "recurrencefree"), False),
    **dict.fromkeys(("relapsefree", "norecurrence", "norelapse", "noprogression"), False),
    **dict.fromkeys(("notrecurred", "notprogressed", "notrelapsed"), False),
}
_CBIOPORTAL_STATUS_PATTERN = re.compile(r"([01]) ?: ?\D.*")
_SHORT_DATE_PATTERN = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-](\d{2}|\d{4})(?!\d)")


def read_outcome(patients: Patients, outcome: Outcome) -> pl.DataFrame:
    """Read each patient's follow-up time and event indicator.

    Args:
        patients: The cohort's patients.
        outcome: The names of the time and event columns.

    Returns:
        The columns `patient_id`, `time` (in the unit given by `get_days_per_unit`), `event` and
        `left_out`. Where `left_out` has an exclusion reason, `time` and `event` are null.

    Raises:
        InputError: A time, date or event value is invalid or ambiguous, or only the patients of
            one event status have times.
    """
    events = _parse_events(patients, outcome)
    if isinstance(outcome.time, Dates):
        times = _compute_durations(patients, outcome.time)
    else:
        time_columns = [patients.get_numeric_column(name) for name in outcome.time]
        rows = zip(events, time_columns[0], time_columns[-1], strict=True)
        times = [
            event_time if event else follow_up_time for event, event_time, follow_up_time in rows
        ]
    frame = pl.DataFrame(
        {"patient_id": patients.ids, "time": times, "event": events},
        {"patient_id": pl.String, "time": pl.Float64, "event": pl.Boolean},
    )
    _check_missing_times(patients, outcome, frame)
    exclusion_reason = (
        pl.when(pl.col("time").is_null() | pl.col("event").is_null())
        .then(pl.lit("no time or event"))
        .when(pl.col("time") < 0)
        .then(pl.lit("negative time"))
    )
    return frame.with_columns(left_out=exclusion_reason).with_columns(
        pl.when(pl.col("left_out").is_null()).then(pl.col(name)).alias(name)
        for name in ("time", "event")
    )


def get_days_per_unit(patients: Patients, outcome: Outcome) -> float | None:
    """Return the length in days of the time unit of `outcome`, or None if it is unknown.

    The unit is the `time_unit` of the cohort of `patients`. For dates, it defaults to days.
    """
    unit = patients.cohort.time_unit or ("days" if isinstance(outcome.time, Dates) else None)
    return DAYS_PER_UNIT[unit] if unit else None


def _check_missing_times(patients: Patients, outcome: Outcome, frame: pl.DataFrame) -> None:
    """Raise `InputError` if most of one event status lacks a time, and most of the other has one.

    Leaving those patients out would give curves of the other status alone.
    """
    for has_event in (False, True):
        times = frame.filter(pl.col("event") == has_event)["time"]
        other_times = frame.filter(pl.col("event") != has_event)["time"]
        if 2 * times.null_count() <= len(times) or 2 * other_times.count() <= len(other_times):
            continue
        time = outcome.time
        columns = (time.start, *time.end) if isinstance(time, Dates) else time
        raise InputError(
            f"{patients.source}: {times.null_count():,} of the {len(times):,} patients "
            f"{'with' if has_event else 'without'} an event have no time in "
            f"{format_list(columns)}, so the others alone would be analysed. Name the time to the "
            "event and the time to last follow-up. For a GDC download, add follow_up.tsv to "
            "`clinical`, and write `time: [days_to_death, days_to_follow_up]`."
        )


def _parse_events(patients: Patients, outcome: Outcome) -> list[bool | None]:
    column = patients.get_column(outcome.event or outcome.censored or "")
    values = [text and normalize_key(text) for text in convert_to_text(column)]
    distinct_values = {value for value in values if value is not None}
    location = f"{patients.source}: {column.name}"
    _check_event_coding(location, column.name, distinct_values, outcome)

    is_inverted = bool(outcome.censored)
    event_by_value = {value: flag != is_inverted for value, flag in _BOOLEAN_VALUES.items()}
    for value in distinct_values:
        if (status := normalize_header(value)) in _EVENT_BY_STATUS:
            event_by_value[value] = _EVENT_BY_STATUS[status]
        if match := _CBIOPORTAL_STATUS_PATTERN.fullmatch(value):
            event_by_value[value] = match[1] == "1"
    if invalid_values := sorted(distinct_values - event_by_value.keys()):
        raise InputError(
            f"{location} must be an event indicator (0/1, yes/no or Dead/Alive), but contains "
            f"{format_list(invalid_values, 4)}. Check that time and event are not swapped, or "
            "`recode` it."
        )
    return [None if value is None else event_by_value[value] for value in values]


def _check_event_coding(
    location: str, column_name: str, distinct_values: set[str], outcome: Outcome
) -> None:
    """Raise `InputError` if the values or the column name suggest inverted event coding."""
    if "2" in distinct_values and distinct_values <= {"1", "2"}:
        raise InputError(
            f"{location} is coded 1/2, so the event value is ambiguous. Map it to 0/1 on the "
            f"cohort, as in `recode: {{{column_name}: {{1: 0, 2: 1}}}}`."
        )
    if not outcome.event or distinct_values.isdisjoint(_BOOLEAN_VALUES):
        return
    if re.search(r"(?<!un)cens|cnsr", normalize_key(column_name)):
        raise InputError(
            f"{location} is named like a censoring flag, but is configured as `event`. If 1 means "
            f"censored, write `censored: {column_name}`. If 1 means the event, `rename` the column."
        )
    if re.search(r"alive|living", normalize_key(column_name)):
        raise InputError(
            f"{location} is named as if 1 meant alive, but is configured as `event`. If 1 means "
            f"alive, write `censored: {column_name}`. If 1 means the event, `rename` the column."
        )


def _compute_durations(patients: Patients, dates: Dates) -> list[float | None]:
    """Return the time from `dates.start` to the first non-missing `dates.end`, in `time_unit`."""
    column_names = (dates.start, *dates.end)
    columns = {name: convert_to_text(patients.get_column(name)) for name in column_names}
    column_by_text = {text: name for name, column in columns.items() for text in column if text}
    day_first = _is_day_first(patients, column_by_text)
    date_by_text = {
        text: _parse_date(patients, name, text, day_first) for text, name in column_by_text.items()
    }
    unit_days = DAYS_PER_UNIT[patients.cohort.time_unit or "days"]
    durations: list[float | None] = []
    for start, *ends in zip(*(columns[name] for name in column_names), strict=True):
        end = next(filter(None, ends), None)
        if start and end:
            durations.append((date_by_text[end] - date_by_text[start]).days / unit_days)
        else:
            durations.append(None)
    return durations


def _is_day_first(patients: Patients, column_by_text: dict[str, str]) -> bool:
    """Return the cohort's `date_order`, or infer it from date fields that exceed 12."""
    if patients.cohort.date_order:
        return patients.cohort.date_order == "day_first"
    day_first = False
    month_first = False
    order_dependent_dates = []
    for text in column_by_text:
        if match := _SHORT_DATE_PATTERN.match(text):
            first_field = int(match[1])
            second_field = int(match[2])
            day_first |= first_field > 12
            month_first |= second_field > 12
            if first_field != second_field:
                order_dependent_dates.append(text)
    if day_first == month_first and order_dependent_dates:
        example = order_dependent_dates[0]
        raise InputError(
            f"{patients.source}: the day and month order of {example} in column "
            f"{column_by_text[example]} is ambiguous. Set `date_order: day_first` or "
            "`month_first` on the cohort, or write dates as 2024-01-31."
        )
    return day_first


def _parse_date(patients: Patients, column_name: str, text: str, day_first: bool) -> date:
    try:
        if match := _SHORT_DATE_PATTERN.match(text):
            day = match[1] if day_first else match[2]
            month = match[2] if day_first else match[1]
            year = match[3]
            date_format = "%d %m %Y" if len(year) == 4 else "%d %m %y"
            return datetime.strptime(f"{day} {month} {year}", date_format).date()
        # dateutil fills missing fields from `default`. An incomplete date therefore gives two
        # different results, and the unpacking raises ValueError.
        defaults = (datetime(1, 1, 1), datetime(3, 3, 3))
        (parsed_date,) = {date_parser.parse(text, default=default).date() for default in defaults}
        return parsed_date
    except ValueError, OverflowError:
        raise InputError(
            f"{patients.source}: {text!r} in column {column_name} is not a full date. Write it as "
            "2024-01-31."
        ) from None
