"""Convert a study's report, Table 1, flow diagram and checklist to the contents of files."""

import codecs
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import duckdb
import polars as pl

from molpath_platform.engine.progress import track_progress
from molpath_platform.exports.markdown import escape_markdown, format_markdown_table
from molpath_platform.exports.paper.identifiers import IdRedactor
from molpath_platform.exports.query import write_query_result
from molpath_platform.reports.content import Report, ReportFigure, ReportTable, Section
from molpath_platform.reports.figures.rendering import render_formats
from molpath_platform.reports.tables import has_id_column

_SIMULATED_NOTICE = "**Simulated data. It says nothing about real patients.**"
# A spreadsheet would evaluate an estimate such as "-0.1 (-0.3 to 0.2)" as a formula.
_SIGNED_ESTIMATE_PATTERN = re.compile(r"[+-]\d[\d.,]* (\(|to )[-+\d.,–to )]+")
_CONTENTS = """\
| File | Content |
| --- | --- |
| `table_1.csv` | The analysed patients |
| `figures/` | Each figure as PDF and SVG, and its source data as CSV |
| `tables/` | Each table as it is displayed, and its unrounded values as `.data.csv` |
| `results.md` | Table 1 and all other tables, with their notes |
| `methods.md` | The methods text |
| `tripod_ai.csv`, `tripod_ai.md` | The TRIPOD+AI checklist, with the known answers |"""


