"""Render a report as a self-contained HTML page."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from molpath_platform.reports.content import (
    CaptionedImage,
    Cell,
    Finding,
    Gallery,
    Report,
    ReportFigure,
    ReportTable,
    Section,
    format_anchor,
)
from molpath_platform.reports.tables import build_table_from_frame, build_table_with_headings

# Plugins import their sections' types and table builders from this module.
__all__ = [
    "CaptionedImage",
    "Gallery",
    "ReportTable",
    "Section",
    "build_table_from_frame",
    "build_table_with_headings",
    "render_page",
]

_MAX_INITIAL_ROW_COUNT = 1500
"""A searchable table's further rows are parsed, but not laid out until a search finds them."""
_MAX_PRINTED_ROW_COUNT = 100
_MAX_UNBROKEN_LENGTH = 22


def render_page(
    report: Report, svg_by_figure_id: Mapping[int, bytes], project_url: str | None = None
) -> str:
    """Render `report` as HTML with every image embedded as a data URL.

    Args:
        report: The content.
        svg_by_figure_id: The SVG document of each of its figures, by `id(figure)`.
        project_url: The link to the project page, if this is another page.
    """

    def get_svg(figure: ReportFigure | bytes) -> bytes:
        return figure if isinstance(figure, bytes) else svg_by_figure_id[id(figure)]

    def get_own_findings(section: Section) -> list[Finding]:
        """Return the findings of `section` that the first screen does not show."""
        shown = [finding for finding, source in report.summary.findings if source is section]
        return [
            finding
            for finding in section.findings
            if finding not in shown and finding.text != section.text
        ]

    # Adjacent collapsed sections of one subject open together.
    groups = groupby(
        report.sections, lambda section: section.subject if section.is_collapsed else id(section)
    )
    return _load_template().render(
        report=report,
        groups=[list(sections) for _, sections in groups],
        anchors={id(section): f"s{number}" for number, section in enumerate(report.sections, 1)},
        get_own_findings=get_own_findings,
        project_url=project_url,
        get_svg=get_svg,
    )


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("molpath_platform", "reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = files("molpath_platform.reports").joinpath("search.js").read_text("utf-8")
    environment.filters["base64"] = _encode_base64
    environment.filters["code"] = _mark_code
    environment.tests["cell"] = lambda value: isinstance(value, Cell)
    template_globals = {
        "id": id,
        "format_anchor": format_anchor,
        "script": script,
        "script_digest": _encode_base64(hashlib.sha256(script.encode()).digest()),
        "max_initial_row_count": _MAX_INITIAL_ROW_COUNT,
        "max_printed_row_count": _MAX_PRINTED_ROW_COUNT,
        "max_unbroken_length": _MAX_UNBROKEN_LENGTH,
    }
    return environment.get_template("report.html.j2", globals=template_globals)


def _mark_code(text: str) -> Markup:
    """Escape `text`, and turn its spans in backticks into code elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
