"""Asset metadata for the Dagster UI: columns, row counts, previews, headline metrics and images."""

import base64
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urljoin

import dagster as dg
import polars as pl

from molpath_platform.assets.plan import CLINICAL, format_study_key
from molpath_platform.defs.headline import build_headline_numbers, read_headlines
from molpath_platform.defs.names import SET_ASIDE_CHECK, escape_unprintable
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset
from molpath_platform.engine.store import MaterializationRecord, Store
from molpath_platform.errors import SlideFailureCode
from molpath_platform.paths import REPORTS_URL_VARIABLE, VIEWER_PATH, format_viewer_url
from molpath_platform.warehouse.schema import Table

COMPUTED = "Computed."
UNCHANGED = "Unchanged, since its inputs are the same."
_LEADERBOARD_KEY = "sql/leaderboard"
_CLINICAL_TABLE = "_patients"
_SLIDE_FAILURE_COLUMNS = ("slide_id", "reason_code", "reason")
_PREVIEW_ROW_COUNT = 10
_PREVIEW_COLUMN_COUNT = 25
_VIEWER_TABLES = {"slide_files", "patches", "normalized_tiles", "embeddings", "nuclei", "reviews"}
_PREVIEW_TEXT_CHARS = 80
_PREVIEW_LIST_LENGTH = 4
_MAX_REPEATED_SLIDE_COUNT = 200


def get_study_name(asset: Asset, asset_name: str) -> str | None:
    """Return the study whose asset `asset_name`, such as `report`, is `asset`, if there is one."""
    *_, study_name, _ = f"/{asset.key}".split("/")
    is_match = asset.key == format_study_key(study_name, asset_name) and not asset.is_user_defined
    return study_name if is_match else None


def get_main_table(asset: Asset, record: MaterializationRecord) -> str | None:
    """Return the name of the table that represents `record` of `asset`, if it has tables."""
    if asset.key == CLINICAL:
        return _CLINICAL_TABLE
    return next(iter(record.tables if asset.is_user_defined else asset.tables), None)


def build_definition_metadata(asset: Asset, tables: Mapping[str, Table]) -> dict[str, Any]:
    """Build the static metadata of `asset`: its links, and its columns from `tables`."""
    metadata: dict[str, Any] = {"tables": ", ".join(asset.tables)} if asset.tables else {}
    if asset.tables and asset.tables[0] in tables and asset.key != CLINICAL:
        columns = [
            dg.TableColumn(column.name, column.sql_type, column.description)
            for column in tables[asset.tables[0]].columns
        ]
        metadata["dagster/column_schema"] = dg.TableSchema(columns)
    if reports_url := os.environ.get(REPORTS_URL_VARIABLE):
        metadata |= {
            name: dg.MetadataValue.url(url) for name, url in _list_links(asset, reports_url)
        }
    return metadata


def _list_links(asset: Asset, reports_url: str) -> Iterator[tuple[str, str]]:
    """Yield the caption and the URL of each page that shows the output of `asset`."""
    report_study = get_study_name(asset, "report")
    if report_study:
        yield "open the report", f"{reports_url}/{quote(report_study)}.html"
    study_name = report_study or get_study_name(asset, "predictions")
    if study_name or not _VIEWER_TABLES.isdisjoint(asset.tables):
        yield (
            "open the viewer",
            format_viewer_url(urljoin(reports_url, VIEWER_PATH), study=study_name),
        )


def build_record_metadata(
    project: Project, asset: Asset, record: MaterializationRecord, outcome: str
) -> dict[str, Any]:
    """Build the metadata of a materialization.

    Args:
        project: The project that stores the files.
        asset: The materialized asset.
        record: Its record.
        outcome: COMPUTED or UNCHANGED.
    """
    metadata: dict[str, Any] = {"outcome": outcome}
    if project.config.simulated:
        metadata["data"] = "Simulated."
    metadata |= build_headline_metadata(project, asset)
    if "model_version" in record.data:
        metadata["model_version"] = record.data["model_version"]
    if "report" in record.data:
        metadata["report"] = dg.MetadataValue.path(project.root / record.data["report"])
    if record.warnings:
        metadata["notes"] = escape_unprintable(" ".join(record.warnings))
    slides = read_set_aside_slides(project.store, asset, record)
    if slides is not None and len(slides) > _MAX_REPEATED_SLIDE_COUNT:
        metadata["slides set aside"] = f"The check {SET_ASIDE_CHECK} lists all {len(slides):,}."
    elif slides is not None and len(slides):
        metadata["slides set aside"] = build_table_value(slides)
    metadata |= _build_table_metadata(project.store, asset, record)
    if "total_rows" in record.data:
        metadata["dagster/row_count"] = record.data["total_rows"]
    for title, file in record.pictures.items():
        if (project.root / file).exists():
            content = (project.root / file).read_bytes()
            image_format = "png" if content.startswith(b"\x89PNG") else "jpeg"
            metadata[title] = dg.MetadataValue.md(
                f"![](data:image/{image_format};base64,{base64.b64encode(content).decode()})"
            )
    return metadata


