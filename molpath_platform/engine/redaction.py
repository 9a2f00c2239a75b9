"""Remove one person's identifiers from tables, text and JSON."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform.engine.store import Store, StoredTable
from molpath_platform.warehouse import unused_inputs

PLACEHOLDER = "[forgotten]"


@dataclass(frozen=True)
class PatientIdentity:
    """Hold every identifier by which stored state refers to one patient."""

    patient_ids: frozenset[str]
    """The id, in each spelling that was stored."""
    slides: frozenset[tuple[str, str]]
    """(cohort, slide_id)"""
    digests: frozenset[str]
    """The fingerprints of the slides, and the digests of their features."""

    @cached_property
    def slide_ids(self) -> frozenset[str]:
        """Return the ids of the patient's slides in all cohorts."""
        return frozenset(slide_id for _, slide_id in self.slides)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Compile a whole-word pattern for the ids: `A-1` does not match in `A-12` or `B-A-1`."""
        names = sorted(self.patient_ids | self.slide_ids, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, names))
        return re.compile(rf"(?<![\w-])(?:{alternatives})(?![\w-])", re.IGNORECASE)

    def match_rows(self, columns: pl.Schema) -> pl.Expr:
        """Return whether each row of a table with these `columns` is about the patient."""
        if columns == unused_inputs.TABLE.schema:
            return unused_inputs.match_patient_rows(self.patient_ids, self.slide_ids)
        if "patient_id" in columns:
            return pl.col("patient_id").is_in(list(self.patient_ids)).fill_null(False)
        if "slide_id" not in columns:
            return pl.lit(False)
        if "cohort" not in columns:
            return pl.col("slide_id").is_in(list(self.slide_ids))
        matches = (
            (pl.col("cohort") == cohort) & (pl.col("slide_id") == slide_id)
            for cohort, slide_id in self.slides
        )
        return pl.any_horizontal(pl.lit(False), *matches).fill_null(False)

    def redact_table(self, path: Path) -> pl.LazyFrame | None:
        """Return the Parquet table at `path` without the patient, or None if it has no trace."""
        table = pl.scan_parquet(path, glob=False)
        columns = table.collect_schema()
        replacements = {}
        if columns.get("reason") == pl.String:
            reasons = table.select("reason").drop_nulls().unique().collect().to_series()
            replacements = {
                reason: self.redact_value(reason)
                for reason in reasons
                if self.pattern.search(reason)
            }
        is_patient_row = self.match_rows(columns)
        if replacements:
            return table.filter(~is_patient_row).with_columns(
                pl.col("reason").replace(replacements)
            )
        has_rows = not table.filter(is_patient_row).head(1).collect().is_empty()
        return table.filter(~is_patient_row) if has_rows else None

    def redact_stored_table(self, store: Store, entry: StoredTable) -> StoredTable:
        """Return the table `entry` of `store` without the patient. Other shards are reused."""
        redacted_shards = {}
        for file in store.list_parquet_files(entry.file):
            redacted = self.redact_table(store.get_table_path(file))
            if redacted is not None:
                temporary_path = store.create_temporary_path()
                redacted.sink_parquet(temporary_path)
                redacted_shards[file] = store.put_shard(temporary_path)
        if not redacted_shards:
            return entry
        shards = [redacted_shards.get(shard.file, shard) for shard in store.read_shards(entry.file)]
        return store.put_shards(entry.table, shards)

    def redact_value(self, value: Any) -> Any:
        """Return a copy of the JSON-like `value`, with a placeholder for each id in its text."""
        match value:
            case str():
                return self.pattern.sub(PLACEHOLDER, value)
            case list():
                return [self.redact_value(item) for item in value]
            case dict():
                return {
                    self.redact_value(key): self.redact_value(item) for key, item in value.items()
                }
        return value
