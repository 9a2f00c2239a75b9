"""Validate the annotation files of a cohort's slides, and count their regions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from molpath_platform.assets.cohorts.slide_listing import FAILURE_BY_PLACEHOLDER_FINGERPRINT
from molpath_platform.cohorts.region_names import select_region_name
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.errors import SlideFailure
from molpath_platform.files import compute_digest
from molpath_platform.tasks.annotations import AnnotationResult, summarize_annotations
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_VERSION = "1"


@dataclass
class AnnotationSummary:
    """Summarise the annotations of a cohort."""

    slide_counts: Counter[str] = field(default_factory=Counter)
    """The number of slides with each region."""
    region_keys: set[str] = field(default_factory=set)
    """Every case-folded name by which `tiles.regions` can select a region."""
    unused: list[UnusedInputs] = field(default_factory=list)

    def to_data(self) -> dict[str, Any]:
        """Return the data of the `slides` step."""
        if not self.slide_counts:
            return {}
        return {
            "region_slide_counts": dict(sorted(self.slide_counts.items())),
            "region_keys": sorted(self.region_keys),
        }


def check_annotations(
    context: StepContext, rows: list[Row], fingerprints: Mapping[str, str]
) -> AnnotationSummary:
    """Read the annotations of the usable `rows`, and set aside the slides of invalid files.

    Args:
        context: The context of the `slides` step.
        rows: The rows of `slide_files`, which are changed in place.
        fingerprints: The fingerprint of each `annotation_path`.
    """
    summary = AnnotationSummary()
    annotated_rows = []
    for row in rows:
        if row["annotation_path"] and not row["reason"]:
            fingerprint = fingerprints[row["annotation_path"]]
            if failure := FAILURE_BY_PLACEHOLDER_FINGERPRINT.get(fingerprint):
                message = f"Annotation file {row['annotation_path']}: {failure.message}"
                row |= SlideFailure(failure.code, message).to_columns()
            else:
                annotated_rows.append(row)
    jobs = [
        _build_job(context, row, fingerprints[row["annotation_path"]]) for row in annotated_rows
    ]
    results = context.process_slides(jobs, AnnotationResult)
    patient_by_empty_path = {}
    for row, result in zip(annotated_rows, results, strict=True):
        if isinstance(result, SlideFailure):
            row |= result.to_columns()
            continue
        summary.slide_counts.update(set(map(select_region_name, result.regions)))
        summary.region_keys.update(name.casefold() for names in result.regions for name in names)
        if not result.has_area:
            patient_by_empty_path[row["annotation_path"]] = row["patient_id"]
    reason = "It has only points, lines or detections, and no closed outline of a region."
    summary.unused.append(
        UnusedInputs(
            "file", "annotations", list(patient_by_empty_path), reason, patient_by_empty_path
        )
    )
    return summary


def _build_job(context: StepContext, row: Row, fingerprint: str) -> SlideJob[AnnotationResult]:
    cohort = context.project.config.cohorts[context.cohort]
    assert cohort.annotations is not None and cohort.input_directory is not None
    path = cohort.annotations / row["annotation_path"]
    entry = context.project.get_cache_entry(
        "annotations", compute_digest(_VERSION, fingerprint, path.name)
    )
    # The job's path is the slide's file, so that the slide is counted once as processed.
    if cohort.features and row.get("image_reason"):
        job_path = cohort.features / row["feature_path"]
    else:
        job_path = cohort.input_directory / row["path"]
    return SlideJob(row["slide_id"], job_path, entry, summarize_annotations, {"path": path})
