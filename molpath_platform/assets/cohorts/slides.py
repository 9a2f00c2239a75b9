"""Build the `slides` asset: a cohort's files, with their patients, mpp and status."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl

from molpath_platform.assets.cohorts.clinical import (
    LINKS_FACET,
    WHERE_EXCLUSION_REASON,
    assemble_slide_patients,
    get_cohort_settings,
    get_linking_settings,
    load_linker,
    load_patients,
)
from molpath_platform.assets.cohorts.slide_annotations import check_annotations
from molpath_platform.assets.cohorts.slide_listing import (
    FAILURE_BY_PLACEHOLDER_FINGERPRINT,
    build_slide_rows,
    list_cohort_files,
)
from molpath_platform.assets.cohorts.slide_reviews import (
    REGIONS_KEY,
    apply_reviews,
    fingerprint_reviews,
    list_exclusion_reviews,
)
from molpath_platform.assets.plan import CLINICAL, FILES_FACET, MUTATIONS, SLIDES
from molpath_platform.cohorts.filters import evaluate_condition
from molpath_platform.cohorts.links import PatientLinker
from molpath_platform.cohorts.reviews import Polygon
from molpath_platform.config.cohorts import Cohort
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import (
    SlideError,
    SlideFailure,
    SlideFailureCode,
    format_list,
)
from molpath_platform.files import compute_digest
from molpath_platform.slides.header import SlideHeader, resolve_mpp
from molpath_platform.tasks import slides as slide_tasks
from molpath_platform.tasks.results import HeaderResult
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import UnusedInputs, describe_set_aside_slides

_MPP_OUTLIER_RATIO = 1.3
_MAX_WARNING_COUNT = 20
_USABLE_COLUMNS = ("slide_id", "path", "fingerprint", "mpp", "preparation", "decoding")
_LINKED_COLUMNS = (
    "feature_path",
    "feature_fingerprint",
    "image_reason",
    "annotation_path",
    "nucleus_labels_path",
)
_NO_SLIDE = SlideFailure(
    SlideFailureCode.INACCESSIBLE, "No slide has the name of its feature file."
)
_HAS_PIXELS = (pl.col("status") == "ok") & pl.col("image_reason").is_null()
_SKIPPED_REASON = (
    "The image is not a further scanned region at the resolution of the file's main image. To use "
    "it, export it to a file of its own."
)
_EXCLUDED = SlideFailure(SlideFailureCode.EXCLUDED, WHERE_EXCLUSION_REASON)
ASSET = Asset(
    SLIDES,
    "Each slide or feature file: its patient, its scale, and any reason to set it aside.",
    "cohorts",
    ("slide_files",),
    "3",
    kinds=("openslide",),
    checks=(("mpp_is_typical", "No slide's µm/px is far from its cohort's median."),),
)


@dataclass(frozen=True)
class UsableSlide:
    """Describe a slide, or a feature file of a cohort without slides, that is not set aside."""

    slide_id: str
    path: Path
    fingerprint: str
    """Identifies the pixels, for cache keys: the file's content, and how it is decoded."""
    mpp: float
    preparation: str | None
    annotation_path: Path | None = None
    nucleus_labels_path: Path | None = None
    review_regions: Sequence[tuple[str, Polygon]] = ()
    """The (action, polygon) of each region that a reviewer drew."""


def build_slides_step(project: Project, cohort_name: str) -> Step:
    """Build the step that lists and validates the files of the cohort `cohort_name`."""
    cohort = project.config.cohorts[cohort_name]
    clinical_step_id = format_step_id(CLINICAL, cohort_name)
    parents: dict[str, tuple[str, ...]] = {clinical_step_id: (LINKS_FACET,)}
    if cohort.where:
        parents = depend_on_whole(clinical_step_id)
        if cohort.mutations:
            parents |= depend_on_whole(format_step_id(MUTATIONS, cohort_name))
    settings = get_linking_settings(cohort) | get_cohort_settings(cohort, "mpp", "where")
    sources = partial(_fingerprint_sources, project, cohort_name)
    return Step(ASSET, cohort_name, materialize_slides, parents, settings, sources, is_quick=True)


