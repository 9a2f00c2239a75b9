"""Reserve the cores and GPUs of this machine for the jobs of one step."""

import math
import multiprocessing
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from molpath_platform import devices
from molpath_platform.devices import WorkerResources
from molpath_platform.engine.locks import lock_gpu
from molpath_platform.engine.workers import (
    DaskWorkers,
    LocalWorkers,
    Workers,
    block_interrupts,
    initialize_worker,
)

_SOCKET_ROOT = "/tmp"
"""A socket's path has at most about 100 bytes, which a scheduler's `TMPDIR` can exceed."""


@contextmanager
def reserve_resources(
    workers: Workers, job_count: int, max_workers: int | None, uses_network: bool
) -> Iterator[list[WorkerResources]]:
    """Yield the resources of each worker, and hold the GPU lock while they include a GPU.

    With GPUs, there is a worker for each core, and a server process for each GPU.

    Args:
        workers: What runs the jobs.
        job_count: The number of jobs.
        max_workers: The upper limit on the number of cores.
        uses_network: Whether the jobs run a neural network.
    """
    if not uses_network or isinstance(workers, DaskWorkers):
        yield devices.allocate_cpu_workers(job_count, max_workers)
    elif not devices.list_accelerators():
        yield devices.allocate_network_workers(max_workers)
    elif not isinstance(workers, LocalWorkers):
        with lock_gpu():
            yield devices.allocate_network_workers(max_workers)
    else:
        readers = devices.allocate_cpu_workers(job_count, max_workers)
        device_names = devices.list_accelerators()[: len(readers)]
        job_count = math.ceil(job_count / len(device_names))
        with lock_gpu(), start_servers(device_names) as addresses:
            servers = cycle(zip(device_names, addresses, strict=True))
            yield [
                replace(reader, device=device, server_address=address, job_count=job_count)
                for reader, (device, address) in zip(readers, servers, strict=False)
            ]


def has_multicore_workers(workers: Workers, max_workers: int | None) -> bool:
    """Return whether each of `workers` takes several of the `max_workers` cores for a network.

    Single-threaded work in such a worker would leave its other cores idle.
    """
    return (
        isinstance(workers, LocalWorkers)
        and not devices.list_accelerators()
        and devices.allocate_network_workers(max_workers)[0].thread_count > 1
    )


@contextmanager
def start_servers(device_names: Sequence[str]) -> Iterator[list[str]]:
    """Start a server process for each of `device_names`, and yield their addresses at once.

    The processes are killed on exit, which releases the memory of the devices.
    """
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(None, "molpath", _SOCKET_ROOT))
        addresses = [str(Path(directory, str(index))) for index in range(len(device_names))]
        for device, address in zip(device_names, addresses, strict=True):
            # Clients can connect while the process starts, and get an error once it has exited.
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                spawn_context = multiprocessing.get_context("spawn")
                process = spawn_context.Process(target=_run_server, args=(listener, device))
                with block_interrupts():
                    process.start()
                    stack.callback(process.join)
                    stack.callback(process.kill)
        yield addresses


def _run_server(listener: socket.socket, device: str) -> None:
    initialize_worker()
    from molpath_platform.streaming.server import serve_device

    serve_device(listener, device)
