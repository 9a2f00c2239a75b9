"""Detect the devices and cores available to this process, and divide them among workers."""

import ctypes
import math
import os
import platform
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_WORKER_MEMORY_GB = 2
_CORES_PER_NETWORK = 8
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class WorkerResources:
    """Specify the device and the number of threads that one worker may use.

    The device `auto` is resolved on the worker's host.
    """

    device: str = "cpu"
    thread_count: int = 1
    server_address: str | None = None
    """The socket of the process that runs networks on `device`, if this worker only reads."""
    job_count: int = 1
    """The number of jobs whose networks run on `device`."""


@cache
def count_usable_cores() -> int:
    """Return the number of cores, limited by affinity masks (Slurm, taskset) and cgroup quotas."""
    from joblib import cpu_count

    return int(cpu_count())


@cache
def list_accelerators() -> tuple[str, ...]:
    """Return the torch device name of every visible GPU."""
    if sys.platform == "linux" and not any(map(os.path.exists, _GPU_DRIVER_FILES)):
        return ()  # Avoids importing torch, which takes seconds.
    import torch

    if torch.cuda.is_available():
        return tuple(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return ("mps",) if torch.backends.mps.is_available() else ()


def get_default_device() -> str:
    """Return the first accelerator, or `cpu` if there is none."""
    return next(iter(list_accelerators()), "cpu")


def resolve_device(resources: WorkerResources) -> str:
    """Return the torch device name of `resources`, on the worker's host."""
    return get_default_device() if resources.device == "auto" else resources.device


def configure_device(resources: WorkerResources) -> str:
    """Configure torch in this process for `resources`, and return the resolved device name."""
    import torch

    device = resolve_device(resources)
    torch.set_num_threads(resources.thread_count if device == "cpu" else 1)
    configure_malloc()
    return device


@cache
def configure_malloc() -> None:
    """Raise glibc's mmap and trim thresholds, so that freed activations stay in the heap.

    By default each layer's output is returned to the kernel, and the resulting page faults take a
    quarter of a forward pass.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def allocate_cpu_workers(job_count: int, max_workers: int | None = None) -> list[WorkerResources]:
    """Allocate one CPU worker per core, as far as memory allows.

    Args:
        job_count: Number of pending jobs. Surplus cores become threads of the workers.
        max_workers: Upper limit on the number of cores.
    """
    core_count = _limit_core_count(max_workers)
    worker_count = max(1, min(job_count, core_count, _get_memory_limit_gb() // _WORKER_MEMORY_GB))
    return [WorkerResources("cpu", core_count // worker_count)] * worker_count


def allocate_network_workers(max_workers: int | None = None) -> list[WorkerResources]:
    """Allocate one worker per accelerator, or else one per group of cores.

    The thread count is independent of the number of jobs, so that embeddings are too.

    Args:
        max_workers: Upper limit on the number of cores.
    """
    core_count = _limit_core_count(max_workers)
    devices = list_accelerators() or ("cpu",) * math.ceil(core_count / _CORES_PER_NETWORK)
    return [WorkerResources(device, max(1, core_count // len(devices))) for device in devices]


def _limit_core_count(max_workers: int | None) -> int:
    return min(max_workers or count_usable_cores(), count_usable_cores())


def _get_memory_limit_gb() -> int:
    limit_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    quota_path = Path("/sys/fs/cgroup/memory.max")
    if quota_path.exists():
        quota = quota_path.read_text().strip()
        if quota.isdigit():
            limit_bytes = min(limit_bytes, int(quota))
    return limit_bytes >> 30
