"""Count non-silent somatic variants per sample and gene in MAFs or a Xena mutation table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from molpath_platform.cohorts.sample_directories import SampleDirectory
from molpath_platform.cohorts.samples import Sample, SampleSheetRow
from molpath_platform.cohorts.spreadsheets import (
    MAX_MOLECULAR_BYTES,
    normalize_header,
    read_spreadsheet,
)
from molpath_platform.cohorts.values import is_missing, normalize_text
from molpath_platform.errors import InputError, format_list
from molpath_platform.warehouse.unused_inputs import MAX_NAMES_PER_GROUP, UnusedInputs

# Normalized headers, in descending order of priority.
_GENE_HEADERS = ("hugosymbol", "gene", "symbol", "genesymbol")
_SAMPLE_HEADERS = ("tumorsamplebarcode", "sampleid", "sample", "patientid", "patient")
_EFFECT_HEADERS = ("variantclassification", "effect", "consequence")

_CHANGES = ("deletion", "insertion", "substitution")
_NON_SILENT_EFFECTS = {
    # MAF terms.
    *("frameshiftdel", "frameshiftins", "inframedel", "inframeins", "missensemutation"),
    *("nonsensemutation", "nonstopmutation", "splicesite", "translationstartsite"),
    # The equivalent Sequence Ontology terms.
    *("frameshiftvariant", "inframedeletion", "inframeinsertion", "missensevariant", "stopgained"),
    *("stoplost", "startlost", "spliceacceptorvariant", "splicedonorvariant"),
    *("proteinalteringvariant", "disruptiveinframedeletion", "disruptiveinframeinsertion"),
    *("transcriptablation", "exonlossvariant", "initiatorcodonvariant"),
    # ANNOVAR's terms.
    *("nonsynonymoussnv", "stopgain", "stoploss", "startloss", "splicing"),
    *(f"{frame}{change}" for frame in ("frameshift", "nonframeshift") for change in _CHANGES),
    # Abbreviations.
    *("missense", "nonsense", "frameshift"),
}
_PASSING_FILTER_VALUES = ("pass", "", ".", "wga", "nativewgamix")
_NON_SOMATIC_PATTERN = re.compile("wildtype|none|loh|germline.*|posttranscriptionalmodification")
_REFUTED_STATUSES = ("invalid", "wildtype", "redacted")
# The header lines of cBioPortal and of the GDC's project MAFs that list all analysed samples.
_SAMPLE_LIST_PATTERN = re.compile(
    r"#\s*(?:sequenced[_ ]samples|tumor\.aliquots\.submitter_id)[:\s](.*)", re.IGNORECASE
)
_SILENT_REASON = "The variant does not change a protein"


@dataclass
class Mutations:
    """The variants of a cohort's samples."""

    counts_by_sample: dict[Sample, Counter[str]] = field(default_factory=dict)
    """For each sequenced sample, the variant count per gene, which may be empty."""
    unused: list[UnusedInputs] = field(default_factory=list)


@dataclass
class _Rejections:
    """The rows that do not count as variants."""

    counts: Counter[str] = field(default_factory=Counter)
    """The number of rows, by reason."""
    first_lines: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    silent_effects: Counter[str] = field(default_factory=Counter)

    def add_row(self, reason: str, line_number: int) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= MAX_NAMES_PER_GROUP:
            self.first_lines[reason].append(line_number)

    def describe_rows(self, source: str, *, has_lines: bool) -> Iterator[UnusedInputs]:
        effects = format_list(
            effect or "(empty)" for effect, _ in self.silent_effects.most_common()
        )
        for reason, row_count in self.counts.items():
            lines = self.first_lines[reason] if has_lines else []
            text = f"{reason} ({effects})." if reason == _SILENT_REASON else f"{reason}."
            yield UnusedInputs("row", source, lines, text, {}, row_count - len(lines))


def read_mutations(path: Path) -> Mutations:
    """Count the non-silent somatic variants of a MAF or Xena mutation table.

    A sample counts as sequenced if it has any row, or if a header line lists it.

    Raises:
        InputError: A required column is missing, or the file at `path` has no usable variant.
    """
    rejections = _Rejections()
    counts_by_id, unused = _read_file(path, rejections)
    counts_by_sample = {Sample.from_id(name): counts for name, counts in counts_by_id.items()}
    _require_variants(path, counts_by_sample, rejections)
    unused += rejections.describe_rows(path.name, has_lines=True)
    return Mutations(counts_by_sample, unused)


