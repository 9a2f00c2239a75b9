"""Describe a cohort's slides for `molpath check`, and compare the feature files of a study."""

from collections.abc import Iterator

import polars as pl

from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.cohorts.slides import UsableSlide, load_usable_slides
from molpath_platform.assets.inputs.bags import check_contract
from molpath_platform.assets.plan import FEATURES, SLIDES, format_study_key
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.cohorts.region_names import (
    ALL_REGIONS,
    ARTEFACT_REGIONS,
    require_no_regions,
)
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import ConfigError, SlideError, format_list, format_suggestion
from molpath_platform.slides.header import check_enlargement
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import (
    build_unused_frame,
    describe_set_aside_slides,
    format_unused_warnings,
)


def describe_slides(results: ProjectResults, cohort_name: str) -> Iterator[str]:
    """Yield the counts of a cohort's usable, linked and annotated slides, and foreseen failures."""
    cohort = results.config.cohorts[cohort_name]
    slide_files = results.read_table(SLIDES, cohort_name, "slide_files")
    usable_files = slide_files.filter(status="ok")
    asset_plan = results.asset_plan
    tilings = [
        asset_plan.tilings[tiling]
        for tiling, cohort_names in asset_plan.tiled_cohorts.items()
        if cohort_name in cohort_names
    ]
    features = _read_usable_features(results, FEATURES, cohort_name)
    usable_ids = set() if features is None else set(features["slide_id"])
    failure_rows: list[Row] = []
    for slide in load_usable_slides(results.context, cohort_name) if tilings else ():
        reasons = [_predict_failure(results, cohort_name, slide, tiles) for tiles in tilings]
        failure_rows += ({"slide_id": slide.slide_id, "reason": reason} for reason in reasons)
        if not all(reasons):
            usable_ids.add(slide.slide_id)
    yield f"{len(slide_files):,} slides, of which {len(usable_ids):,} can be used."
    if cohort.slides and features is not None:
        located_count = features["extent_px"].count()
        yield f"{len(features):,} have usable features, of which {located_count:,} can be drawn."
    yield from format_unused_warnings(build_unused_frame(describe_set_aside_slides(failure_rows)))
    if cohort.annotations:
        yield from _describe_annotations(results, cohort_name, usable_files, tilings)


def filter_usable_features(
    results: ProjectResults, study_name: str, cohort_name: str, slides: pl.DataFrame
) -> pl.DataFrame:
    """Remove the rows of `slides` that a study's input is known to set aside."""
    asset_plan = results.asset_plan
    if spec := asset_plan.feature_spec_by_study.get(study_name):
        features = _read_usable_features(results, spec.key, cohort_name)
        return slides if features is None else slides.join(features, on="slide_id", how="semi")
    tiles = asset_plan.tilings[asset_plan.input_spec_by_study[study_name].tiling]
    usable_ids = [
        slide.slide_id
        for slide in load_usable_slides(results.context, cohort_name)
        if not _predict_failure(results, cohort_name, slide, tiles)
    ]
    return slides.filter(pl.col("slide_id").is_in(usable_ids))


def check_feature_signatures(results: ProjectResults, study_name: str) -> None:
    """Check that all cohorts of a study of feature files have the features that its model takes.

    Raises:
        ConfigError: Their encoders, feature counts or tile sizes differ.
    """
    spec = results.asset_plan.feature_spec_by_study.get(study_name)
    if spec is None:
        return
    study = results.config.studies[study_name]
    signatures = {
        name: record.data
        for name in study.cohorts
        if (record := results.get_record(spec.key, name))
    }
    references = {
        f"cohort {name}": signatures[name]
        for name in study.train
        if signatures.get(name, {}).get("n_features")
    }
    if study.model and results.get_record(format_study_key(study_name, "model"), None):
        model = load_current_model(results.context, study_name)
        references = {f"model {model.version}": model.contract}
    messages = []
    for reference_name, reference in list(references.items())[:1]:
        for name, signature in signatures.items():
            prefix = f"studies.{study_name}: the input of cohort {name} differs from that of"
            try:
                check_contract(reference, signature, f"{prefix} {reference_name}")
            except ConfigError as error:
                messages.append(str(error))
    if messages:
        raise ConfigError("\n  ".join(messages))


def _read_usable_features(
    results: ProjectResults, asset_key: str, cohort_name: str
) -> pl.DataFrame | None:
    if not results.get_record(asset_key, cohort_name):
        return None
    rows = results.context.scan_table(format_step_id(asset_key, cohort_name), "embeddings")
    return rows.filter(pl.col("reason").is_null()).select("slide_id", "extent_px").collect()


def _predict_failure(
    results: ProjectResults, cohort_name: str, slide: UsableSlide, tiles: Tiles
) -> str | None:
    """Return why tiling will set `slide` aside, as far as its header and annotations show."""
    regions = tiles.regions if results.config.cohorts[cohort_name].annotations else ()
    try:
        check_enlargement(slide.mpp, tiles.mpp)
        if not slide.annotation_path:
            require_no_regions(regions)
    except SlideError as error:
        return str(error)
    if regions and _get_region_keys(results, cohort_name).isdisjoint(map(str.casefold, regions)):
        return f"Its annotations have no {' or '.join(regions)} region."
    return None


def _get_region_keys(results: ProjectResults, cohort_name: str) -> set[str]:
    """Return the case-folded values of `tiles.regions` that select something in a cohort."""
    data = results.context.get_data(format_step_id(SLIDES, cohort_name))
    return {*data.get("region_keys", ()), ALL_REGIONS, ARTEFACT_REGIONS}


def _describe_annotations(
    results: ProjectResults, cohort_name: str, slide_files: pl.DataFrame, tilings: list[Tiles]
) -> Iterator[str]:
    data = results.context.get_data(format_step_id(SLIDES, cohort_name))
    slide_counts = data.get("region_slide_counts", {})
    counts = format_list((f"{name} {count:,}" for name, count in slide_counts.items()), 20)
    annotated_count = slide_files["annotation_path"].count()
    yield f"{annotated_count:,} slides are annotated. Regions: {counts or 'none'}."
    valid_keys = _get_region_keys(results, cohort_name)
    requested_names = (name for tiles in (results.config.tiles, *tilings) for name in tiles.regions)
    for name in dict.fromkeys(requested_names):
        if name.casefold() not in valid_keys:
            yield f"No slide has the region {name!r}. {format_suggestion(name, slide_counts)}"
