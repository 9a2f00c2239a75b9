"""Turn Ctrl-C and SIGTERM into KeyboardInterrupt, and into the shell's usual exit status."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

INTERRUPTED_MESSAGE = "Interrupted. Finished work is kept."
_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLEANUP_TIMEOUT_S = 3
_wakeup_descriptors: list[int] = []
_received_signals: list[int] = []
_read_lock = threading.Lock()


def install_interrupt_handlers() -> None:
    """Make both signals raise KeyboardInterrupt, and record which one arrives.

    Dagster replaces both handlers, and DuckDB converts the exception into one of its own. The
    wakeup descriptor receives the signal's number whichever handler is installed.
    """
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A shell starts background commands with SIGINT ignored, so set its handler too.
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    _wakeup_descriptors.append(reader)
    threading.Thread(target=_exit_after_cleanup_timeout, args=[reader], daemon=True).start()


def replace_interrupt_handlers(handler: Callable[[], None]) -> None:
    """Call `handler` on either signal, for a command whose normal end is an interrupt."""
    signal.set_wakeup_fd(-1)
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, lambda *_: handler())


def get_received_signal() -> int | None:
    """Return the first SIGINT or SIGTERM since `install_interrupt_handlers`, if any."""
    with _read_lock:
        for descriptor in _wakeup_descriptors:
            with suppress(BlockingIOError):
                _received_signals.extend(os.read(descriptor, 4096))
    return next((number for number in _received_signals if number in _TERMINATION_SIGNALS), None)


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt if a library has swallowed or converted one."""
    if get_received_signal() is not None:
        raise KeyboardInterrupt


def _exit_after_cleanup_timeout(wakeup_descriptor: int) -> None:
    """End a process that is blocked in native code. Writes are atomic, so nothing is lost."""
    while (signal_number := get_received_signal()) is None:
        select.select([wakeup_descriptor], [], [], 1)
    time.sleep(_CLEANUP_TIMEOUT_S)
    print(INTERRUPTED_MESSAGE, file=sys.stderr, flush=True)
    os._exit(128 + signal_number)
