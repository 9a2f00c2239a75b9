"""Isolate the calling process from the operations that execute steps."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Keep workers from importing the caller's script, and restore the global settings on exit."""
    with ExitStack() as stack:
        # A spawned worker executes the parent's main module, unless its spec is named `__main__`.
        # No job is defined there, so the script needs no `if __name__ == "__main__"` guard.
        main_module = sys.modules["__main__"]
        stack.callback(setattr, main_module, "__spec__", getattr(main_module, "__spec__", None))
        main_module.__spec__ = ModuleSpec("__main__", None)
        stack.enter_context(warnings.catch_warnings())
        # Dagster leaves the handler of SIGINT installed for SIGTERM.
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if cv2 := sys.modules.get("cv2"):
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        yield
