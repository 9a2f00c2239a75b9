"""The samples of a molecular file, and their description in a GDC sample sheet."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.spreadsheets import normalize_header, read_spreadsheet
from molpath_platform.cohorts.values import is_missing, normalize_key, normalize_text
from molpath_platform.errors import InputError

# The GDC's `Sample Type`, or the `Tissue Type` and `Tumor Descriptor` that replaced it.
_TISSUE_HEADERS = ("sampletype", "tissuetype", "tumordescriptor")
# In descending order of priority.
_TISSUE_PATTERNS = {
    "normal": re.compile("normal|peritumoral"),
    "metastasis": re.compile("metasta"),
    "recurrence": re.compile("recurren"),
    "other": re.compile("new primary|xenograft|cell line|cancer model|premalignant"),
    "primary": re.compile("primary"),
}
_TABLE_SUFFIX_PATTERN = re.compile(r"(\.(maf|tsv|txt|csv|xlsx|parquet|gz))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Sample:
    """A sample of a patient's tissue."""

    sample_id: str
    tissue: str | None = None
    """`primary`, `recurrence`, `metastasis`, `normal` or `other`, where known."""
    case_id: str | None = None
    """The patient according to a sample sheet."""

    @classmethod
    def from_id(cls, sample_id: str) -> Sample:
        """Describe the sample `sample_id`, whose tissue is known if that is a TCGA barcode."""
        barcode = parse_barcode(sample_id)
        return cls(sample_id, barcode.tissue if barcode else None)


@dataclass(frozen=True)
class SampleSheetRow:
    """A file of a GDC download."""

    sheet_name: str
    line_number: int
    file_id: str
    file_name: str
    samples: tuple[Sample, ...]
    """A MAF has two: the tumour and its matched normal, in either order."""

    @property
    def case_id(self) -> str | None:
        """Return the patient of the first sample, if there is one."""
        return self.samples[0].case_id if self.samples else None


class SampleSheet:
    """Look up the samples of downloaded files in the GDC sample sheets at `paths`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.rows = [row for path in paths for row in _read_rows(path)]
        self._rows_by_id = {normalize_key(row.file_id): row for row in self.rows if row.file_id}
        self._rows_by_stem: dict[str, list[SampleSheetRow]] = {}
        for row in self.rows:
            stem = normalize_key(strip_suffixes(row.file_name))
            self._rows_by_stem.setdefault(stem, []).append(row)

    def find_row(self, path: Path) -> SampleSheetRow | None:
        """Find the row of `path` by its directory, which is the file id, or else by its name."""
        if row := self._rows_by_id.get(normalize_key(path.parent.name)):
            return row
        rows = self._rows_by_stem.get(normalize_key(strip_suffixes(path.name)), [])
        return rows[0] if len({row.samples for row in rows}) == 1 else None


def strip_suffixes(file_name: str) -> str:
    """Remove the table and compression suffixes from `file_name`, which saving again may change."""
    return _TABLE_SUFFIX_PATTERN.sub("", file_name)


def _read_rows(path: Path) -> list[SampleSheetRow]:
    spreadsheet = read_spreadsheet(path, lambda cell: normalize_header(cell) == "filename")
    header = [normalize_header(name) for name in spreadsheet.header]
    for name in ("File Name", "Case ID", "Sample ID"):
        if normalize_header(name) not in header:
            raise InputError(
                f"{path} has no column {name}. Use the sample sheet of the GDC's cart, which is "
                "not its manifest."
            )
    rows = []
    for line_number, cells in spreadsheet.rows:
        cell_by_name = dict(zip(header, map(normalize_text, cells), strict=True))
        file_id = cell_by_name.get("fileid", "")
        samples = _parse_samples(cell_by_name)
        rows.append(
            SampleSheetRow(path.name, line_number, file_id, cell_by_name["filename"], samples)
        )
    return rows


def _parse_samples(cell_by_name: dict[str, str]) -> tuple[Sample, ...]:
    """Parse a row whose cells list one value for each sample, separated by commas."""

    def get_value(name: str, index: int) -> str:
        values = cell_by_name.get(name, "").split(",")
        return values[min(index, len(values) - 1)].strip()

    samples = []
    for index, sample_id in enumerate(map(str.strip, cell_by_name["sampleid"].split(","))):
        description = " ".join(get_value(name, index) for name in _TISSUE_HEADERS).casefold()
        tissues = (name for name, words in _TISSUE_PATTERNS.items() if words.search(description))
        tissue = Sample.from_id(sample_id).tissue or next(tissues, None)
        case_id = get_value("caseid", index)
        if not is_missing(sample_id):
            samples.append(Sample(sample_id, tissue, None if is_missing(case_id) else case_id))
    return tuple(samples)
