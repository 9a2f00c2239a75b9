"""Keep patient and slide ids out of a report's content.

Whatever a report flags with `has_ids` is omitted. Ids are also replaced in all other text, since
a message or a condition from the config can name a patient.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import polars as pl
from defusedxml import ElementTree

from molpath_platform.assets.plan import PATIENTS, SLIDES
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.reports.content import ReportFigure, ReportTable

PLACEHOLDER = "(id withheld)"
_ID_COLUMN_PATTERN = re.compile(r"(patient|slide|sample)_id", re.IGNORECASE)
# Shorter ids cannot be told from words, or from counts and years.
_AMBIGUOUS_ID_PATTERN = re.compile(r".{0,2}|[1-9]\d{2,3}|[^\W\d]{3}")
# A word starts and ends beside anything but a letter or digit, and not inside a formatted number.
_START_PATTERN = re.compile(r"(?<![^\W_])(?!(?<=\d\.)\d|(?<=\d,)\d{3}\b)(?=\S)")
_END_PATTERN = re.compile(r"(?![^\W_])")
_NUMBER_END_PATTERN = re.compile(r"(?![^\W_]|\.\d|,\d{3}\b)")


class IdRedactor:
    """Replace `ids` where they stand as whole words, in any letter case."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._keys = {text.lower() for text in ids if not _AMBIGUOUS_ID_PATTERN.fullmatch(text)}
        self._lengths = sorted(set(map(len, self._keys)), reverse=True)
        self.redact_text = cache(self._redact_text)

    def redact_table(self, table: ReportTable) -> ReportTable:
        """Return `table` without ids in any of its texts, or in its data."""
        rows = [
            [
                cell if cell is None or isinstance(cell, int) else self.redact_text(str(cell))
                for cell in row
            ]
            for row in table.rows
        ]
        return replace(
            table,
            caption=self.redact_text(table.caption),
            header=list(map(self.redact_text, table.header)),
            rows=rows,
            note=self.redact_text(table.note),
            data=self._redact_frame(table.data),
        )

    def redact_figure(self, figure: ReportFigure) -> ReportFigure:
        """Return `figure` without ids in its titles and data. `has_ids_in_svg` checks the image."""
        return replace(
            figure,
            title=self.redact_text(figure.title),
            subtitle=self.redact_text(figure.subtitle),
            caption=self.redact_text(figure.caption),
            data=self._redact_frame(figure.data),
        )

    def has_ids_in_svg(self, svg: bytes) -> bool:
        """Return whether any text of the rendered figure `svg` holds an id."""
        texts = ElementTree.fromstring(svg).iterfind(".//{*}text")
        text = " ".join("".join(element.itertext()) for element in texts)
        return self._redact_text(text) != text

    def _redact_text(self, text: str) -> str:
        parts = []
        position = 0
        for start in (match.start() for match in _START_PATTERN.finditer(text)):
            if start >= position and (end := self._find_end(text, start)):
                parts += [text[position:start], PLACEHOLDER]
                position = end
        return "".join([*parts, text[position:]])

    def _find_end(self, text: str, start: int) -> int | None:
        """Return the end of the longest id that starts at the index `start`, if one does."""
        for length in self._lengths:
            key = text[start : start + length].lower()
            pattern = _NUMBER_END_PATTERN if key.isdigit() else _END_PATTERN
            if key in self._keys and pattern.match(text, start + len(key)):
                return start + len(key)
        return None

    def _redact_frame(self, frame: pl.DataFrame | None) -> pl.DataFrame | None:
        if frame is None or not self._keys:
            return frame
        columns = []
        for column in frame.get_columns():
            if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
                texts = [
                    None if value is None else self.redact_text(str(value))
                    for value in column.to_list()
                ]
                column = pl.Series(column.name, texts, pl.String)
            columns.append(column)
        return pl.DataFrame(columns)


def collect_ids(context: StepContext) -> set[str]:
    """Return the patient and slide ids of every cohort, and the conditions that select by id."""
    config = context.project.config
    ids = set[str | None]()
    for name in config.cohorts:
        for key, table_name in ((SLIDES, "slide_files"), (PATIENTS, "patients")):
            if context.records.get(format_step_id(key, name)):
                table = context.scan_table(format_step_id(key, name), table_name)
                for column in table.select("^(patient_id|slide_id)$").collect():
                    ids.update(column)
    sections = (config.cohorts, config.studies, config.survival, config.associations)
    conditions = [item.where for section in sections for item in section.values()]
    conditions += (study.held_out for study in config.studies.values())
    ids.update(text for text in conditions if text and _ID_COLUMN_PATTERN.search(text))
    return set(filter(None, ids))
