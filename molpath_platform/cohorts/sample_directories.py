"""Find the per-sample MAF or STAR files in a directory, such as a download from the GDC."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from molpath_platform.cohorts.samples import SampleSheet, SampleSheetRow, strip_suffixes
from molpath_platform.config.cohorts import MOLECULAR_KEYS, Cohort
from molpath_platform.errors import InputError
from molpath_platform.slides.discovery import walk_directory
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_MAF_PATTERN = re.compile(r"\.maf(\.|$)", re.IGNORECASE)
_STAR_PATTERN = re.compile(r"star[._ -]?(gene[._ -]?)?counts", re.IGNORECASE)
_SAMPLE_SHEET_PATTERN = re.compile(r"sample[._ -]?sheet", re.IGNORECASE)
_DOWNLOAD_RECORD_PATTERN = re.compile(
    r"annotations\.txt|(gdc_)?manifest.*\.txt|.*\.parcel|metadata\..*\.json", re.IGNORECASE
)
SAMPLE_DIRECTORY_SUFFIXES = (".maf", ".tsv", ".txt", ".csv", ".xlsx", ".parquet", ".gz", ".parcel")
"""In a directory that also holds slides, the `slides` step names the other unused files."""


@dataclass(frozen=True)
class SampleDirectory:
    """The files in the directory of a cohort's `mutations`, `expression` or `counts`."""

    key: str
    root: Path
    paths: list[Path]
    """The per-sample files."""
    sheet_paths: list[Path]
    other_paths: list[Path]
    """The files that no key of the cohort reads, and that no other step names."""

    def get_name(self, path: Path) -> str:
        """Return `path` relative to the directory, or its file name if it is elsewhere."""
        return str(path.relative_to(self.root)) if path.is_relative_to(self.root) else path.name

    def describe_files(self, paths: list[Path], reason: str) -> UnusedInputs:
        """Return the entry for the files `paths`, which are unused for `reason`."""
        return UnusedInputs("file", self.key, list(map(self.get_name, paths)), reason)

    def match_sample_sheet(self) -> tuple[dict[Path, SampleSheetRow | None], list[UnusedInputs]]:
        """Return each file's row of the sample sheet, and the unused files and rows.

        Raises:
            InputError: There is no per-sample file, or a sample sheet is malformed.
        """
        file_kind = "MAF" if self.key == "mutations" else "STAR gene counts"
        if not self.paths:
            raise InputError(f"{self.root} contains no {file_kind} file. Is its disk mounted?")
        sheet = SampleSheet(self.sheet_paths)
        row_by_path = {path: sheet.find_row(path) for path in self.paths}
        found_stems = {strip_suffixes(row.file_name) for row in row_by_path.values() if row}
        unused = [
            UnusedInputs(
                "row",
                row.sheet_name,
                [row.line_number],
                f"Its file is not in `{self.key}`. Complete the download.",
                {row.line_number: row.case_id} if row.case_id else {},
            )
            for row in sheet.rows
            if _get_name_pattern(self.key).search(row.file_name)
            and strip_suffixes(row.file_name) not in found_stems
        ]
        records = [path for path in self.other_paths if _is_download_record(path)]
        unused.append(self.describe_files(records, "It is a record of the download."))
        others = [path for path in self.other_paths if not _is_download_record(path)]
        unused.append(self.describe_files(others, f"It is not named like a {file_kind} file."))
        return row_by_path, unused


def list_sample_directory(cohort: Cohort, key: str) -> SampleDirectory:
    """List the directory that the key `key` of `cohort` names, recursively, and read no file.

    If no file is named like a MAF or a STAR file, every table counts as one.
    """
    root = getattr(cohort, key)
    table_paths = {*cohort.clinical, *cohort.sample_sheet, cohort.slide_table}
    table_paths.update(getattr(cohort, name) for name in MOLECULAR_KEYS)
    paths = []
    sheet_paths = list(cohort.sample_sheet)
    candidates = []
    for path in _iterate_files(root):
        is_table = strip_suffixes(path.name) != path.name and not path.name.startswith("~$")
        if path in table_paths:
            continue
        if is_table and _SAMPLE_SHEET_PATTERN.search(path.name):
            sheet_paths.append(path)
        elif is_table and _get_name_pattern(key).search(path.name):
            paths.append(path)
        else:
            candidates.append((path, is_table))
    if not paths:
        paths = [
            path
            for path, is_table in candidates
            if is_table
            and not _is_download_record(path)
            and not any(pattern.search(path.name) for pattern in (_MAF_PATTERN, _STAR_PATTERN))
        ]
    used_paths = set(paths)
    other_paths = [
        path
        for path, is_table in candidates
        if path not in used_paths and _find_reporting_key(cohort, path, is_table) == key
    ]
    return SampleDirectory(key, root, paths, sheet_paths, other_paths)


def _iterate_files(root: Path) -> Iterator[Path]:
    for directory, _, names in walk_directory(root):
        yield from (directory / name for name in names)


def _get_name_pattern(key: str) -> re.Pattern[str]:
    return _MAF_PATTERN if key == "mutations" else _STAR_PATTERN


def _is_download_record(path: Path) -> bool:
    return bool(_DOWNLOAD_RECORD_PATTERN.fullmatch(path.name))


def _find_reporting_key(cohort: Cohort, path: Path, is_table: bool) -> str | None:
    """Return the first molecular key whose directory has `path`, or None if any key reads it."""
    roots = {key: getattr(cohort, key) for key in MOLECULAR_KEYS}
    keys = [key for key, root in roots.items() if root and path.is_relative_to(root)]
    if is_table and any(_get_name_pattern(key).search(path.name) for key in keys):
        return None
    directories = filter(None, (cohort.slides, cohort.features))
    is_beside_slides = any(map(path.is_relative_to, directories))
    if is_beside_slides and not path.name.lower().endswith(SAMPLE_DIRECTORY_SUFFIXES):
        return None
    return keys[0]