def build_headline_metadata(project: Project, asset: Asset) -> dict[str, Any]:
    """Return the headline metrics if `asset` is a study's `metrics` or the leaderboard."""
    study_name = get_study_name(asset, "metrics")
    if study_name is None and asset.key != _LEADERBOARD_KEY:
        return {}
    headlines = read_headlines(
        project.store, [study_name] if study_name else project.config.studies
    )
    if headlines.is_empty():
        return {}
    numbers = build_headline_numbers(headlines, names_study=study_name is None)
    return {"headline metrics": build_table_value(headlines), **numbers}


def build_preview_value(frame: pl.LazyFrame) -> dg.TableMetadataValue:
    """Return the first rows and columns of `frame`, with long values shortened."""
    rows = frame.head(_PREVIEW_ROW_COUNT).collect()
    return build_table_value(rows[:, :_PREVIEW_COLUMN_COUNT], _PREVIEW_TEXT_CHARS)


def build_table_value(frame: pl.DataFrame, max_chars: int | None = None) -> dg.TableMetadataValue:
    """Convert `frame` to a table that the UI shows as plain text, cut at `max_chars` a cell."""
    records = [
        dg.TableRecord({name: _format_cell(value, max_chars) for name, value in row.items()})
        for row in frame.iter_rows(named=True)
    ]
    columns = [dg.TableColumn(name, str(dtype)) for name, dtype in frame.schema.items()]
    return dg.MetadataValue.table(records, dg.TableSchema(columns))


def list_slide_failure_tables(store: Store, asset: Asset) -> list[str]:
    """Return the tables of `asset` that give reasons for setting slides aside."""
    return [
        name
        for name in asset.tables
        if name in store.tables and store.tables[name].schema.keys() >= {*_SLIDE_FAILURE_COLUMNS}
    ]


def read_set_aside_slides(
    store: Store, asset: Asset, record: MaterializationRecord
) -> pl.DataFrame | None:
    """Return the slides that `record` sets aside, or None if `asset` never sets any aside."""
    frames = [
        store.scan_table(record, name).select(_SLIDE_FAILURE_COLUMNS)
        for name in list_slide_failure_tables(store, asset)
    ]
    if not frames:
        return None
    intended_codes = [SlideFailureCode.EXCLUDED.value, SlideFailureCode.REVIEWED.value]
    is_unintended = ~pl.col("reason_code").is_in(intended_codes, nulls_equal=True)
    return pl.concat(frames).drop_nulls("reason").filter(is_unintended).collect()


def _build_table_metadata(
    store: Store, asset: Asset, record: MaterializationRecord
) -> dict[str, Any]:
    main_table = get_main_table(asset, record)
    if main_table is None:
        return {}
    main_rows = store.scan_table(record, main_table)
    metadata = {
        "dagster/row_count": record.rows[main_table],
        "dagster/column_schema": _build_schema(store.tables.get(main_table), main_rows),
        "preview": build_preview_value(main_rows),
    }
    for name, row_count in record.rows.items():
        if name != main_table and not name.startswith("_"):
            metadata[f"rows in {name}"] = row_count
            if row_count:
                metadata[f"preview of {name}"] = build_preview_value(store.scan_table(record, name))
    return metadata


def _build_schema(table: Table | None, frame: pl.LazyFrame) -> dg.TableSchema:
    declared_columns = table.columns if table else ()
    columns_by_name = {column.name: column for column in declared_columns}
    columns = []
    for name, dtype in frame.collect_schema().items():
        if column := columns_by_name.get(name):
            columns.append(dg.TableColumn(name, column.sql_type, column.description))
        else:
            columns.append(dg.TableColumn(name, str(dtype)))
    return dg.TableSchema(columns)


def _format_cell(value: object, max_chars: int | None) -> str | int | float | bool | None:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):  # The UI parses cells as JSON.
        return float(f"{value:.6g}")
    if isinstance(value, list):
        items = [str(_format_cell(item, max_chars)) for item in value[:_PREVIEW_LIST_LENGTH]]
        value = f"[{', '.join(items + ['…'] * (len(value) > len(items)))}]"
    text = str(value)
    if max_chars is not None and len(text) > max_chars:
        text = f"{text[:max_chars]}…"
    return escape_unprintable(text)
