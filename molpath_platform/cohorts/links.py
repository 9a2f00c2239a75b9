"""Link slides and samples to patients, using tables, name patterns and TCGA barcodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import polars as pl

from molpath_platform.cohorts.barcodes import parse_barcode
from molpath_platform.cohorts.columns import SLIDE_HEADER_PATTERN, Column, Table, read_table
from molpath_platform.cohorts.values import (
    Cell,
    clean_column,
    is_plain_number,
    normalize_key,
    normalize_text,
)
from molpath_platform.config.cohorts import Cohort
from molpath_platform.errors import InputError, format_list
from molpath_platform.slides.discovery import SLIDE_SUFFIXES

_MIN_MPP = 0.05
_MAX_MPP = 100
_EXTENSIONS = "|".join(suffix[1:] for suffix in (*SLIDE_SUFFIXES, ".h5", ".hdf5", ".pt", ".npy"))
_EXTENSION_PATTERN = re.compile(rf"(\.ome)?\.({_EXTENSIONS})$", re.IGNORECASE)
_UUID_SUFFIX_PATTERN = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
_PREPARATION_SYNONYMS = {
    **dict.fromkeys(("dx", "diagnostic", "permanent", "paraffin"), "ffpe"),
    **dict.fromkeys(("fresh frozen", "fresh-frozen", "ff", "cryo", "ts", "bs", "ms"), "frozen"),
}
_TISSUE_SYNONYMS = dict.fromkeys(("tumor", "tumour", "primary tumor", "primary tumour"), "primary")


@dataclass(frozen=True)
class SlideLink:
    """A slide's patient, and the metadata that is available without opening the slide."""

    patient_id: str | None = None
    site: str | None = None
    preparation: str | None = None
    tissue: str | None = None
    mpp: float | None = None
    line_number: int | None = field(default=None, repr=False, compare=False)
    """The line of the slide table that lists the slide."""


def get_slide_key(name: str) -> str:
    """Return the comparison key of `name`, which may be a slide's id, file name or path."""
    return normalize_key(_get_stem(name))


def get_path_key(name: str) -> str:
    """Return the slide key of `name` after its normalized directories, joined by `/`."""
    directories = [part for part in re.split(r"[/\\]", name)[:-1] if part not in ("", ".")]
    return "/".join([*map(normalize_key, directories), get_slide_key(name)])


def strip_uuid(key: str) -> str:
    """Remove the UUID that ends the slide key `key` of a GDC file."""
    return _UUID_SUFFIX_PATTERN.sub("", key)


def select_by_directory(path_key: str, candidate_keys: Iterable[str]) -> list[str]:
    """Select the path keys in `candidate_keys` whose directories agree best with `path_key`.

    Two keys agree if neither has a directory, or if the directories of one end those of the other.
    """
    directories = path_key.split("/")[:-1]
    keys_by_rank = defaultdict(list)
    for key in candidate_keys:
        other_directories = key.split("/")[:-1]
        depth = min(len(directories), len(other_directories))
        if directories[-depth:] == other_directories[-depth:]:
            keys_by_rank[directories == other_directories, depth].append(key)
    return keys_by_rank[max(keys_by_rank)] if keys_by_rank else []


def normalize_preparation(text: str | None) -> str | None:
    """Case-fold `text`, and map synonyms such as `DX` or `cryo` to `ffpe` or `frozen`."""
    return text and _PREPARATION_SYNONYMS.get(normalize_key(text), normalize_key(text))


def infer_patient_id(name: str, cohort: Cohort) -> str:
    """Derive a patient id from the name of a slide or sample.

    Args:
        name: An id, file name or path.
        cohort: Supplies `patient_pattern`.

    Returns:
        The match of `patient_pattern` (its first group, if it has one), else the patient part of
        a TCGA barcode, else the stem of `name`. `patient_prefix` is not applied.
    """
    stem = normalize_text(_get_stem(name))
    if cohort.patient_pattern and (match := re.search(cohort.patient_pattern, stem)):
        return match[1 if match.re.groups else 0] or stem
    barcode = parse_barcode(stem)
    return barcode.patient_id if barcode else stem