@dataclass
class PaperFiles:
    """Collect the files of one export.

    Attributes:
        redactor: Removes ids. If it is None, content with ids is kept.
        content_by_name: The content of each file, by its relative path.
        omitted_titles: The titles of the figures and tables that were left out for their ids.
    """

    redactor: IdRedactor | None
    content_by_name: dict[str, bytes] = field(default_factory=dict)
    omitted_titles: list[str] = field(default_factory=list)

    def add_report(
        self, report: Report, table_one: ReportTable, flow: ReportFigure, checklist: ReportTable
    ) -> None:
        """Add the files of `report`, and of the three items that only a manuscript has."""
        sections = [Section("Patients", figures={"patient flow": flow}), *report.sections]
        summary_tables = self._select_tables(Section("Summary", tables=report.summary.tables))
        report = replace(
            report,
            sections=list(map(self._select_content, sections)),
            summary=replace(report.summary, tables=summary_tables),
        )
        table_one, checklist = map(self._redact_table, (table_one, checklist))
        notices = [_SIMULATED_NOTICE] if report.simulated else []
        with duckdb.connect(config={"threads": 1}) as database:
            legends = self._add_figures(database, report)
            self._add_table(database, "table_1", table_one)
            self._add_table(database, "tripod_ai", checklist)
            for stem, table in report.iter_tables():
                self._add_table(database, f"tables/{stem}", table)
        self._add_markdown("tripod_ai.md", *notices, format_markdown_table(checklist))
        self._add_markdown("methods.md", "# Methods", *map(self._format_text, report.methods))
        self._add_results(report, table_one, notices)
        self._add_readme(report, legends, notices)

    def _select_content(self, section: Section) -> Section:
        """Return `section` without what may hold ids, unless ids are kept."""
        if self.redactor is None:
            return section
        figures = {}
        for name, figure in section.figures.items():
            if not isinstance(figure, ReportFigure):
                continue
            if figure.has_ids or (figure.data is not None and has_id_column(figure.data)):
                self.omitted_titles.append(figure.title)
            else:
                figures[self.redactor.redact_text(name)] = self.redactor.redact_figure(figure)
        return replace(
            section,
            title=self.redactor.redact_text(section.title),
            subject=self.redactor.redact_text(section.subject),
            text="" if section.has_ids else section.text,
            notices=[] if section.has_ids else section.notices,
            tables=self._select_tables(section),
            figures=figures,
        )

    def _select_tables(self, section: Section) -> list[ReportTable]:
        tables = []
        for table in section.nonempty_tables:
            if self.redactor and table.has_ids:
                self.omitted_titles.append(f"{section.title}: {table.caption or 'table'}")
            else:
                tables.append(self._redact_table(table))
        return tables

    def _redact_table(self, table: ReportTable) -> ReportTable:
        return self.redactor.redact_table(table) if self.redactor else table

    def _format_text(self, text: str) -> str:
        return escape_markdown(self.redactor.redact_text(text) if self.redactor else text)

    def _add_figures(self, database: duckdb.DuckDBPyConnection, report: Report) -> list[str]:
        """Add the figures of `report`, and return their legends as Markdown."""
        figures = list(report.iter_figures())
        legends = []
        for stem, figure in track_progress(figures, "figures", len(figures)):
            images = render_formats(figure, ("svg", "pdf"), simulated=report.simulated)
            if self.redactor and self.redactor.has_ids_in_svg(images["svg"]):
                self.omitted_titles.append(figure.title)
                continue
            if figure.data is not None:
                images["csv"] = _format_csv(database, figure.data, has_header=True)
            for suffix, content in images.items():
                self.content_by_name[f"figures/{stem}.{suffix}"] = content
            title = ", ".join(filter(None, [figure.title, figure.subtitle]))
            legends.append(f"- `{stem}`: {escape_markdown(f'{title}. {figure.caption}')}")
        return legends

    def _add_table(
        self, database: duckdb.DuckDBPyConnection, stem: str, table: ReportTable
    ) -> None:
        # Headings can be empty or equal, so they are the first row rather than column names.
        rows = [list(map(_format_cell, row)) for row in (table.header, *table.rows)]
        schema = {str(index): pl.String for index in range(len(table.header))}
        frame = pl.DataFrame(rows, schema, orient="row")
        self.content_by_name[f"{stem}.csv"] = _format_csv(database, frame, has_header=False)
        if table.data is not None:
            content = _format_csv(database, table.data, has_header=True)
            self.content_by_name[f"{stem}.data.csv"] = content

    def _add_markdown(self, name: str, *blocks: str) -> None:
        self.content_by_name[name] = ("\n\n".join(filter(None, blocks)) + "\n").encode()

    def _add_results(self, report: Report, table_one: ReportTable, notices: list[str]) -> None:
        summary = report.summary
        findings = (f"{finding.topic}: {finding.text}" for finding, _ in summary.findings)
        blocks = [
            "# Results",
            *notices,
            self._format_text(summary.verdict),
            "\n".join(f"- {self._format_text(text)}" for text in findings),
            *map(format_markdown_table, (table_one, *summary.tables)),
        ]
        for section in report.sections:
            if section.nonempty_tables or section.notices:
                blocks.append(f"## {escape_markdown(section.title)}")
                blocks += map(self._format_text, (section.text, *section.notices))
                blocks += map(format_markdown_table, section.nonempty_tables)
        self._add_markdown("results.md", *blocks)

    def _add_readme(self, report: Report, legends: list[str], notices: list[str]) -> None:
        id_statement = "**These files hold patient and slide ids.**"
        if self.redactor:
            id_statement = "These files hold no patient or slide id."
        self.omitted_titles = list(dict.fromkeys(self.omitted_titles))
        omissions = "\n".join(f"- {self._format_text(title)}" for title in self.omitted_titles)
        self._add_markdown(
            "README.md",
            f"# {self._format_text(report.title)}",
            *notices,
            f"{self._format_text(report.subtitle)}. {id_statement}",
            _CONTENTS,
            "## Figures",
            "\n".join(legends),
            omissions
            and f"## Left out\n\nThese may hold ids, and need `--with-ids`.\n\n{omissions}",
        )


def _format_cell(cell: object) -> str | None:
    text = "" if cell is None else str(cell)
    if _SIGNED_ESTIMATE_PATTERN.fullmatch(text):
        return text.removeprefix("+").replace("-", "\N{MINUS SIGN}")
    return text or None


def _format_csv(
    database: duckdb.DuckDBPyConnection, frame: pl.DataFrame, *, has_header: bool
) -> bytes:
    database.register("frame", frame)
    with tempfile.TemporaryDirectory(prefix="molpath-") as directory:
        path = Path(directory) / "table.csv"
        write_query_result(database, "FROM frame", path, as_csv=True, has_header=has_header)
        content = path.read_bytes()
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    return content if content.isascii() else codecs.BOM_UTF8 + content
