"""File locks, which the operating system releases when the holding process exits."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from molpath_platform.devices import list_accelerators
from molpath_platform.engine.progress import log_message
from molpath_platform.files import compute_digest
from molpath_platform.paths import STATE_NAME


@contextmanager
def lock_project(root: Path) -> Iterator[None]:
    """Hold the reentrant lock of the project at `root`, blocking until it is free."""
    with _hold_lock(root / STATE_NAME / "run.lock", "Waiting for another run of this project."):
        yield


def try_lock_project(root: Path) -> AbstractContextManager[bool]:
    """Try to lock the project at `root` without blocking. Yield whether it was acquired."""
    return _try_lock(root / STATE_NAME / "run.lock")


def is_project_locked(root: Path) -> bool:
    """Return whether a run holds the lock of the project at `root`, without writing any file."""
    try:
        with (root / STATE_NAME / "run.lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def lock_statuses(root: Path) -> AbstractContextManager[None]:
    """Hold the reentrant lock on reporting the statuses of the project at `root`."""
    return _hold_lock(root / STATE_NAME / "status.lock", "Waiting for the UI's status update.")


def try_lock_statuses(root: Path) -> AbstractContextManager[bool]:
    """Try the lock of `lock_statuses` without blocking. Yield whether it was acquired."""
    return _try_lock(root / STATE_NAME / "status.lock")


@contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    lock = FileLock(path, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


@contextmanager
def lock_gpu() -> Iterator[None]:
    """Hold the lock on this machine's visible GPUs, shared by all of this user's projects."""
    device_key = compute_digest(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    lock_path = Path.home() / ".cache" / "molpath" / f"gpu-{device_key}.lock"
    with _hold_lock(lock_path, "Waiting for the GPU."):
        yield


def lock_gpu_if(uses_gpu: bool) -> AbstractContextManager[None]:
    """Return the GPU lock if `uses_gpu` and there is an accelerator, else a null context."""
    return lock_gpu() if uses_gpu and list_accelerators() else nullcontext()


@contextmanager
def _hold_lock(path: Path, wait_message: str) -> Iterator[None]:
    lock = FileLock(path, is_singleton=True)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log_message(wait_message)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