class _PathIndex[T]:
    """Look up the rows of a table by slide name, and by directory where the name is not unique."""

    def __init__(self, value_by_path_key: Mapping[str, T]) -> None:
        self._value_by_path_key = value_by_path_key
        # By slide key, then by the last directory: thousands of slides may be named `HE`.
        self._path_keys: dict[str, dict[str, list[str]]] = {}
        for path_key in value_by_path_key:
            directory, slide_key = _split_path_key(path_key)
            self._path_keys.setdefault(slide_key, {}).setdefault(directory, []).append(path_key)

    def find_values(self, name: str, *, is_shared: bool) -> list[T]:
        """Return the distinct values for `name`. With `is_shared`, directories must agree."""
        path_keys = self._select_path_keys(name)
        if not path_keys:
            keys_by_directory = self._get_keys_by_directory(name)
            path_keys = keys_by_directory.get("", [])
            if not is_shared and not path_keys:
                # The files may have been moved since the table was written.
                path_keys = list(chain.from_iterable(keys_by_directory.values()))
                values = [self._value_by_path_key[key] for key in path_keys]
                return values[:1] if all(value == values[0] for value in values) else []
        return [self._value_by_path_key[key] for key in path_keys]

    def has_path(self, name: str) -> bool:
        """Return whether exactly one row has a directory that agrees with that of `name`."""
        path_keys = self._select_path_keys(name)
        return len(path_keys) == 1 and "/" in path_keys[0]

    def _get_keys_by_directory(self, name: str) -> dict[str, list[str]]:
        slide_key = get_slide_key(name)
        return self._path_keys.get(slide_key) or self._path_keys.get(strip_uuid(slide_key), {})

    def _select_path_keys(self, name: str) -> list[str]:
        path_key = get_path_key(name)
        directory, _ = _split_path_key(path_key)
        return select_by_directory(path_key, self._get_keys_by_directory(name).get(directory, ()))


class PatientLinker:
    """Resolve the patient ids of a cohort's slides and samples.

    The order of precedence is the slide table, the clinical tables, `patient_pattern`, the TCGA
    barcode, then the name itself.

    Args:
        cohort: The cohort's settings.
        patient_ids: The ids in the clinical tables. Resolved ids take their letter case.
        links: The `links` frame that `read_clinical` returns.
    """

    def __init__(self, cohort: Cohort, patient_ids: Iterable[str], links: pl.DataFrame) -> None:
        self._cohort = cohort
        self._canonical_ids = {normalize_key(patient_id): patient_id for patient_id in patient_ids}
        patient_ids_by_kind: dict[str, dict[str, list[str]]] = {"slide": {}, "sample": {}}
        for kind, path_key, patient_id in links.iter_rows():
            patient_ids_by_kind[kind].setdefault(path_key, []).append(patient_id)
        self._clinical_indexes = {
            kind: _PathIndex(patient_ids) for kind, patient_ids in patient_ids_by_kind.items()
        }

    def link_slides(self, names: Iterable[str]) -> dict[str, SlideLink]:
        """Map each of `names` to its link, in which `patient_id` is always set.

        Args:
            names: Slide ids, each after any directories of its file, as in `P01/HE`.
        """
        names = list(names)
        key_counts = Counter(map(get_slide_key, names))
        links = {}
        for name in names:
            is_shared = key_counts[get_slide_key(name)] > 1
            table_links = self._table_index.find_values(name, is_shared=is_shared)
            link = table_links[0] if len(table_links) == 1 else SlideLink()
            if barcode := parse_barcode(_get_stem(name)):
                link = replace(
                    link,
                    preparation=link.preparation or barcode.preparation,
                    tissue=link.tissue or barcode.tissue,
                )
            if link.patient_id:
                patient_id = self._canonicalize_id(link.patient_id)
            else:
                patient_id = self.resolve_patient_id("slide", name, is_shared=is_shared)
            links[name] = replace(link, patient_id=patient_id)
        return links

    def list_unmatched_rows(self, links: Iterable[SlideLink]) -> dict[int, str | None]:
        """Return the patient id, by line number, of each slide table row that is not in `links`."""
        matched_line_numbers = {link.line_number for link in links}
        return {
            link.line_number: link.patient_id and self._canonicalize_id(link.patient_id)
            for link in self._table_links.values()
            if link.line_number and link.line_number not in matched_line_numbers
        }

    def is_listed_by_path(self, name: str) -> bool:
        """Return whether a table lists the slide `name`, such as `P01/HE`, with its directory."""
        indexes = (self._table_index, self._clinical_indexes["slide"])
        return any(index.has_path(name) for index in indexes)

    def resolve_patient_id(self, kind: str, name: str, *, is_shared: bool = False) -> str:
        """Resolve one patient id, without consulting the slide table.

        Args:
            kind: `slide` or `sample`.
            name: The id of the slide or sample, after any directories.
            is_shared: Whether a file in another directory has the same id.

        Raises:
            InputError: The clinical tables assign `name` to more than one patient.
        """
        id_lists = self._clinical_indexes[kind].find_values(name, is_shared=is_shared)
        patient_ids = list(dict.fromkeys(chain.from_iterable(id_lists)))
        if not patient_ids:
            return self._canonicalize_id(infer_patient_id(name, self._cohort))
        if len(patient_ids) > 1:
            raise InputError(
                f"{format_list(path.name for path in self._cohort.clinical)}: {kind} {name} "
                f"is listed under patients {format_list(patient_ids)}. Assign it to one patient."
            )
        return patient_ids[0]

    @cached_property
    def _table_links(self) -> dict[str, SlideLink]:
        return read_slide_table(self._cohort) if self._cohort.slide_table else {}

    @cached_property
    def _table_index(self) -> _PathIndex[SlideLink]:
        return _PathIndex(self._table_links)

    def _canonicalize_id(self, patient_id: str) -> str:
        """Prepend `patient_prefix`, and return the first spelling seen of the resulting id."""
        prefixed_id = self._cohort.patient_prefix + patient_id
        return self._canonical_ids.setdefault(normalize_key(prefixed_id), prefixed_id)


