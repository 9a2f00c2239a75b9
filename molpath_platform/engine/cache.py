"""Per-slide job results, cached by content and settings and shared by all studies."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.fingerprints import ContentBaseline
from molpath_platform.errors import MolPathError, SlideError, SlideFailure, SlideFailureCode
from molpath_platform.files import compute_file_digest
from molpath_platform.integrity import (
    get_stamp,
    read_rebuildable_json,
    try_file_digest,
    write_checked_json,
)

type EntrySummary = dict[str, Any]
"""The JSON of a cache entry. `files` lists the suffixes of its other files."""

_OUT_OF_MEMORY = SlideFailure(
    SlideFailureCode.OUT_OF_MEMORY, "There was not enough memory to process it.", is_transient=True
)
_FILE_CHANGED = SlideFailure(
    SlideFailureCode.CHANGED,
    "The file changed or was deleted while it was being read.",
    is_transient=True,
)
_baseline_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """Hold the result of a job on one slide. Subclasses add fields, which are stored by name."""

    files: Sequence[str] = ()
    """The suffixes of the files that the job wrote to its cache entry."""
    failure: SlideFailure | None = None
    """Set if the slide is set aside although the job wrote its files."""

    def to_summary(self) -> EntrySummary:
        """Serialise the result for its cache entry."""
        summary = asdict(self)
        del summary["failure"]
        if not self.files:
            del summary["files"]
        return summary | self.failure.to_columns() if self.failure else summary

    @classmethod
    def from_summary(cls, summary: EntrySummary) -> Self | SlideFailure:
        """Deserialise the result in `summary`, or the failure of a job that wrote no file."""
        failure = parse_failure(summary)
        if failure and "files" not in summary:
            return failure
        values = {item.name: summary[item.name] for item in fields(cls) if item.name in summary}
        return cls(**values, failure=failure)


def parse_failure(summary: EntrySummary) -> SlideFailure | None:
    """Return the failure in `summary`, if any. One that release 0.1.0 cached has no code."""
    if "reason" not in summary:
        return None
    code = SlideFailureCode(summary.get("reason_code", SlideFailureCode.OTHER))
    return SlideFailure(code, summary["reason"])


@dataclass(frozen=True)
class CacheEntry:
    """Locate the files of one cache entry. The summary is written last and marks completion."""

    directory: Path
    key: str

    def get_path(self, suffix: str) -> Path:
        """Return the path of the entry's file with `suffix`."""
        return self.directory / self.key[:2] / f"{self.key}{suffix}"

    @contextmanager
    def manage_checkpoints(self) -> Iterator[Callable[[str], Path]]:
        """Yield a function from checkpoint name to path. Delete the checkpoints on success."""
        yield lambda name: self.get_path(f".{name}.checkpoint")
        for path in self.get_path("").parent.glob(f"{self.key}.*.checkpoint"):
            path.unlink()

    def commit_result(self, result: EntrySummary) -> EntrySummary:
        """Complete the entry with `result`, whose `files` lists the suffixes that were written."""
        digests = {
            suffix: compute_file_digest(self.get_path(suffix)) for suffix in result.get("files", ())
        }
        summary = result | {"digests": digests}
        write_checked_json(self.get_path(".json"), summary)
        return summary

    def read_result(
        self, get_digest: Callable[[Path], str | None] = try_file_digest
    ) -> EntrySummary | None:
        """Return the summary, or None if any file of the entry is missing or damaged.

        Args:
            get_digest: Hashes a file. Callers that check many entries pass a caching function.
        """
        summary = read_rebuildable_json(self.get_path(".json"))
        digests = summary.get("digests", {})  # Entries of release 0.1.0 have none.
        for suffix in summary.get("files", ()):
            path = self.get_path(suffix)
            is_intact = get_digest(path) == digests[suffix] if suffix in digests else path.exists()
            if not is_intact:
                return None
        return summary or None


@dataclass(frozen=True)
class SlideJob[R: JobResult = Any]:
    """Describe a function call on one slide, and the cache entry for its result."""

    slide_id: str
    path: Path
    entry: CacheEntry
    function: Callable[..., R]
    """Called with the job, the worker's resources and `arguments`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    stamp: list[int] = field(default_factory=list)
    """The file's size, mtime and ctime when its fingerprint was verified."""
    baseline: ContentBaseline | None = None


type JobOutcome = EntrySummary | SlideFailure
"""The summary that was cached, or a transient failure."""


@dataclass(frozen=True)
class JobGroup:
    """Describe jobs on one slide that share work, such as decoding its tiles.

    A group is only an optimisation: each job that it does not complete runs alone later.
    """

    jobs: Sequence[SlideJob]
    function: Callable[[Sequence[SlideJob], WorkerResources], dict[CacheEntry, JobOutcome]]
    """Calls `complete_job` for some of the jobs, and returns their outcomes."""
    uses_network: bool
    preparations: Sequence[SlideJob] = ()
    """Single-threaded jobs whose work `function` does itself, unless they have run before it."""


def run_job(job: SlideJob, resources: WorkerResources) -> JobOutcome:
    """Run `job` on a worker that has `resources`, and cache the result unless it is transient."""
    _prepare_worker(job)
    return complete_job(job, partial(job.function, job, resources, **job.arguments))


def run_job_group(group: JobGroup, resources: WorkerResources) -> dict[CacheEntry, JobOutcome]:
    """Run `group` on a worker that has `resources`, and return the outcomes by cache entry."""
    _prepare_worker(group.jobs[0])
    return group.function(group.jobs, resources)


def complete_job(job: SlideJob, compute_result: Callable[[], JobResult]) -> JobOutcome:
    """Cache what `compute_result` returns or raises for `job`, unless the failure is transient."""
    result: JobResult | SlideFailure
    try:
        result = compute_result()
    except SlideError as error:
        result = error.failure
    except MemoryError:
        result = _OUT_OF_MEMORY
    _record_baseline(job)
    if not job.stamp or get_stamp(job.path)[:2] != job.stamp[:2]:
        return _FILE_CHANGED
    if isinstance(result, JobResult):
        return job.entry.commit_result(result.to_summary())
    return result if result.is_transient else job.entry.commit_result(result.to_columns())


def _prepare_worker(job: SlideJob) -> None:
    """Check that this process can run `job`, and start to hash its slide."""
    import cv2

    cv2.setNumThreads(1)  # There is one worker per core.
    cache_directory = job.entry.directory.parent
    if not cache_directory.is_dir():
        raise MolPathError(f"A worker cannot access {cache_directory}. Share it with workers.")
    # The sequential read also fills the page cache ahead of the readers.
    if job.baseline is not None:
        threading.Thread(target=_record_baseline, args=(job,), daemon=True).start()


def _record_baseline(job: SlideJob) -> None:
    """Hash the slide of `job` unless that is done, or wait for the thread that is doing so."""
    if job.baseline is not None:
        # Without a baseline, any later change of mtime counts as an edit.
        with _baseline_lock, suppress(OSError):
            job.baseline.record_digest(job.path, job.stamp)
