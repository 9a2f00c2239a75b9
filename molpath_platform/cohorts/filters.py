"""Evaluate `where` conditions and apply a study's default slide exclusions."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import polars as pl

from molpath_platform.cohorts.patients import ColumnNotFoundError, Patients
from molpath_platform.errors import ConfigError, format_suggestion
from molpath_platform.warehouse.lineage import extract_column_names

SLIDE_COLUMNS = ("slide_id", "preparation", "tissue", "mpp", "format", "objective_power", "path")
# Group 1 is a dotted name that is not a function call. Quoted text matches without the group.
_DOTTED_NAME_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|\b([^\W\d]\w*(?:\.\w+)+)\b(?!\()""")


def evaluate_condition(
    condition: str, config_key: str, patients: Patients, slides: pl.DataFrame | None = None
) -> pl.Series:
    """Evaluate a SQL condition for each patient or each slide.

    Args:
        condition: A DuckDB expression over `cohort`, clinical columns, mutated genes and, if
            `slides` is passed, `SLIDE_COLUMNS`. Text comparisons are case-insensitive.
        config_key: The location of `condition` in the config, for error messages.
        patients: The cohort's patients.
        slides: One row per slide, with a `patient_id` column.

    Returns:
        One Boolean per row of `slides`, or per patient if `slides` is None. Null becomes False.

    Raises:
        ConfigError: `condition` is not one Boolean SQL expression, or names an unknown column.
    """
    rows = patients.frame.select("patient_id") if slides is None else slides
    columns = {name: rows[name] for name in ("patient_id", *SLIDE_COLUMNS) if name in rows.columns}
    columns["cohort"] = pl.Series("cohort", [patients.name] * len(rows), pl.String)
    expression = _quote_dotted_names(condition)
    query = f"SELECT ({expression}\n) FROM candidates"
    try:
        duckdb.SQLExpression(expression)  # It rejects text that would close the parenthesis.
        for name in extract_column_names(query) - columns.keys():
            try:
                covariate = patients.get_covariate(name)
            except ColumnNotFoundError:
                suggestion = format_suggestion(name, [*columns, *patients.frame.columns])
                raise ColumnNotFoundError(
                    f"{config_key}: no column {name!r} in {patients.source}. {suggestion} String "
                    "literals need single quotes."
                ) from None
            value_by_patient = dict(zip(patients.ids, covariate, strict=True))
            values = [value_by_patient.get(patient_id) for patient_id in rows["patient_id"]]
            columns[name] = pl.Series(values, dtype=covariate.dtype)
        with duckdb.connect(config={"enable_external_access": False}) as connection:
            connection.execute("SET default_collation = 'nocase'")
            connection.register("candidates", pl.DataFrame(columns))
            _check_operand_types(connection, query)
            result = connection.sql(query).select("coalesce(COLUMNS(*)::BOOLEAN, false)").pl()
            if result.shape != (len(rows), 1):
                raise duckdb.BinderException("it does not give one value for each row")
            return result.to_series()
    except duckdb.Error as error:
        raise ConfigError(
            f"{config_key}: {str(error).splitlines()[0]}. It must be a SQL condition, such as "
            "\"age >= 18 AND sex = 'female'\"."
        ) from None


def apply_default_exclusions(
    slides: pl.DataFrame, reasons: Sequence[str | None], *, keep_frozen: bool = False
) -> list[str | None]:
    """Exclude non-primary tissue, then frozen sections.

    Each rule applies only if a slide of the preferred type (primary tumour, then FFPE) is still
    included.

    Args:
        slides: One row per slide, with `tissue` and `preparation` columns.
        reasons: Each slide's existing exclusion reason, or None if it is included.
        keep_frozen: Whether to skip the second rule.

    Returns:
        A copy of `reasons` with the new exclusion reasons added.
    """
    reasons = _exclude_values(
        slides["tissue"], reasons, "primary", ("normal", "metastasis", "recurrence", "other")
    )
    if not keep_frozen:
        reasons = _exclude_values(slides["preparation"], reasons, "ffpe", ("frozen",))
    return reasons


def _check_operand_types(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    """Reject a condition, or an operand of AND, OR or NOT, that SQL would cast to Boolean.

    A column that holds only 0 and 1, or `true` and `false`, is accepted as a flag.
    """
    ((text,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree = json.loads(text)
    select_list = tree["statements"][0]["node"]["select_list"]
    for operand in list(_iterate_operands(select_list[0])):
        select_list[:] = [operand]
        ((operand_query,),) = connection.execute(
            "SELECT json_deserialize_sql(?::JSON)", [json.dumps(tree)]
        ).fetchall()
        values = connection.sql(operand_query).pl().to_series()
        is_flag = operand["class"] == "COLUMN_REF" and (
            values.dtype == pl.String or set(values.drop_nulls()) <= {0, 1}
        )
        if values.dtype != pl.Boolean and not is_flag:
            raise duckdb.BinderException(f"{values.name} is a value, not a comparison")


def _iterate_operands(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
        for child in node["children"]:
            yield from _iterate_operands(child)
    else:
        yield node


def _quote_dotted_names(condition: str) -> str:
    """Quote names such as `OS.time`, which SQL would parse as a table and a column."""
    return _DOTTED_NAME_PATTERN.sub(
        lambda match: f'"{match[1]}"' if match[1] else match[0], condition
    )


def _exclude_values(
    column: pl.Series,
    reasons: Sequence[str | None],
    preferred_value: str,
    excluded_values: tuple[str, ...],
) -> list[str | None]:
    """Exclude the slides with `excluded_values` if an included slide has `preferred_value`."""
    rows = list(zip(column.to_list(), reasons, strict=True))
    if not any(value == preferred_value and not reason for value, reason in rows):
        return list(reasons)
    return [
        reason or (f"{column.name} is {value}" if value in excluded_values else None)
        for value, reason in rows
    ]
