"""Build the `features/embeddings` assets, which validate precomputed feature files in place."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, partial
from statistics import median_low

from molpath_platform.assets.cohorts.clinical import get_cohort_settings
from molpath_platform.assets.cohorts.slide_listing import (
    FAILURE_BY_PLACEHOLDER_FINGERPRINT,
    fingerprint_annotations,
    guard_annotations,
    needs_tile_positions,
)
from molpath_platform.assets.cohorts.slides import (
    compute_pixel_digest,
    join_optional_path,
    load_review_regions,
)
from molpath_platform.assets.input_specs import FeatureFileSpec
from molpath_platform.assets.inputs.embeddings import build_embedding_output, build_embedding_row
from molpath_platform.assets.inputs.signature import InputSignature
from molpath_platform.assets.plan import FILES_FACET, SLIDES, AssetPlan
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, WorkEstimate, format_step_id
from molpath_platform.errors import SlideFailure, SlideFailureCode, format_list
from molpath_platform.files import compute_digest
from molpath_platform.slides.feature_metadata import (
    get_encoder_key,
    is_different_encoder,
    is_different_tile_size,
)
from molpath_platform.slides.features import find_coordinate_file, find_settings_files
from molpath_platform.tasks.features import (
    SELECTION_SUFFIX,
    FeatureFileResult,
    summarize_feature_file,
)
from molpath_platform.warehouse.schema import Row

_VERSION = "2"
_TILE_SIZE_OUTLIER_RATIO = 1.3
_NO_FEATURE_FILE = SlideFailure(
    SlideFailureCode.FEATURES_MISSING, "No file in `features` has the name of this slide."
)


def build_feature_steps(project: Project, asset_plan: AssetPlan) -> Iterator[Step]:
    """Yield a step for each cohort of feature files, and each selection of its tiles."""
    config = project.config
    pairs = [
        (FeatureFileSpec(), name) for name, cohort in config.cohorts.items() if cohort.features
    ]
    for study_name, spec in asset_plan.feature_spec_by_study.items():
        pairs += ((spec, name) for name in config.studies[study_name].cohorts)
    for spec, cohort_name in dict.fromkeys(pairs):
        yield _build_step(project, spec, cohort_name)


def _build_step(project: Project, spec: FeatureFileSpec, cohort_name: str) -> Step:
    cohort = project.config.cohorts[cohort_name]
    regions = project.config.tiles.regions if spec.regions is None else spec.regions
    if not cohort.annotations:
        regions = ()
    asset = Asset(
        spec.key,
        "Precomputed tile features, validated in place and checked against any linked slide.",
        "cohorts",
        ("embeddings",),
        _VERSION,
    )
    slides_step_id = format_step_id(SLIDES, cohort_name)

    def estimate_work(context: StepContext) -> WorkEstimate:
        if context.records[slides_step_id] is None:
            return WorkEstimate()
        return context.estimate_work(_build_jobs(context, _read_slides(context), regions))

    return Step(
        asset,
        cohort_name,
        partial(_materialize_features, spec, regions),
        {slides_step_id: (FILES_FACET,)},
        get_cohort_settings(cohort, "mpp", "feature_encoder", "feature_tile_um")
        | {"regions": regions, "needs_tile_positions": needs_tile_positions(cohort)},
        partial(fingerprint_annotations, project, cohort_name),
        estimate=estimate_work,
    )


def _read_slides(context: StepContext) -> list[Row]:
    """Read the usable rows of `slide_files`, whose feature columns are set without slides too."""
    slides = context.read_table(format_step_id(SLIDES, context.cohort), "slide_files", status="ok")
    if not context.project.config.cohorts[context.cohort].slides:
        slides = slides.with_columns(feature_path="path", feature_fingerprint="fingerprint")
    return slides.to_dicts()


def _get_file_failure(slide: Row) -> SlideFailure | None:
    if slide["feature_path"] is None:
        return _NO_FEATURE_FILE
    return FAILURE_BY_PLACEHOLDER_FINGERPRINT.get(slide["feature_fingerprint"])


def _build_jobs(
    context: StepContext, slides: list[Row], regions: tuple[str, ...]
) -> list[SlideJob[FeatureFileResult]]:
    project = context.project
    cohort = project.config.cohorts[context.cohort]
    assert cohort.features is not None
    find_settings = cache(lambda directory: find_settings_files([directory]))
    regions_by_slide = load_review_regions(context, context.cohort)
    jobs = []
    for slide in slides:
        if _get_file_failure(slide):
            continue
        path = cohort.features / slide["feature_path"]
        slide_path = None
        if not slide["image_reason"]:
            slide_path = join_optional_path(cohort.slides, slide["path"])
        settings = {
            "slide_mpp": slide["mpp"] or cohort.mpp,
            "default_tile_um": cohort.feature_tile_um,
            "regions": regions,
        }
        if slide_path and slide["slide_id"] in regions_by_slide:
            settings["review_regions"] = regions_by_slide[slide["slide_id"]]
        paths = {
            "coordinate_path": find_coordinate_file(path) if needs_tile_positions(cohort) else None,
            "annotation_path": join_optional_path(cohort.annotations, slide["annotation_path"]),
        }
        cache_key = compute_digest(
            _VERSION,
            slide["feature_fingerprint"],
            path.suffix,
            slide_path and compute_pixel_digest(slide),
            settings,
            project.fingerprint_sources(*paths.values(), *find_settings(path.parent)),
        )
        entry = project.get_cache_entry("features", cache_key)
        arguments = settings | paths | {"slide_path": slide_path}
        jobs.append(SlideJob(slide["slide_id"], path, entry, summarize_feature_file, arguments))
    return jobs


def _materialize_features(
    spec: FeatureFileSpec, regions: tuple[str, ...], context: StepContext
) -> StepOutput:
    guard_annotations(context)
    cohort = context.project.config.cohorts[context.cohort]
    slides = _read_slides(context)
    jobs = _build_jobs(context, slides, regions)
    outcomes = zip(jobs, context.process_slides(jobs, FeatureFileResult), strict=True)
    rows = []
    selection_paths = []
    for slide in slides:
        row: Row = {"cohort": context.cohort, "tiling": spec.name, "slide_id": slide["slide_id"]}
        rows.append(row)
        if failure := _get_file_failure(slide):
            row |= failure.to_columns()
            continue
        job, result = next(outcomes)
        row |= build_embedding_row(job, result, slide["feature_path"])
        if isinstance(result, SlideFailure):
            continue
        row |= {
            "encoder": cohort.feature_encoder or result.encoder,
            "tile_um": cohort.feature_tile_um or result.tile_um,
            "n_file_tiles": result.n_file_tiles,
            "extent_px": result.extent_px,
            "note": result.note,
            "file_fingerprint": slide["feature_fingerprint"],
        }
        if result.files:
            selection_paths.append(job.entry.get_path(SELECTION_SUFFIX))
            row["selection_file"] = context.project.store.get_relative_path(selection_paths[-1])
    signature = _set_minority_aside([row for row in rows if "reason" not in row])
    output = build_embedding_output(rows, signature, selection_paths)
    usable_rows = [row for row in rows if "reason" not in row]
    output.warnings.extend(_format_notes(usable_rows))
    output.warnings.extend(_describe_tile_size_outliers(usable_rows, slides))
    return output


def _find_mode[T: Hashable](values: Iterable[T | None]) -> T | None:
    counts = Counter(value for value in values if value is not None)
    return max(counts, key=counts.__getitem__, default=None)


def _set_minority_aside(rows: list[Row]) -> InputSignature:
    """Set aside the `rows` that differ from the most common kind, and return its signature."""
    feature_count = _find_mode(row["n_features"] for row in rows)
    majority = [row for row in rows if row["n_features"] == feature_count]
    encoder_key = _find_mode(get_encoder_key(row["encoder"]) for row in majority)
    majority = [row for row in majority if get_encoder_key(row["encoder"]) in (None, encoder_key)]
    encoder = _find_mode(row["encoder"] for row in majority)
    tile_um = _find_mode(row["tile_um"] for row in majority)
    for row in rows:
        if (
            row["n_features"] != feature_count
            or is_different_encoder(row["encoder"], encoder)
            or is_different_tile_size(row["tile_um"], tile_um)
        ):
            message = (
                f"Its features ({_describe_kind(row['n_features'], row['encoder'], row['tile_um'])}"
                f") are not of the cohort's kind ({_describe_kind(feature_count, encoder, tile_um)}"
                "). Extract them again."
            )
            row |= SlideFailure(SlideFailureCode.FEATURES_MISMATCH, message).to_columns()
    return InputSignature(encoder=encoder, tile_um=tile_um)


def _describe_kind(feature_count: int | None, encoder: str | None, tile_um: float | None) -> str:
    description = f"{feature_count}, from {encoder or 'no named encoder'}"
    return f"{description}, on tiles of {tile_um:g} µm" if tile_um else description


def _format_notes(rows: list[Row]) -> Iterator[str]:
    slide_ids_by_note = defaultdict(list)
    for row in rows:
        if row["note"]:
            slide_ids_by_note[row["note"], row["extent_px"] is None].append(row["slide_id"])
    for (note, is_missing), slide_ids in slide_ids_by_note.items():
        subject = "No tile positions or heat maps for" if is_missing else "Check the heat maps of"
        yield f"{subject} {format_list(slide_ids, 4)}: {note}"


def _describe_tile_size_outliers(rows: list[Row], slides: list[Row]) -> Iterator[str]:
    """Warn of linked tiles of another size. CLAM cuts as many pixels from a 20x as a 40x scan."""
    mpp_by_slide = {slide["slide_id"]: slide["mpp"] for slide in slides}
    sides_um = {
        row["slide_id"]: row["extent_px"] * mpp_by_slide[row["slide_id"]]
        for row in rows
        if row["extent_px"]
    }
    median_um = median_low(sides_um.values()) if sides_um else 0
    outliers = [
        f"{slide_id} ({side_um:.0f} µm)"
        for slide_id, side_um in sides_um.items()
        if max(side_um / median_um, median_um / side_um) > _TILE_SIZE_OUTLIER_RATIO
    ]
    if outliers:
        yield (
            f"The tiles of {format_list(outliers, 4)} differ in size from the cohort's "
            f"{median_um:.0f} µm. Extract all features at one magnification."
        )
