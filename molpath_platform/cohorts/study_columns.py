"""Read and convert the columns that a study's `covariates` and `subgroups` name."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from molpath_platform.cohorts.patients import Patients, convert_to_text
from molpath_platform.cohorts.values import (
    AMBIGUOUS_NUMBER_SUFFIX,
    find_canonical_spellings,
    format_number,
    get_class_key,
    is_plain_number,
    normalize_key,
)
from molpath_platform.errors import InputError
from molpath_platform.stats.levels import sort_levels

type ColumnValue = float | str | None

MISSING_LEVEL = "(missing)"
MAX_DISCRETE_VALUES = 10
"""A numeric column with more distinct values is continuous."""
_MAX_LEVELS = 200
_MAX_UNIQUE_LEVELS = 20
_DEFAULT_CUT_QUANTILES = (1 / 3, 2 / 3)
# A number as text, which may be censored (`>89`, `90+`) or have a unit (`12 mm`).
_MEASUREMENT_PATTERN = re.compile(
    r"(?:[<>]=?|[≤≥])?\s*(?P<number>[+-]?(?:0|[1-9]\d*)(?:\.\d+)?)"
    r"\s*\+?\s*(?P<unit>%|[^\W\d]+\.?)?"
)


def read_column_texts(patients: Patients, name: str) -> list[str | None]:
    """Return each patient's value of the covariate or subgroup `name`, as text.

    This is the only function that knows where such values come from.

    Raises:
        ColumnNotFoundError: The cohort has no such column or mutated gene.
        InputError: A patient has conflicting values, or the column holds the patient ids.
    """
    column = patients.get_column(name)
    if column.name == "patient_id":
        raise InputError(f"{name} identifies the patient, so it cannot be used. Remove it.")
    return convert_to_text(column)


def is_numeric_column(name: str, texts: Sequence[str | None]) -> bool:
    """Return whether the column `name` with the values `texts` holds numbers, not levels.

    A continuous column with a few typing errors is numeric, so that `parse_numbers` reports them.
    """
    distinct_texts = set(filter(None, texts))
    if normalize_key(name) == "site" or not distinct_texts:
        return False
    if all(map(is_plain_number, distinct_texts)):
        return True
    numbers = {_parse_measurement(text)[0] for text in distinct_texts} - {None}
    number_count = len(numbers) + sum(AMBIGUOUS_NUMBER_SUFFIX in text for text in distinct_texts)
    return number_count > max(MAX_DISCRETE_VALUES, len(distinct_texts) / 2)


def parse_numbers(patients: Patients, name: str, texts: Sequence[str | None]) -> list[ColumnValue]:
    """Convert the `texts` of the column `name` of `patients`. A bound such as `>89` counts as 89.

    Raises:
        InputError: A value is not a number, or the values have different units.
    """
    numbers: list[ColumnValue] = []
    text_by_unit: dict[str, str] = {}
    for patient_id, text in zip(patients.ids, texts, strict=True):
        number, unit = _parse_measurement(text or "")
        if text and number is None:
            raise InputError(
                f"{patients.source}: {name} must be numeric, but patient {patient_id} has "
                f"{text!r}. Correct it, or `recode` it."
            )
        if text and unit:
            text_by_unit.setdefault(unit, text)
        numbers.append(number)
    if len(text_by_unit) > 1:
        first, second, *_ = text_by_unit.values()
        raise InputError(
            f"{patients.source}: {name} has different units, as in {first!r} and {second!r}. "
            "Convert them to one unit."
        )
    return numbers


def check_level_count(name: str, texts: Sequence[str | None]) -> None:
    """Raise InputError if the categorical column `name` has about as many levels as `texts`."""
    keys = [get_class_key(text) for text in texts if text]
    limit = min(_MAX_LEVELS, max(_MAX_UNIQUE_LEVELS, len(keys) // 2))
    if len(set(keys)) > limit and normalize_key(name) != "site":
        raise InputError(
            f"{name} has {len(set(keys)):,} different values that are not numbers, in "
            f"{len(keys):,} patients, and the limit is {limit}. An id, a date or free text cannot "
            "be used. Merge the values with `recode`."
        )


def find_default_cuts(values: Sequence[ColumnValue]) -> tuple[float, ...]:
    """Return the tertiles of continuous `values`, or no cut points if there are few values."""
    numbers = [value for value in values if isinstance(value, float)]
    if len(set(numbers)) <= MAX_DISCRETE_VALUES:
        return ()
    cuts = np.quantile(numbers, _DEFAULT_CUT_QUANTILES, method="higher")
    # A cut point at the minimum would leave the first bin empty.
    next_smallest = sorted(set(numbers))[1]
    return tuple(sorted({float(f"{max(cut, next_smallest):.3g}") for cut in cuts}))


def assign_levels(
    values: Sequence[ColumnValue], cuts: Sequence[float]
) -> Mapping[ColumnValue, tuple[str, int]]:
    """Return the name and the position of the level of each of `values`, and of None.

    Args:
        values: Numbers or texts. Texts that differ only in letter case are one level.
        cuts: The ascending bin edges. If it is empty, each value is a level.
    """
    numbers = sorted({value for value in values if isinstance(value, float)})
    index_by_value: dict[ColumnValue, int]
    if cuts:
        edges = list(map(format_number, cuts))
        inner_names = (f"{low} to <{high}" for low, high in pairwise(edges))
        names = [f"<{edges[0]}", *inner_names, f">={edges[-1]}"]
        index_by_value = {number: bisect_right(cuts, number) for number in numbers}
    elif numbers:
        names = list(map(format_number, numbers))
        index_by_value = {number: index for index, number in enumerate(numbers)}
    else:
        texts = [value for value in values if isinstance(value, str)]
        spellings = find_canonical_spellings(texts)
        names = sort_levels(spellings.values())
        index_by_value = {text: names.index(spellings[get_class_key(text)]) for text in set(texts)}
    index_by_value[None] = len(names)
    names.append(MISSING_LEVEL)
    return {value: (names[index], index) for value, index in index_by_value.items()}


def _parse_measurement(text: str) -> tuple[float | None, str | None]:
    """Return the number in `text` and its unit in the singular, each None if there is none."""
    if is_plain_number(text):
        return float(text), None
    match = _MEASUREMENT_PATTERN.fullmatch(text)
    if match is None:
        return None, None
    return float(match["number"]), match["unit"] and match["unit"].casefold().rstrip("s.")
