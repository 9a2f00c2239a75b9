"""Validate an annotation file on a worker, and list its regions."""

from dataclasses import dataclass
from pathlib import Path

from molpath_platform.devices import WorkerResources
from molpath_platform.engine.cache import JobResult, SlideJob


@dataclass(frozen=True)
class AnnotationResult(JobResult):
    """Summarise an annotation file."""

    regions: list[list[str]]
    """The names of each kind of region that has an area, starting with its class."""
    has_area: bool
    """Whether any shape, which may be a hole, has an area."""


def summarize_annotations(
    job: SlideJob, resources: WorkerResources, *, path: Path
) -> AnnotationResult:
    """Read the annotation file `path` of the slide of `job`."""
    from molpath_platform.cohorts.annotations import read_annotations

    areas = [region for region in read_annotations(path).regions if not region.geometry.is_empty]
    names = dict.fromkeys(region.names for region in areas if not region.is_hole)
    return AnnotationResult(list(map(list, names)), bool(areas))