def load_usable_slides(context: StepContext, cohort_name: str) -> list[UsableSlide]:
    """Load the slides of the cohort `cohort_name` that are not set aside.

    A linked feature file whose slide is missing or unusable is omitted.
    """
    cohort = context.project.config.cohorts[cohort_name]
    directory = cohort.input_directory or Path()
    slides = context.read_table(format_step_id(SLIDES, cohort_name), "slide_files")
    regions_by_slide = load_review_regions(context, cohort_name)
    return [
        UsableSlide(
            row["slide_id"],
            directory / row["path"],
            compute_pixel_digest(row),
            row["mpp"],
            row["preparation"],
            join_optional_path(cohort.annotations, row["annotation_path"]),
            join_optional_path(cohort.nucleus_labels, row["nucleus_labels_path"]),
            regions_by_slide.get(row["slide_id"], ()),
        )
        for row in slides.filter(_HAS_PIXELS).iter_rows(named=True)
    ]


def load_review_regions(
    context: StepContext, cohort_name: str
) -> dict[str, Sequence[tuple[str, Polygon]]]:
    """Load the (action, polygon) pairs that apply to the slides of `cohort_name`, by slide id."""
    return context.get_data(format_step_id(SLIDES, cohort_name)).get(REGIONS_KEY, {})


def compute_pixel_digest(row: Row) -> str:
    """Compute `UsableSlide.fingerprint` from a `row` of `slide_files`."""
    fingerprint = row["fingerprint"]
    return compute_digest(fingerprint, row["decoding"]) if row["decoding"] else fingerprint


def join_optional_path(directory: Path | None, relative_path: str | None) -> Path | None:
    """Return `relative_path` in `directory`, or None if either is None."""
    return directory / relative_path if directory and relative_path else None


def _fingerprint_sources(project: Project, cohort_name: str) -> dict[str, str]:
    table_sources = project.fingerprint_sources(project.config.cohorts[cohort_name].slide_table)
    review_sources = fingerprint_reviews(list_exclusion_reviews(project, cohort_name))
    return list_cohort_files(project, cohort_name).to_sources() | table_sources | review_sources


def materialize_slides(context: StepContext) -> StepOutput:
    """Write `slide_files`: link each file to a patient, read its header and set its status."""
    cohort_name = context.cohort
    cohort = context.project.config.cohorts[cohort_name]
    linker = load_linker(context, cohort_name)
    listing = list_cohort_files(context.project, cohort_name)
    rows, unused = build_slide_rows(listing, linker)
    unused.append(_link_patients(rows, linker, cohort))
    for row in rows:
        row["cohort"] = cohort_name
        row.setdefault("reason", None)
    _check_files(context, cohort, [row for row in rows if not row["reason"]])
    schema = context.project.store.tables["slide_files"].schema
    if cohort.where:
        frame = pl.DataFrame(rows, schema)
        patients = load_patients(
            context, cohort_name, assemble_slide_patients(context, cohort_name, frame)
        )
        selection = evaluate_condition(
            cohort.where, f"cohorts.{cohort_name}.where", patients, frame
        )
        for row, is_selected in zip(rows, selection, strict=True):
            if not row["reason"] and not is_selected:
                row |= _EXCLUDED.to_columns()
    clinical_patients = context.read_table(format_step_id(CLINICAL, cohort_name), "_patients")
    clinical_patient_ids = set(clinical_patients["patient_id"])
    for column in ("fingerprint", "feature_fingerprint"):
        _set_duplicates_aside(rows, column, clinical_patient_ids)
    regions_by_slide = apply_reviews(context, rows)
    annotations = check_annotations(context, rows, listing.annotation_fingerprints)
    unused += [*annotations.unused, *_describe_skipped_images(rows)]

    status = pl.when(pl.col("reason").is_null()).then(pl.lit("ok")).otherwise(pl.lit("set_aside"))
    frame = pl.DataFrame(rows, schema).with_columns(status=status)
    _guard_slides(context, frame)
    usable = frame.filter(status="ok")
    warnings = _format_image_warnings(usable)
    if not listing.main_files:
        file_kind = "slides" if cohort.slides else "feature files"
        warnings.append(f"No {file_kind} were found in the cohort's directory.")
    data = annotations.to_data()
    files_digest = _compute_files_digest(usable, listing.metadata_fingerprints)
    if regions_by_slide:
        data[REGIONS_KEY] = regions_by_slide
        files_digest = compute_digest(files_digest, regions_by_slide)
    return StepOutput(
        {"slide_files": frame},
        data,
        facets={FILES_FACET: files_digest},
        checks={"mpp_is_typical": _describe_mpp_outliers(usable)},
        warnings=warnings,
        unused=[*describe_set_aside_slides(rows), *unused],
    )


