"""Content-addressed tables, and the records of the inputs and outputs of each step."""

import json
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform.engine.parquet_files import (
    ROW_GROUP_SIZE,
    Frames,
    iterate_row_groups,
    write_row_groups,
)
from molpath_platform.engine.shard_index import (
    INDEX_SUFFIX,
    Shard,
    describe_shard,
    format_index,
    read_index,
)
from molpath_platform.errors import ConfigError, DamagedFileError
from molpath_platform.files import (
    PARTIAL_SUFFIX,
    compute_digest,
    compute_file_digest,
    write_atomically,
    write_bytes,
)
from molpath_platform.integrity import (
    DigestCache,
    read_rebuildable_json,
    write_checked_json,
)
from molpath_platform.paths import REPORTS_NAME, STATE_NAME
from molpath_platform.warehouse.schema import Table

type Rows = Frames | Path | StoredTable
"""A table: its rows, a Parquet file to move into the store, or a table that is stored already."""

FORMAT_VERSION = 2
SOURCE_PREFIX = "source:"
"""The prefix of the keys of `MaterializationRecord.inputs` that are source files."""


@dataclass(frozen=True)
class StoredTable:
    """Describe a stored table. Fields are stored by name."""

    table: str
    file: str
    """The path in the project of its Parquet file, or of the index of its shards."""
    rows: int


