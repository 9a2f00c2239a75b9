"""Load the built-in and project-defined SQL models and tests from `dbt_like_sql/`."""

import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import duckdb

from molpath_platform.paths import SQL_NAME, get_resource_path
from molpath_platform.warehouse.lineage import extract_table_names

_REF_PATTERN = re.compile(r"""\{\{\s*ref\(\s*['"](\w+)['"]\s*\)\s*\}\}""")
_COLUMN_COMMENT_PATTERN = re.compile(r"([a-z_][a-z0-9_]*): (.+)")


@dataclass(frozen=True)
class SqlFile:
    """A parsed SQL model or test."""

    name: str
    layer: str
    """The subdirectory of `dbt_like_sql/`, such as `marts`."""
    query: str
    source_tables: frozenset[str]
    error_message: str | None
    """The error message if the file is invalid."""

    @property
    def label(self) -> str:
        """Return the path relative to the project directory, for use in messages."""
        return f"{SQL_NAME}/{self.layer}/{self.name}.sql".replace("//", "/")

    @property
    def description(self) -> str:
        """Return the header comment without its column lines, or a default description."""
        lines = [line for line in self._header_lines if not _COLUMN_COMMENT_PATTERN.match(line)]
        return " ".join(lines) or f"From {self.label}."

    @property
    def comments(self) -> dict[str, str]:
        """Return the column comments, from header lines of the form `-- column: description`."""
        matches = map(_COLUMN_COMMENT_PATTERN.match, self._header_lines)
        return {match[1]: match[2] for match in matches if match}

    @property
    def _header_lines(self) -> list[str]:
        return [
            line.lstrip("- ")
            for line in takewhile(lambda line: line.startswith("--"), self.query.splitlines())
        ]


def load_sql_files(root: Path) -> tuple[dict[str, SqlFile], dict[str, SqlFile]]:
    """Return the SQL models and the SQL tests, each by name.

    Args:
        root: The project directory. Its files override built-in files of the same name.
    """
    models: dict[str, SqlFile] = {}
    tests: dict[str, SqlFile] = {}
    for directory in (get_resource_path(SQL_NAME), root / SQL_NAME):
        seen_keys = set()
        for path in sorted(directory.rglob("[!.]*.sql")):
            layer = "/".join(path.relative_to(directory).parts[:-1])
            is_test = layer.split("/")[0] == "tests"
            name = path.stem.lower()
            sql_file = _read_sql_file(path, layer, is_duplicate=(is_test, name) in seen_keys)
            seen_keys.add((is_test, name))
            files_by_name = tests if is_test else models
            files_by_name[re.sub(r"\W", "_", name, flags=re.ASCII)] = sql_file
    return models, tests


def _read_sql_file(path: Path, layer: str, *, is_duplicate: bool) -> SqlFile:
    query = _REF_PATTERN.sub(r"\1", path.read_text("utf-8-sig", errors="replace")).strip()
    source_tables: set[str] = set()
    problem = None
    try:
        source_tables = extract_table_names(query)
    except duckdb.Error as error:
        problem = str(error)
    if is_duplicate:
        problem = "another file has the same name. Rename one"
    elif not re.fullmatch(r"\w+", path.stem, re.ASCII):
        problem = "the file name may contain only letters, digits and `_`. Rename the file"
    return SqlFile(path.stem, layer, query, frozenset(source_tables), problem)
