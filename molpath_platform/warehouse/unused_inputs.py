"""The entries of the `unused_inputs` table: what a user supplied, and why it has no effect.

A reader returns `UnusedInputs` with its result, and a step passes them on in `StepOutput.unused`.
The runner stores them, and `molpath check`, `molpath run` and the reports print their summary.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import polars as pl

from molpath_platform.paths import CONFIG_NAME
from molpath_platform.warehouse.schema import Row, Table

TABLE_NAME = "unused_inputs"
"""The name of the table, and of the facet that covers it."""
MAX_NAMES_PER_GROUP = 1_000
MAX_GROUPS_PER_STEP = 50
TABLE = Table(
    "Each file, sheet, row or config key that was supplied but is not used, with the reason.",
    f"""
    asset VARCHAR The asset that read the input, with its cohort in brackets.
    cohort VARCHAR The cohort's name in molpath.yaml. Null for an input of the whole project.
    kind VARCHAR file, slide, sheet, column, row, patient, sample or key.
    source VARCHAR The file, directory or config section that contains the item.
    item VARCHAR Its name, path, line number or dotted key. Null for items that are only counted.
    n_items BIGINT 1, or the number of items after the first {MAX_NAMES_PER_GROUP:,} of a reason.
    patient_id VARCHAR The patient that the item belongs to, where known.
    reason VARCHAR Why it is not used, and the fix.""",
)
_EXAMPLE_COUNT = 4
_MAX_SUMMARY_LINES = 20

type UnusedKind = Literal["file", "slide", "sheet", "column", "row", "patient", "sample", "key"]


@dataclass(frozen=True)
class UnusedInputs:
    """Items of one source that are unused for one reason. Without items, it adds no row."""

    kind: UnusedKind
    """A `slide` is a slide or a feature file, named by its id."""
    source: str
    """A file name, or a config key such as `slides`. No absolute path: a project may be moved."""
    items: Sequence[str | int]
    """Relative paths, names, ids, line numbers or dotted config keys."""
    reason: str
    """The cause and the fix, in full sentences. Entries with equal reasons are merged."""
    patient_ids: Mapping[str | int, str] = field(default_factory=dict)
    """The patient of each item, for `molpath forget`. A `patient` item needs none."""
    unlisted_count: int = 0
    """The number of further items, for a reader that keeps only `MAX_NAMES_PER_GROUP`."""


class UnusedSummary(NamedTuple):
    """The rows of `unused_inputs` that have the same kind, source and reason."""

    kind: str
    source: str | None
    item_count: int
    examples: str
    reason: str

    def format_line(self) -> str:
        """Format the summary as a warning."""
        if (self.kind, self.source) == ("slide", "slides") and self.examples:
            return f"Set aside {self.examples}: {self.reason}"
        if self.kind == "key" and self.examples:
            return f"No effect: {self.examples}. {self.reason}"
        count = f"{self.item_count:,} {self.kind}{'' if self.item_count == 1 else 's'}"
        source = f" of {self.source}" if self.source else ""
        prefix = "line " if self.kind == "row" else ""
        examples = f" ({prefix}{self.examples})" if self.examples else ""
        return f"Not used: {count}{source}{examples}. {self.reason}"


def describe_unused_keys(keys: Iterable[str], reason: str) -> UnusedInputs:
    """Return the entry for the dotted config `keys`, which have no effect for `reason`."""
    return UnusedInputs("key", CONFIG_NAME, list(keys), reason)


def describe_set_aside_slides(rows: Iterable[Row]) -> list[UnusedInputs]:
    """Return an entry for each of `rows` that has a `reason`, named by its `slide_id`."""
    return [
        UnusedInputs(
            "slide",
            "slides",
            [row["slide_id"]],
            row["reason"],
            {row["slide_id"]: row["patient_id"]} if row.get("patient_id") else {},
        )
        for row in rows
        if row.get("reason")
    ]


def build_unused_frame(
    entries: Iterable[UnusedInputs], step_id: str = "", cohort: str | None = None
) -> pl.DataFrame:
    """Build the rows of `unused_inputs` for one step. Their number is bounded.

    Args:
        entries: What the step did not use.
        step_id: The value of the `asset` column.
        cohort: The step's partition, if it has one.
    """
    groups: dict[tuple[str, str, str], list[UnusedInputs]] = defaultdict(list)
    for entry in entries:
        if entry.items or entry.unlisted_count:
            groups[entry.kind, entry.source, entry.reason].append(entry)
    rows: list[Row] = []
    overflow_counts: dict[str, int] = defaultdict(int)
    for index, ((kind, source, reason), group) in enumerate(groups.items()):
        group_rows = _build_item_rows(group)
        if index < MAX_GROUPS_PER_STEP:
            rows += (row | {"kind": kind, "source": source, "reason": reason} for row in group_rows)
        else:
            overflow_counts[kind] += sum(row["n_items"] for row in group_rows)
    reason = f"These have further reasons, after the first {MAX_GROUPS_PER_STEP}."
    rows += ({"kind": kind, "n_items": n, "reason": reason} for kind, n in overflow_counts.items())
    return TABLE.build_frame([row | {"asset": step_id, "cohort": cohort} for row in rows])


def summarize_unused(frame: pl.DataFrame) -> list[UnusedSummary]:
    """Summarize `frame`, which has rows of `unused_inputs`, by kind, source and reason."""
    summaries = []
    groups = frame.group_by("kind", "source", "reason", maintain_order=True)
    for (kind, source, reason), rows in groups:
        item_count = int(rows["n_items"].sum())
        names = rows["item"].drop_nulls().head(_EXAMPLE_COUNT).to_list()
        examples = ", ".join(names)
        if names and item_count > len(names):
            examples += f" and {item_count - len(names):,} more"
        summaries.append(UnusedSummary(kind, source, item_count, examples, reason))
    return summaries


def format_unused_warnings(frame: pl.DataFrame) -> list[str]:
    """Format a warning for each kind, source and reason in the `unused_inputs` rows `frame`."""
    lines = [summary.format_line() for summary in summarize_unused(frame)]
    if len(lines) <= _MAX_SUMMARY_LINES:
        return lines
    return [*lines[:_MAX_SUMMARY_LINES], f"See the table `{TABLE_NAME}` for the others."]


def match_patient_rows(patient_ids: Collection[str], slide_ids: Collection[str]) -> pl.Expr:
    """Return whether each row of `unused_inputs` names one patient.

    Args:
        patient_ids: The spellings of the patient's id.
        slide_ids: The patient's slides. A file matches if its path has any of these ids or of
            `patient_ids` as a word, as `P7_notes.pdf` does.
    """
    names = "|".join(map(pl.escape_regex, sorted({*patient_ids, *slide_ids})))
    has_name = pl.col("item").str.contains(rf"(?i)(^|[^\pL\pN])({names})($|[^\pL\pN])")
    return pl.any_horizontal(
        pl.col("patient_id").is_in(list(patient_ids)),
        (pl.col("kind") == "slide") & pl.col("item").is_in(list(slide_ids)),
        (pl.col("kind") == "file") & has_name,
    ).fill_null(False)


def _build_item_rows(group: list[UnusedInputs]) -> list[Row]:
    """Return a row for each of the first distinct items of `group`, and one for all others."""
    patient_by_item = {
        item: str(item) if entry.kind == "patient" else entry.patient_ids.get(item)
        for entry in group
        for item in entry.items
    }
    rows: list[Row] = [
        {"item": str(item), "n_items": 1, "patient_id": patient_by_item[item]}
        for item in list(patient_by_item)[:MAX_NAMES_PER_GROUP]
    ]
    item_count = len(patient_by_item) + sum(entry.unlisted_count for entry in group)
    if item_count > len(rows):
        rows.append({"n_items": item_count - len(rows)})
    return rows
