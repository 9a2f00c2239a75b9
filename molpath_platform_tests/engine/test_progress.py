"""Tests of logging and progress reporting."""

import logging
import sys

import pytest

from molpath_platform.engine import progress


@pytest.fixture(autouse=True)
def logger(monkeypatch):
    """The library's logger in its initial state, whatever other tests have configured."""
    logger = logging.getLogger("molpath_platform")
    null_handlers = [item for item in logger.handlers if isinstance(item, logging.NullHandler)]
    monkeypatch.setattr(logger, "handlers", null_handlers)
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(progress, "_LINE_INTERVAL_S", -1)
    previous_level = logger.level
    logger.setLevel(logging.NOTSET)
    yield logger
    logger.setLevel(previous_level)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_library_prints_nothing_by_default(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    progress.log_message("message")
    progress.log_warning("warning")
    assert list(progress.track_progress("ab", "step", 2)) == ["a", "b"]
    assert capsys.readouterr() == ("", "")


def test_console_logging_prints_each_message_once_without_a_prefix(capsys):
    progress.configure_console_logging()
    progress.configure_console_logging()
    progress.log_message("100% done")
    progress.log_warning("warning")
    list(progress.track_progress("a", "step", 1))
    assert capsys.readouterr() == ("", "100% done\nwarning\n  step: 1 of 1, 0:00:00 left\n")


def test_warning_level_hides_messages_and_progress_bars(capsys, monkeypatch, logger):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress.configure_console_logging()
    logger.setLevel(logging.WARNING)
    progress.log_message("message")
    progress.log_warning("warning")
    list(progress.track_progress("a", "step", 1))
    assert capsys.readouterr().err == "warning\n"