def read_slide_table(cohort: Cohort) -> dict[str, SlideLink]:
    """Read the `slide_table` of `cohort` into a mapping from path key to link.

    Raises:
        InputError: The table has no slide column, an invalid mpp, or conflicting rows for a slide.
    """
    assert cohort.slide_table is not None
    table = read_table(cohort.slide_table, cohort)
    slide_columns = table.find_columns(SLIDE_HEADER_PATTERN)
    if not slide_columns:
        raise InputError(f"{table.path}: no slide id column was detected. Name one `slide`.")
    rows = zip(
        table.line_numbers,
        slide_columns[0].parse_ids(),
        _parse_patient_ids(table, slide_columns[0], cohort),
        *(_parse_optional_column(table, name) for name in ("site", "preparation", "tissue", "mpp")),
        strict=True,
    )
    links: dict[str, SlideLink] = {}
    for line_number, slide_id, patient_id, site, preparation, tissue, mpp in rows:
        if slide_id is None:
            continue
        if mpp is not None and not (is_plain_number(mpp) and _MIN_MPP <= float(mpp) <= _MAX_MPP):
            raise InputError(
                f"{table.path}, line {line_number}: mpp {mpp!r} must be a number from {_MIN_MPP} "
                f"to {_MAX_MPP} in µm/px, such as 0.25."
            )
        barcode = parse_barcode(patient_id or "")
        link = SlideLink(
            patient_id=barcode.patient_id if barcode else patient_id,
            site=site,
            preparation=normalize_preparation(preparation),
            tissue=tissue and _TISSUE_SYNONYMS.get(normalize_key(tissue), normalize_key(tissue)),
            mpp=None if mpp is None else float(mpp),
            line_number=line_number,
        )
        first_link = links.setdefault(get_path_key(slide_id), link)
        # Duplicate rows may differ in letter case.
        if normalize_key(repr(first_link)) != normalize_key(repr(link)):
            raise InputError(
                f"{table.path}, line {line_number}: slide {slide_id} is listed twice, with "
                "different values. Keep one row."
            )
    return links


def _get_stem(name: str) -> str:
    """Remove the directories and any slide or feature file extension from `name`."""
    return _EXTENSION_PATTERN.sub("", re.split(r"[/\\]", name)[-1])


def _split_path_key(path_key: str) -> tuple[str, str]:
    """Return the last directory of `path_key`, or an empty string, and its slide key."""
    directories, _, slide_key = path_key.rpartition("/")
    return directories.rpartition("/")[2], slide_key


def _parse_patient_ids(table: Table, slide_column: Column, cohort: Cohort) -> list[Cell]:
    id_column = table.find_patient_column(cohort.patient_column)
    # In a GDC manifest, `id` identifies the file, not the patient.
    if id_column is None or (
        normalize_key(id_column.name) == "id" and slide_column.contains_barcodes()
    ):
        return [None] * len(table.line_numbers)
    return id_column.parse_ids()


def _parse_optional_column(table: Table, name: str) -> list[Cell]:
    if columns := table.find_columns(re.compile(name)):
        return clean_column(columns[0].cells, table.decimal_mark)
    return [None] * len(table.line_numbers)
