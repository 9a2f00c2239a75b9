"""Messages and progress, through the logger `molpath_platform`. By default nothing is printed."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

_LINE_INTERVAL_S = 10
_LISTENER_INTERVAL_S = 30
_listener = ContextVar[Callable[[str], None] | None]("progress_listener", default=None)
_logger = logging.getLogger("molpath_platform")
_logger.addHandler(logging.NullHandler())


class _ConsoleHandler(logging.Handler):
    """Print to the current `sys.stderr`, which a progress bar replaces while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def configure_console_logging() -> None:
    """Print messages of level INFO and above, and progress, on standard error. Idempotent."""
    if not any(isinstance(handler, _ConsoleHandler) for handler in _logger.handlers):
        _logger.addHandler(_ConsoleHandler())
    _logger.setLevel(logging.INFO)
    _logger.propagate = False  # A handler of the root logger would print each message again.
    # If Ctrl-C arrives while a connection closes, the pool logs a traceback before it re-raises.
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)


@contextmanager
def forward_progress(listener: Callable[[str], None]) -> Iterator[None]:
    """Also pass periodic progress lines to `listener`, whatever the logger's level."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`. If INFO is enabled, show a bar on a terminal, or else log periodic lines.

    Args:
        items: The items to iterate over.
        description: The label of the bar or line.
        total: The expected item count.
    """
    if listener := _listener.get():
        items = _report_progress(items, description, total, listener, _LISTENER_INTERVAL_S)
    if _logger.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            yield from bar.track(items, total, description=description)
        return
    yield from _report_progress(items, f"  {description}", total, log_message, _LINE_INTERVAL_S)


def _report_progress[T](
    items: Iterable[T],
    description: str,
    total: int,
    report_line: Callable[[str], None],
    interval_s: float,
) -> Iterator[T]:
    start_s = time.monotonic()
    last_line_s = start_s
    for completed_count, item in enumerate(items, 1):
        yield item
        if (now_s := time.monotonic()) > last_line_s + interval_s:
            remaining_s = (now_s - start_s) / completed_count * max(total - completed_count, 0)
            remaining_time = timedelta(seconds=round(remaining_s))
            report_line(f"{description}: {completed_count:,} of {total:,}, {remaining_time} left")
            last_line_s = now_s


def log_message(message: str) -> None:
    """Log `message` at level INFO."""
    _logger.info(message)


def log_warning(message: str) -> None:
    """Log `message` at level WARNING."""
    _logger.warning(message)