def _link_patients(rows: list[Row], linker: PatientLinker, cohort: Cohort) -> UnusedInputs:
    """Add each slide's link to `rows` in place. Return the slide table's rows without a file."""
    links = linker.link_slides(row["name"] for row in rows)
    for row in rows:
        row |= asdict(links[row["name"]])
    patient_by_line = linker.list_unmatched_rows(links.values())
    return UnusedInputs(
        "row",
        cohort.slide_table.name if cohort.slide_table else "slide_table",
        list(patient_by_line),
        "No file has the name of this slide.",
        {line: patient_id for line, patient_id in patient_by_line.items() if patient_id},
    )


def _check_files(context: StepContext, cohort: Cohort, rows: list[Row]) -> None:
    """Add the header fields or a `reason` to `rows` in place. Linked features need no slide."""
    for row in rows:
        if failure := FAILURE_BY_PLACEHOLDER_FINGERPRINT.get(row["fingerprint"]):
            row |= failure.to_columns()
        elif row["path"] is None:
            row |= _NO_SLIDE.to_columns()
        if not cohort.slides:
            row["format"] = Path(row["path"]).suffix[1:].lower()
    if cohort.slides:
        _read_headers(context, cohort, [row for row in rows if not row["reason"]])
    for row in rows:
        fingerprint = row.get("feature_fingerprint")
        if row["reason"] and fingerprint and fingerprint not in FAILURE_BY_PLACEHOLDER_FINGERPRINT:
            row["image_reason"] = row["reason"]
            row |= {"reason": None, "reason_code": None, "fingerprint": fingerprint}


def _compute_files_digest(usable: pl.DataFrame, metadata_fingerprints: dict[str, str]) -> str:
    """Compute the version of `FILES_FACET`, which omits what the cohort does not have."""
    linked_columns = [column for column in _LINKED_COLUMNS if usable[column].count()]
    rows = usable.select(*_USABLE_COLUMNS, *linked_columns).rows()
    return compute_digest(rows, *metadata_fingerprints.items())


def _format_image_warnings(usable: pl.DataFrame) -> list[str]:
    groups = usable.drop_nulls("image_reason").group_by("image_reason", maintain_order=True)
    return [
        f"Only the features of {format_list(rows['slide_id'], 4)} are used, without heat maps or "
        f"pixels: {reason}"
        for (reason,), rows in islice(groups, _MAX_WARNING_COUNT)
    ]


def _describe_skipped_images(rows: list[Row]) -> list[UnusedInputs]:
    """Return an entry for each image of a usable slide's file that is not read."""
    entries = []
    for row in rows:
        if not row["reason"]:
            names = row.get("skipped_images", ())
            items: list[str | int] = [f"{row['path']}: {name}" for name in names]
            patient_ids = dict.fromkeys(items, row["patient_id"] or "")
            entries.append(UnusedInputs("file", "slides", items, _SKIPPED_REASON, patient_ids))
    return entries


