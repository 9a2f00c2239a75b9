"""Run per-slide jobs in local processes or on a Dask cluster, and retry after a crash."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from molpath_platform.devices import WorkerResources
from molpath_platform.errors import ConfigError, MolPathError
from molpath_platform.startup import configure_gc

_MAX_ATTEMPTS = 3
_WORKER_TIMEOUT_S = 600


@dataclass(frozen=True)
class Crash:
    """Replace the result of a job whose worker crashed in every attempt."""


class InlineWorkers:
    """Run jobs sequentially in this process, with the threads of all workers combined."""

    def map[J](
        self,
        function: Callable[[J, WorkerResources], Any],
        jobs: Sequence[J],
        worker_resources: list[WorkerResources],
    ) -> Iterator[tuple[int, Any]]:
        """Run `jobs` in order. The parameters and results are those of `LocalWorkers.map`."""
        thread_count = sum(resources.thread_count for resources in worker_resources)
        combined_resources = replace(worker_resources[0], thread_count=thread_count)
        return enumerate(function(job, combined_resources) for job in jobs)

    def close(self) -> None:
        """Do nothing: there are no worker processes."""


class LocalWorkers:
    """Run jobs in single-process pools, so that a crash fails no other worker's job."""

    def __init__(self) -> None:
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def map[J](
        self,
        function: Callable[[J, WorkerResources], Any],
        jobs: Sequence[J],
        worker_resources: list[WorkerResources],
    ) -> Iterator[tuple[int, Any]]:
        """Yield (job index, result or Crash) in completion order.

        Args:
            function: Called on a worker with a job and the worker's resources.
            jobs: The jobs, which must be picklable.
            worker_resources: The device and thread count of each worker.
        """
        pending_indices = deque(range(len(jobs)))
        attempt_counts = [0] * len(jobs)
        idle_workers = list(reversed(range(len(worker_resources))))
        running_jobs: dict[Future[Any], tuple[int, int]] = {}
        try:
            while pending_indices or running_jobs:
                while pending_indices and idle_workers:
                    index = pending_indices.popleft()
                    worker_index = idle_workers.pop()
                    future = self._submit_call(
                        worker_index, function, jobs[index], worker_resources[worker_index]
                    )
                    running_jobs[future] = (index, worker_index)
                for future in wait(running_jobs, return_when=FIRST_COMPLETED).done:
                    index, worker_index = running_jobs.pop(future)
                    idle_workers.append(worker_index)
                    attempt_counts[index] += 1
                    if not isinstance(future.exception(), BrokenProcessPool):
                        yield index, future.result()
                    elif attempt_counts[index] < _MAX_ATTEMPTS:
                        pending_indices.appendleft(index)
                    else:
                        yield index, Crash()
        finally:
            if running_jobs:
                self.close()

    def close(self) -> None:
        """Kill the worker processes."""
        # Jobs write atomically, so killing loses nothing and avoids torch's slow exit.
        for pool in self._pools.values():
            pool.kill_workers()
        self._pools.clear()

    def _submit_call(self, worker_index: int, *call: Any) -> Future[Any]:
        if worker_index in self._pools:
            try:
                return self._pools[worker_index].submit(*call)
            except BrokenProcessPool:
                self._pools[worker_index].shutdown()
        spawn_context = multiprocessing.get_context("spawn")
        self._pools[worker_index] = ProcessPoolExecutor(
            1, spawn_context, initializer=initialize_worker
        )
        with block_interrupts():
            return self._pools[worker_index].submit(*call)


@contextmanager
def block_interrupts() -> Iterator[None]:
    """Block SIGINT. A process that starts meanwhile inherits that, so Ctrl-C cannot reach it."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def initialize_worker() -> None:
    """Configure a spawned process, which then exits when its parent does."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    configure_gc()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threading.Thread(target=exit_with_parent, daemon=True).start()


class DaskWorkers:
    """Run jobs on the Dask cluster at `address`.

    Workers need MolPath installed, and the slides and the project at the same paths.
    """

    def __init__(self, address: str) -> None:
        self._address = address

    def map[J](
        self,
        function: Callable[[J, WorkerResources], Any],
        jobs: Sequence[J],
        worker_resources: list[WorkerResources],
    ) -> Iterator[tuple[int, Any]]:
        """Run `jobs` like `LocalWorkers.map`. The cluster ignores `worker_resources`."""
        try:
            import distributed
        except ImportError:
            raise ConfigError(
                "compute.scheduler needs Dask. From the MolPath directory, run: "
                'pip install ".[dask]"'
            ) from None
        try:
            with distributed.Client(self._address, timeout=15, set_as_default=False) as client:
                client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_S)
                futures = client.map(_run_on_dask_worker, [function] * len(jobs), jobs, pure=False)
                indices = {future.key: index for index, future in enumerate(futures)}
                for future in distributed.as_completed(futures, loop=client.loop):
                    has_crashed = isinstance(future.exception(), distributed.KilledWorker)
                    yield indices[future.key], Crash() if has_crashed else future.result()
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None):  # An I/O error raised by a job.
                raise
            raise MolPathError(
                f"compute.scheduler: no Dask scheduler with workers at {self._address} ({error}). "
                "Start `dask scheduler` and `dask worker`, or remove the setting."
            ) from error

    def close(self) -> None:
        """Do nothing: the user manages the cluster."""


Workers = InlineWorkers | LocalWorkers | DaskWorkers


def _run_on_dask_worker[J](function: Callable[[J, WorkerResources], Any], job: J) -> Any:
    return function(job, WorkerResources("auto", int(os.environ.get("OMP_NUM_THREADS") or 1)))
