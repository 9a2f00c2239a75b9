"""Start `molpath run` in a child process, and report whether any run is in progress."""

import atexit
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

from molpath_platform.engine.locks import is_project_locked
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import Json

_MAX_LOG_LINE_COUNT = 40


class RunLauncher:
    """Run the project at `root`, one run at a time. A run is interrupted when the viewer exits."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.RLock()
        self._log_lines = deque[str](maxlen=_MAX_LOG_LINE_COUNT)
        self._has_child = False
        self._exit_status: int | None = None

    def get_status(self) -> Json:
        """Return whether any run is in progress, and the output of the last one started here."""
        with self._lock:
            return {
                "is_running": self._has_child or is_project_locked(self._root),
                "started_here": self._has_child,
                "exit_status": self._exit_status,
                "log": list(self._log_lines),
            }

    def start_run(self) -> Json:
        """Start a run, and return its status. Raise ViewerError if one is in progress."""
        with self._lock:
            if self.get_status()["is_running"]:
                raise ViewerError(
                    ErrorCode.RUN_IN_PROGRESS, "A run is in progress. Start another when it ends."
                )
            process = subprocess.Popen(
                # With -P, a file in the working directory cannot replace a module.
                [sys.executable, "-P", "-m", "molpath_platform", "run", "--project", self._root],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            atexit.register(process.terminate)
            self._has_child = True
            self._exit_status = None
            self._log_lines.clear()
            threading.Thread(target=self._collect_output, args=[process], daemon=True).start()
            return self.get_status()

    def _collect_output(self, process: subprocess.Popen[str]) -> None:
        with process:
            for line in process.stdout or ():
                with self._lock:
                    self._log_lines.append(line.rstrip())
        atexit.unregister(process.terminate)
        with self._lock:
            self._exit_status = process.returncode
            self._has_child = False