def _guard_slides(context: StepContext, slides: pl.DataFrame) -> None:
    """Fail if too many previously usable slides, or linked feature files, are lost.

    A file is lost unless `slides` has its fingerprint, or a usable file with its `slide_id`.
    """
    previous = context.read_previous_table("slide_files")
    if previous is None:
        return
    previous = context.project.store.tables["slide_files"].conform_frame(previous)
    fingerprints = pl.concat([slides["fingerprint"], slides["feature_fingerprint"]]).drop_nulls()
    guards = [("fingerprint", _HAS_PIXELS, "slides are missing or unreadable")]
    cohort = context.project.config.cohorts[context.cohort]
    if cohort.slides and cohort.features:
        has_features = (pl.col("status") == "ok") & pl.col("feature_path").is_not_null()
        guards.append(("feature_fingerprint", has_features, "feature files are missing"))
    for column, is_usable, description in guards:
        previous_files = previous.filter(is_usable)
        lost = previous_files.filter(~pl.col(column).is_in(fingerprints.implode())).join(
            slides.filter(is_usable), on="slide_id", how="anti"
        )
        context.guard_against_loss(lost["slide_id"].to_list(), len(previous_files), description)


def _read_headers(context: StepContext, cohort: Cohort, rows: list[Row]) -> None:
    """Add each slide's header fields and resolved mpp, or a `reason`, to `rows` in place."""
    assert cohort.slides is not None
    jobs = []
    for row in rows:
        path = cohort.slides / row["path"]
        cache_key = compute_digest(ASSET.code_version, row["fingerprint"], path.suffix.lower())
        entry = context.project.get_cache_entry("headers", cache_key)
        jobs.append(SlideJob(row["slide_id"], path, entry, slide_tasks.read_header))
    for row, result in zip(rows, context.process_slides(jobs, HeaderResult), strict=True):
        if isinstance(result, SlideFailure):
            row |= result.to_columns()
            continue
        header = SlideHeader(**result.header)
        table_mpp = row["mpp"]
        row |= result.header
        try:
            row["mpp"], row["mpp_source"] = resolve_mpp(
                header, table_mpp=table_mpp, cohort_mpp=cohort.mpp
            )
        except SlideError as error:
            row |= error.failure.to_columns()


def _set_duplicates_aside(rows: list[Row], column: str, clinical_patient_ids: set[str]) -> None:
    """Keep one slide per fingerprint in `column`, preferring one of `clinical_patient_ids`."""
    slide_id_by_fingerprint: dict[str, str] = {}
    for row in sorted(rows, key=lambda row: row["patient_id"] not in clinical_patient_ids):
        fingerprint = row.get(column)
        if not row["reason"] and fingerprint not in (None, *FAILURE_BY_PLACEHOLDER_FINGERPRINT):
            original_id = slide_id_by_fingerprint.setdefault(row[column], row["slide_id"])
            if original_id != row["slide_id"]:
                message = f"A duplicate of slide {original_id}."
                row |= SlideFailure(SlideFailureCode.DUPLICATE, message).to_columns()


def _describe_mpp_outliers(slides: pl.DataFrame) -> str | None:
    """List the slides whose mpp is far from the median, or return None if there are none."""
    median_mpp = slides["mpp"].quantile(0.5, "lower")
    if median_mpp is None:
        return None
    ratio = pl.col("mpp") / median_mpp
    outliers = slides.filter(~ratio.is_between(1 / _MPP_OUTLIER_RATIO, _MPP_OUTLIER_RATIO))
    if outliers.is_empty():
        return None
    descriptions = (
        f"{slide_id} ({mpp:g})" for slide_id, mpp in outliers.select("slide_id", "mpp").iter_rows()
    )
    return f"Far from the cohort's {median_mpp:g} µm/px: {format_list(descriptions, 20)}."
