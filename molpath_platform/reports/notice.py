"""Mark a report whose study is no longer current."""

import html
import re
from pathlib import Path

from molpath_platform.files import write_bytes

_NOTICE = re.compile(rb'(?<=<body>\n)(<p role="alert".*?</p>\n)?', re.DOTALL)
_STYLE = "max-width: none; padding: .5rem .8rem; background: #fff3cd; color: #5c4400"


def set_report_notice(path: Path, cause: str | None) -> None:
    """Show `cause` at the top of the report at `path`, or remove the notice if it is None."""
    notice = ""
    if cause is not None:
        notice = (
            f'<p role="alert" style="{_STYLE}"><b>This report is not current.</b> '
            f"{html.escape(cause)}</p>\n"
        )
    page = path.read_bytes()
    marked_page = _NOTICE.sub(lambda _: notice.encode(), page, count=1)
    if marked_page != page:
        write_bytes(path, marked_page)