@dataclass(frozen=True)
class MaterializationRecord:
    """Describe the inputs and outputs of a materialization. Fields are stored by name."""

    inputs: dict[str, str]
    versions: dict[str, str]
    """The output's version, by facet."""
    tables: dict[str, str]
    """Each table's Parquet file, or the index of its shards."""
    rows: dict[str, int]
    data: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    pictures: dict[str, str] = field(default_factory=dict)
    checks: dict[str, str | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    cached: list[str] = field(default_factory=list)
    """The keys of the cache entries that the step used, which pruning keeps."""
    is_partial: bool = False
    """Whether a slide is missing because of a transient failure, so that the step is retried."""
    at: float = field(default_factory=time.time)
    digests: dict[str, str] = field(default_factory=dict)
    """The digests of `files`. The file name of a table or picture is its digest."""
    loss_scopes: dict[str, str] = field(default_factory=dict)
    """For each check of lost inputs, a digest of the settings that selected those inputs."""

    @property
    def stored_files(self) -> list[str]:
        """Return the files under `tables/` that the record names, without the shards of indexes."""
        return [*self.tables.values(), *self.pictures.values()]

    @property
    def sources(self) -> dict[str, str]:
        """Return the fingerprints, by name, of the source files that the step read."""
        return {
            key.removeprefix(SOURCE_PREFIX): fingerprint
            for key, fingerprint in self.inputs.items()
            if key.startswith(SOURCE_PREFIX)
        }


@dataclass(frozen=True)
class Failure:
    """Describe a failed attempt to run a step. Fields are stored by name."""

    inputs: dict[str, str]
    message: str
    exit_status: int
    is_transient: bool
    """Whether the cause is outside the inputs, so that a retry may succeed."""
    is_fatal: bool = False
    """Whether the cause, such as a full disk, stops the run and prevents publication."""
    failed_at_s: float = field(default_factory=time.time)


class Store:
    """Read and write the state of the project at `root`. Stored paths are relative to it."""

    def __init__(self, root: Path, tables: Mapping[str, Table]) -> None:
        """Open the store of the project at `root`, whose declared tables are `tables`."""
        self.root = root
        self.tables = tables
        self.state = root / STATE_NAME
        self.cache = self.state / "cache"
        self.models = self.state / "models"
        self.digests = DigestCache(root)
        self._marker_path = self.state / "format.json"
        version = read_rebuildable_json(self._marker_path).get("version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(
                f"{self._marker_path} has format {version}, from a newer MolPath. Upgrade."
            )

    def initialize_files(self) -> None:
        """Write the store's fixed files where they are missing or damaged."""
        fixed_files = {
            self._marker_path: json.dumps({"version": FORMAT_VERSION}).encode(),
            self.state / ".gitignore": b"*\n",
        }
        for path, content in fixed_files.items():
            if not path.exists() or path.read_bytes() != content:
                write_bytes(path, content)

    def get_record(self, step_id: str) -> MaterializationRecord | None:
        """Return the step's record. A damaged one counts as absent, so the step runs again."""
        return _read_outcome(self._get_outcome_path("records", step_id), MaterializationRecord)

    def get_failure(self, step_id: str) -> Failure | None:
        """Return the failure of the step's last attempt, if it failed."""
        return _read_outcome(self._get_outcome_path("failures", step_id), Failure)

    def commit_outcome(self, step_id: str, outcome: MaterializationRecord | Failure) -> None:
        """Store `outcome` for the step `step_id`. A record also clears any earlier failure."""
        kind = "records" if isinstance(outcome, MaterializationRecord) else "failures"
        write_checked_json(self._get_outcome_path(kind, step_id), vars(outcome))
        if isinstance(outcome, MaterializationRecord):
            self.clear_failure(step_id)

    def clear_failure(self, step_id: str) -> None:
        """Delete the stored failure of the step `step_id`, if there is one."""
        self._get_outcome_path("failures", step_id).unlink(missing_ok=True)

    def delete_record(self, step_id: str) -> None:
        """Make the step count as never built."""
        self._get_outcome_path("records", step_id).unlink(missing_ok=True)

    def iterate_records(self) -> Iterator[MaterializationRecord]:
        """Yield every record. Raise DamagedFileError for one that cannot be read."""
        for path in self.state.glob("records/*.json"):
            record = _read_outcome(path, MaterializationRecord)
            if record is None:
                raise DamagedFileError(path)
            yield record

    def retain_steps(self, step_ids: Collection[str]) -> list[MaterializationRecord]:
        """Delete unreadable outcomes and those of other steps. Return the deleted records."""
        deleted_records = []
        for kind, outcome_type in (("records", MaterializationRecord), ("failures", Failure)):
            retained_paths = {self._get_outcome_path(kind, step_id) for step_id in step_ids}
            for path in list(self.state.glob(f"{kind}/*.json")):
                outcome = _read_outcome(path, outcome_type)
                if outcome is None or path not in retained_paths:
                    path.unlink()
                    if isinstance(outcome, MaterializationRecord):
                        deleted_records.append(outcome)
        return deleted_records

    def find_damaged_file(self, record: MaterializationRecord) -> str | None:
        """Return a file of `record` that is missing or has changed, or None if all are intact."""
        for file in record.stored_files:
            if damaged_file := self.find_damaged_table_file(file):
                return damaged_file
        for file in record.files:
            if file in record.digests:
                if self.digests.get_digest(file) != record.digests[file]:
                    return file
            elif not (self.root / file).exists():
                return file
        return None

    def is_complete(self, record: MaterializationRecord) -> bool:
        """Return whether every file of `record` is intact."""
        return self.find_damaged_file(record) is None

    def find_damaged_table_file(self, file: str) -> str | None:
        """Return the stored `file`, or a shard that it lists, if that is missing or has changed."""
        if not self.digests.is_table_intact(file):
            return file
        shard_files = self.list_parquet_files(file)
        return next((name for name in shard_files if not self.digests.is_table_intact(name)), None)

    def get_table_path(self, file: str) -> Path:
        """Return the path of the stored `file`, or raise DamagedFileError."""
        if not self.digests.is_table_intact(file):
            raise DamagedFileError(self.root / file)
        return self.root / file

    def list_parquet_files(self, file: str, slide_id: object = None) -> list[str]:
        """Return the Parquet files of a table, without verifying them.

        Args:
            file: The table's only file, or the index of its shards.
            slide_id: If set, leave out the shards without rows of this slide, but return one.

        Raises:
            DamagedFileError: The index is missing or damaged.
        """
        if not file.endswith(INDEX_SUFFIX):
            return [file]
        shards = self.read_shards(file)
        files = [shard.file for shard in shards if slide_id is None or slide_id in shard.slide_ids]
        return files or [shards[0].file]

    def get_table_paths(self, file: str, slide_id: object = None) -> list[Path]:
        """Verify the result of `list_parquet_files` with these arguments, and return the paths."""
        return [self.get_table_path(name) for name in self.list_parquet_files(file, slide_id)]

    def read_shards(self, file: str) -> Sequence[Shard]:
        """Return the shards that the index `file` lists, or the Parquet `file` as the only one."""
        path = self.get_table_path(file)
        return (
            read_index(path) if path.suffix == INDEX_SUFFIX else [describe_shard(self.root, file)]
        )

    def scan_table(
        self, record: MaterializationRecord, name: str, slide_id: object = None
    ) -> pl.LazyFrame:
        """Lazily scan a table. A declared column that an earlier release did not store is null.

        Args:
            record: The record of the step that wrote the table.
            name: The table's name.
            slide_id: If set, the scan skips the shards without this slide. It filters no rows.
        """
        frame = pl.scan_parquet(self.get_table_paths(record.tables[name], slide_id), glob=False)
        if name not in self.tables:
            return frame
        stored_schema = frame.collect_schema()
        declared_schema = self.tables[name].schema
        null_columns = (
            pl.lit(None, dtype).alias(column)
            for column, dtype in declared_schema.items()
            if column not in stored_schema
        )
        widened_columns = (
            pl.col(column).cast(pl.Float64)
            for column, dtype in stored_schema.items()
            if dtype == pl.Float32 and declared_schema.get(column) == pl.Float64
        )
        return frame.with_columns(*null_columns, *widened_columns)

    def restart_grace_period(self, file: str) -> None:
        """Set the mtime of the stored table `file` to now, which delays its deletion."""
        if self.digests.is_table_intact(file):
            path = self.root / file
            path.touch()
            self.digests.add_digest(path, path.stem)

    def compute_digests(self, paths: Iterable[Path]) -> dict[str, str]:
        """Return the digests of `paths` by relative name. Reports, which are marked, get none."""
        files = (self.get_relative_path(path) for path in paths)
        digests = {
            file: self.digests.get_digest(file)
            for file in files
            if not file.startswith(f"{REPORTS_NAME}/")
        }
        return {file: digest for file, digest in digests.items() if digest is not None}

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the project root, or unchanged if it is outside the root."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def create_temporary_path(self) -> Path:
        """Return a unique temporary path in the table directory, which is created if missing."""
        (self.state / "tables").mkdir(parents=True, exist_ok=True)
        return self.state / "tables" / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"

    def put_bytes(self, content: bytes, suffix: str) -> str:
        """Store `content` under its digest and `suffix`, and return the relative path."""
        temporary_path = self.create_temporary_path()
        temporary_path.write_bytes(content)
        return self._move_into_store(temporary_path, suffix)

    def put_table(self, name: str, rows: Rows, previous_file: str | None = None) -> tuple[str, int]:
        """Store `rows` of the table `name`. Return the relative path and the row count.

        Args:
            name: The table's name.
            rows: The table's content.
            previous_file: The step's last file of this table. It is kept if it only lacks columns
                that are null in `rows`, so that a release that adds a column makes no child stale.
        """
        import pyarrow.parquet as pq

        if isinstance(rows, StoredTable):
            return rows.file, rows.rows
        temporary_path = rows if isinstance(rows, Path) else self.spool_rows(name, rows)
        row_count = pq.read_metadata(temporary_path).num_rows
        if (
            previous_file
            and row_count <= ROW_GROUP_SIZE  # The comparison loads both files.
            and self._lacks_only_null_columns(name, previous_file, temporary_path)
        ):
            temporary_path.unlink()
            return previous_file, row_count
        return self._move_into_store(temporary_path, ".parquet"), row_count

    def spool_rows(self, name: str, rows: Frames) -> Path:
        """Stream `rows` of the table `name` to a temporary Parquet file, and return its path."""
        temporary_path = self.create_temporary_path()
        write_row_groups(temporary_path, iterate_row_groups(self.tables.get(name), rows))
        return temporary_path

    def put_shard(self, temporary_path: Path) -> Shard:
        """Move the Parquet file at `temporary_path` into the store."""
        return describe_shard(self.root, self._move_into_store(temporary_path, ".parquet"))

    def put_shards(self, name: str, shards: Sequence[Shard]) -> StoredTable:
        """Combine one or more `shards` into the table `name`. A single shard needs no index."""
        shards = [shard for shard in shards if shard.rows] or shards[:1]
        if len(shards) == 1:
            return StoredTable(name, shards[0].file, shards[0].rows)
        index_file = self.put_bytes(format_index(shards), INDEX_SUFFIX)
        return StoredTable(name, index_file, sum(shard.rows for shard in shards))

    def _lacks_only_null_columns(self, name: str, file: str, new_path: Path) -> bool:
        table = self.tables.get(name)
        if table is None or file.endswith(INDEX_SUFFIX) or not self.digests.is_table_intact(file):
            return False
        previous_rows = pl.scan_parquet(self.root / file, glob=False)
        if not previous_rows.collect_schema().keys() < table.schema.keys():
            return False
        new_rows = pl.read_parquet(new_path, glob=False)
        return table.conform_frame(previous_rows.collect()).equals(new_rows)

    def _move_into_store(self, temporary_path: Path, suffix: str) -> str:
        path = self.state / "tables" / f"{compute_file_digest(temporary_path)}{suffix}"
        if self.digests.is_table_intact(path):
            temporary_path.unlink()
        else:
            with write_atomically(path) as staging_path:
                temporary_path.replace(staging_path)
            self.digests.add_digest(path, path.stem)
        return self.get_relative_path(path)

    def _get_outcome_path(self, kind: str, step_id: str) -> Path:
        return self.state / kind / f"{compute_digest(step_id)}.json"


def _read_outcome[T](path: Path, outcome_type: type[T]) -> T | None:
    try:
        return outcome_type(**read_rebuildable_json(path))
    except TypeError:
        return None
