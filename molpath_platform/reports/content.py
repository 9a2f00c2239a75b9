"""The content of a report as plain data, from which the page and the paper export are written."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import polars as pl

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type CaptionedImage = tuple[str, bytes]
"""A caption and a JPEG."""
type Gallery = tuple[str, list[CaptionedImage]]
"""A heading and its images."""
type Status = Literal["pass", "warning", "fail", "info"]

_MAX_SUBJECT_LENGTH = 100
_MAX_STEM_BYTES = 200
_PATIENT_COUNT = re.compile(r"\(n [=≤] [\d,]+\)")


@dataclass(frozen=True)
class Cell:
    """A table cell with a link or a status. `str(cell)` is its text."""

    text: str
    url: str | None = None
    status: Status | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ReportTable:
    """A table in a report or a model card. A cell is text, an integer, None or a `Cell`."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    _: KW_ONLY
    note: str = ""
    """Shown below the table."""
    data: pl.DataFrame | None = None
    """The unrounded values that `rows` display."""
    has_ids: bool = False
    """Whether `rows` or `data` may hold a patient or slide id."""
    is_searchable: bool = False
    """Whether the page scrolls the rows below a search box, for a table of any length."""


@dataclass(frozen=True)
class ReportFigure:
    """A figure that is drawn only when it is rendered, by `figures.rendering.render_formats`."""

    title: str
    """Names the target or endpoint. It is rendered above the plot, so the file stands alone."""
    draw: Callable[[], Figure]
    data: pl.DataFrame | None = None
    """The plotted values. None only for a plugin's figure that does not supply them."""
    _: KW_ONLY
    subtitle: str = ""
    """Names the cohort and its size. It is rendered below the title."""
    caption: str = ""
    """How to read the figure. It is text beside the image."""
    has_ids: bool = False
    """Whether the image or `data` may hold a patient or slide id."""
    is_preview: bool = False
    """Whether the Dagster UI also shows the figure."""


@dataclass(frozen=True)
class SlideCase:
    """One slide's call, with its heat maps. It always holds a slide id."""

    heading: str
    text: str
    images: Sequence[CaptionedImage]
    status: Status = "info"
    url: str | None = None
    tiles: Sequence[CaptionedImage] = ()
    """Small images, in one row below `images`."""


class Finding(NamedTuple):
    """One line of the verdict on the first screen."""

    topic: str
    """A short label, such as "Added value"."""
    status: Status
    text: str
    """One sentence of at most about 150 characters, without patient or slide ids."""


@dataclass
class Section:
    """A section of a report: a paragraph followed by tables, figures and image galleries."""

    title: str
    text: str = ""
    tables: list[ReportTable] = field(default_factory=list)
    figures: Mapping[str, ReportFigure | bytes] = field(default_factory=dict)
    """By a short name, which ends the file name. Bytes are an SVG that only the page shows."""
    galleries: list[Gallery] = field(default_factory=list)
    """Their captions hold slide ids."""
    notices: list[str] = field(default_factory=list)
    """Highlighted statements, shown between the paragraph and the tables."""
    _: KW_ONLY
    findings: list[Finding] = field(default_factory=list)
    """Lines that the first screen shows, each with a link to this section."""
    methods: str = ""
    """Sentences for the Methods section, on what was in fact computed for this section."""
    cases: list[SlideCase] = field(default_factory=list)
    subject: str = ""
    """The target or analysis, which starts the figures' file names. The builder sets a target."""
    has_ids: bool = False
    """Whether `text` or `notices` may hold a patient or slide id."""
    is_collapsed: bool = False
    """Whether the screen shows only the title until it is clicked. It is always printed."""

    @property
    def nonempty_tables(self) -> list[ReportTable]:
        """The tables that have at least one row. The page omits the others."""
        return [table for table in self.tables if table.rows]


@dataclass(frozen=True)
class Headline:
    """A main result, in large type on the first screen."""

    label: str
    """Such as "tcga, cross-validated (n = 855)"."""
    value: str
    """Such as "AUC 0.82"."""
    detail: str = ""
    """Such as "95% CI 0.79–0.84"."""


@dataclass
class Summary:
    """The first screen of a report."""

    verdict: str = ""
    status: Status = "info"
    headlines: list[Headline] = field(default_factory=list)
    findings: list[tuple[Finding, Section | None]] = field(default_factory=list)
    """Each finding, with the section that it links to."""
    tables: list[ReportTable] = field(default_factory=list)
    figure: ReportFigure | None = None
    """It may also be the figure of a section."""


@dataclass(frozen=True)
class Report:
    """Everything that a report says."""

    title: str
    subtitle: str
    summary: Summary
    sections: Sequence[Section]
    methods: Sequence[str] = ()
    """The paragraphs of the methods text."""
    simulated: bool = False

    def iter_figures(self) -> Iterator[tuple[str, ReportFigure]]:
        """Yield each figure with a file stem that is unique in the report, such as `tp53_roc`."""
        used_stems: set[str] = set()
        is_summary_listed = self.summary.figure is None
        for section in self.sections:
            for name, figure in section.figures.items():
                if isinstance(figure, ReportFigure):
                    is_summary_listed |= figure is self.summary.figure
                    yield _reserve_stem(section.subject, name, used_stems), figure
        if self.summary.figure and not is_summary_listed:
            yield _reserve_stem("", "summary", used_stems), self.summary.figure

    def iter_tables(self) -> Iterator[tuple[str, ReportTable]]:
        """Yield each table that has rows with a file stem that is unique among the tables."""
        used_stems: set[str] = set()
        for section in (Section("Summary", tables=self.summary.tables), *self.sections):
            for table in section.nonempty_tables:
                yield _reserve_stem(section.title, table.caption, used_stems), table


def format_anchor(subject: str) -> str:
    """Format the id, for a link's fragment, of the collapsed sections that have `subject`."""
    return f"about-{subject.encode().hex()}"


def _reserve_stem(subject: str, name: str, used_stems: set[str]) -> str:
    """Return a file stem for `subject` and `name` that is not in `used_stems`, and add it."""
    # A count of patients is left out, so that a new patient does not rename the file.
    text = f"{subject[:_MAX_SUBJECT_LENGTH]} {_PATIENT_COUNT.sub('', name)}".lower()
    base_stem = (
        re.sub(r"\W+", "_", text).strip("_").encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    )
    stem = base_stem or "untitled"
    copy_number = 1
    while stem in used_stems:
        copy_number += 1
        stem = f"{base_stem}_{copy_number}"
    used_stems.add(stem)
    return stem