def read_maf_directory(directory: SampleDirectory) -> Mutations:
    """Read the MAFs of `directory` as `read_mutations` does.

    The sample sheet names the tumour of a file that has no variant. If a sample has several files,
    each gene gets its highest count.
    """
    row_by_path, unused = directory.match_sample_sheet()
    rejections = _Rejections()
    counts_by_sample: dict[Sample, Counter[str]] = defaultdict(Counter)
    unidentified_paths = []
    for path, row in row_by_path.items():
        counts_by_id, file_unused = _read_file(path, rejections)
        unused += file_unused
        file_counts = {Sample.from_id(name): counts for name, counts in counts_by_id.items()}
        if len(file_counts) <= 1 and (tumour := _find_tumour(row)):
            file_counts = {tumour: next(iter(file_counts.values()), Counter())}
        if not file_counts:
            unidentified_paths.append(path)
        for sample, variant_counts in file_counts.items():
            counts_by_sample[sample] |= variant_counts
    _require_variants(directory.root, counts_by_sample, rejections)
    reason = (
        "It has no variant, and no sample sheet names its tumour, so that patient is unknown "
        "instead of wild type. Put the GDC's sample sheet in the directory, or set `sample_sheet`."
    )
    unused.append(directory.describe_files(unidentified_paths, reason))
    unused += rejections.describe_rows(directory.key, has_lines=False)
    return Mutations(dict(counts_by_sample), unused)


def _find_tumour(row: SampleSheetRow | None) -> Sample | None:
    """Return the tumour of a tumour and normal pair, or None if `row` describes something else."""
    tumours = [sample for sample in row.samples if sample.tissue != "normal"] if row else []
    is_one_tumour = len({(sample.case_id, sample.tissue) for sample in tumours}) == 1
    return tumours[0] if is_one_tumour else None


def _require_variants(
    path: Path, counts_by_sample: dict[Sample, Counter[str]], rejections: _Rejections
) -> None:
    """Raise `InputError` if no row is usable, which would make every patient wild type."""
    if any(counts_by_sample.values()) or (counts_by_sample and not rejections.counts):
        return
    entries = rejections.describe_rows(path.name, has_lines=False)
    reasons = " ".join(f"{entry.unlisted_count:,} row(s): {entry.reason}" for entry in entries)
    raise InputError(
        f"{path} contains no non-silent somatic variant. {reasons or 'It has no rows.'} Use MAF "
        "terms such as Missense_Mutation and Somatic."
    )


def _read_file(
    path: Path, rejections: _Rejections
) -> tuple[dict[str, Counter[str]], list[UnusedInputs]]:
    """Return each sample's variant counts and the skipped sheets and rows. Add to `rejections`."""
    spreadsheet = read_spreadsheet(
        path, lambda cell: normalize_header(cell) in _GENE_HEADERS, MAX_MOLECULAR_BYTES
    )
    header = [normalize_header(name) for name in spreadsheet.header]

    def find_column_index(candidate_names: tuple[str, ...], maf_name: str) -> int:
        for name in candidate_names:
            if name in header:
                return header.index(name)
        raise InputError(f"{path} has no {maf_name} column. Use a MAF, with one row per variant.")

    gene_index = find_column_index(_GENE_HEADERS, "Hugo_Symbol")
    sample_index = find_column_index(_SAMPLE_HEADERS, "Tumor_Sample_Barcode")
    effect_index = find_column_index(_EFFECT_HEADERS, "Variant_Classification")
    checks = [
        (header.index(name), is_accepted, reason)
        for name, is_accepted, reason in (
            ("mutationstatus", _is_somatic, "Mutation_Status is Germline, LOH, Wildtype or None"),
            ("validationstatus", _is_unrefuted, "Validation_Status refutes the variant"),
            ("filter", _passes_filter, "FILTER rejects the variant"),
        )
        if name in header
    ]
    counts_by_sample: dict[str, Counter[str]] = defaultdict(Counter)
    for match in filter(None, map(_SAMPLE_LIST_PATTERN.match, spreadsheet.comments)):
        counts_by_sample |= {name: Counter() for name in re.findall(r'[^\s,;"]+', match[1])}
    get_sample_id = cache(normalize_text)
    for line_number, row in spreadsheet.rows:
        sample_id = get_sample_id(row[sample_index])
        if sample_id not in counts_by_sample and is_missing(sample_id):
            rejections.add_row("It has no sample id", line_number)
            continue
        # The lookup registers the sample as sequenced even if none of its rows counts.
        variant_counts = counts_by_sample[sample_id]
        gene = row[gene_index].strip().upper()
        reasons = (reason for index, is_accepted, reason in checks if not is_accepted(row[index]))
        if not _is_non_silent(row[effect_index]):
            rejections.silent_effects[row[effect_index].strip()] += 1
            rejections.add_row(_SILENT_REASON, line_number)
        elif reason := next(reasons, None if gene else "It has no gene"):
            rejections.add_row(reason, line_number)
        else:
            variant_counts[gene] += 1
    return counts_by_sample, spreadsheet.unused


@cache
def _is_somatic(mutation_status: str) -> bool:
    return not _NON_SOMATIC_PATTERN.fullmatch(normalize_header(mutation_status))


@cache
def _is_unrefuted(validation_status: str) -> bool:
    return normalize_header(validation_status) not in _REFUTED_STATUSES


@cache
def _is_non_silent(effect: str) -> bool:
    terms = re.split("[;,&]", effect)
    return any(normalize_header(term) in _NON_SILENT_EFFECTS for term in terms)


@cache
def _passes_filter(filter_value: str) -> bool:
    if is_missing(filter_value.strip()):
        return True
    terms = re.split("[;,]", filter_value)
    return all(normalize_header(term) in _PASSING_FILTER_VALUES for term in terms)
