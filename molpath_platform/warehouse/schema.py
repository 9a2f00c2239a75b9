"""Types and shared columns for declaring warehouse tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

type Row = dict[str, Any]
"""The values of one table row, by column name."""

_POLARS_TYPES: dict[str, pl.DataType] = {
    "VARCHAR": pl.String(),
    "BOOLEAN": pl.Boolean(),
    "INTEGER": pl.Int32(),
    "BIGINT": pl.Int64(),
    "FLOAT": pl.Float32(),
    "DOUBLE": pl.Float64(),
    "TIMESTAMP": pl.Datetime("us"),
}
_POLARS_TYPES |= {f"{name}[]": pl.List(dtype) for name, dtype in _POLARS_TYPES.items()}
MODEL_COLUMNS = """
    study VARCHAR The study's name in molpath.yaml.
    target VARCHAR The column or gene that is predicted.
    variant VARCHAR Null for the study's main result; else a preparation or a further model.
    model_version VARCHAR The model's version, derived from its content."""
ANALYSIS = """
    analysis VARCHAR The name in molpath.yaml, with any subgroup or biomarker in brackets."""
INTERVAL = """
    ci_low DOUBLE The lower bound of the 95% interval.
    ci_high DOUBLE The upper bound of the 95% interval."""
REASON = """
    reason VARCHAR Why there is no result. Null when there is one."""
COHORT = """
    cohort VARCHAR The cohort's name in molpath.yaml."""
PATIENT = f"""{COHORT}
    patient_id VARCHAR The patient id. Equal ids in different cohorts identify the same patient."""
SLIDE_ID = """
    slide_id VARCHAR The slide's file name without the extension."""
TILED_SLIDE = f"""{COHORT}
    tiling VARCHAR The tile settings: size, µm/px and stain.{SLIDE_ID}"""
TILE_POSITION = """
    x INTEGER The tile's left edge in level-0 pixels. Null if a feature file has no coordinates.
    y INTEGER The tile's top edge in level-0 pixels."""
STUDY = """
    study VARCHAR The study's name in molpath.yaml."""
SPLIT = """
    split VARCHAR cv (out of fold), test (held out), applied, seen (trained on) or discovery."""
P_VALUE = """
    p DOUBLE The two-sided p-value."""
REASON_CODE = """
    reason_code VARCHAR The category of `reason`, such as unreadable, no_tissue or duplicate."""


@dataclass(frozen=True)
class Column:
    """The declaration of a table column."""

    name: str
    sql_type: str
    description: str


@dataclass(frozen=True)
class Table:
    """The declaration of a warehouse table."""

    description: str
    layout: str
    """One line per column: name, SQL type and description."""
    query: str | None = None
    """Set for a table that is derived from others when the warehouse is published."""
    is_open: bool = False
    """Whether user-defined columns may follow the declared columns."""
    has_history: bool = False
    """Whether the warehouse also has a `_history` table with the rows of all model versions."""

    @property
    def columns(self) -> list[Column]:
        """Return the columns that `layout` declares."""
        lines = filter(str.strip, self.layout.splitlines())
        return [Column(*line.split(maxsplit=2)) for line in lines]

    @property
    def comments(self) -> dict[str, str]:
        """Return the column descriptions by column name."""
        return {column.name: column.description for column in self.columns}

    @cached_property
    def schema(self) -> pl.Schema:
        """Return the Polars schema of the declared columns."""
        return pl.Schema({column.name: _POLARS_TYPES[column.sql_type] for column in self.columns})

    def build_frame(self, rows: Sequence[Row]) -> pl.DataFrame:
        """Build a frame with this table's schema from `rows`. Missing values become null."""
        undeclared_names = {key for row in rows for key in row} - set(self.schema)
        assert not undeclared_names, f"undeclared columns: {undeclared_names}"
        return self.conform_frame(pl.DataFrame(rows, self.schema, strict=False))

    def conform_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Order and cast the columns of `frame` as declared. Missing values and NaN become null."""
        schema = self.schema
        undeclared_names = [name for name in frame.columns if name not in schema]
        assert self.is_open or not undeclared_names, f"undeclared columns: {undeclared_names}"
        null_columns = (pl.lit(None).alias(name) for name in schema if name not in frame.columns)
        frame = frame.with_columns(null_columns).head(frame.height)
        columns = []
        for name, dtype in schema.items():
            column = frame[name].cast(dtype)
            columns.append(column.fill_nan(None) if dtype.is_float() else column)
        return pl.DataFrame(columns + [frame[name] for name in undeclared_names])
