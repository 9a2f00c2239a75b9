"""Format tables and users' text as Markdown."""

import re

from molpath_platform.reports.content import ReportTable


def escape_markdown(text: object) -> str:
    """Return `text` on one line, with the characters escaped that would start markup or a cell."""
    line = "" if text is None else " ".join(str(text).split())
    # An underscore inside a word, and `<` before a space as in "p < 0.05", are not markup.
    return re.sub(r"[\\`*\[\]|~$]|<(?! )|(?<! )>|\b_|_\b|^[#>]", r"\\\g<0>", line)


def format_markdown_table(table: ReportTable) -> str:
    """Format `table` with its caption above it and its note below."""
    rows = [
        map(escape_markdown, table.header),
        ["---"] * len(table.header),
        *(map(escape_markdown, row) for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(
        filter(None, [escape_markdown(table.caption), grid, escape_markdown(table.note)])
    )
