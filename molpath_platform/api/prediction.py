"""Score slides in a temporary project, and convert its tables to prediction rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from molpath_platform.api.parameters import ParameterError
from molpath_platform.api.prediction_result import PredictionResult, SlidePrediction
from molpath_platform.api.results import ProjectResults
from molpath_platform.api.temporary_project import COHORT, PREDICTIONS_KEY, STUDY, SlideScorer
from molpath_platform.assets.inputs.bags import load_bags
from molpath_platform.assets.plan import SLIDES
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.assets.tiles.patches import format_patches_key
from molpath_platform.errors import ConfigError, SlideFailureCode
from molpath_platform.files import sanitize_file_name, write_bytes
from molpath_platform.methods.registry import METHODS
from molpath_platform.slides.discovery import SlideFiles, find_slides, resolve_slide_files
from molpath_platform.slides.features import FEATURE_SUFFIXES, find_feature_files
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.stats.sequential_sampling import (
    INITIAL_SAMPLE_SIZE,
    compute_next_sample_size,
    compute_standard_error,
)
from molpath_platform.studies.cohort_shift import compute_cohort_shift
from molpath_platform.studies.model_store import StoredModel, TargetModel

_PREDICTION_COLUMNS = (
    "target",
    "variant",
    "model_version",
    "split",
    "predicted",
    "confidence",
    "prediction_set",
    "risk",
    "value",
    "unfamiliar",
)
# The pipeline's messages for these failures refer to config keys, which do not apply here.
_REASON_BY_CODE: dict[str, str] = {
    SlideFailureCode.MPP_MISSING: "The file states no usable µm/px. Pass --mpp.",
    SlideFailureCode.MPP_IMPLAUSIBLE: "Its µm/px contradicts its objective power. Pass --mpp.",
}


def find_input_files(paths: Sequence[Path], takes_slides: bool) -> list[SlideFiles]:
    """List the files to score, and make equal slide ids unique with a suffix such as `~2`.

    Args:
        paths: Files, and directories to search recursively.
        takes_slides: False if the model takes feature files.
    """
    file_kind = "slides" if takes_slides else "feature files (.h5, .pt or .npy)"
    slides: list[SlideFiles] = []
    for path in map(Path.absolute, paths):
        if path.is_dir():
            slides += find_slides(path) if takes_slides else find_feature_files(path)
        elif not path.exists():
            raise ParameterError("paths", f"{path} does not exist.")
        elif (path.suffix.lower() in FEATURE_SUFFIXES) == takes_slides:
            raise ParameterError("paths", f"{path}: this model takes {file_kind}.")
        else:
            slides.append(resolve_slide_files(path))
    if not slides:
        problem = f"{paths[0]} holds no {file_kind}." if paths else "is empty."
        raise ParameterError("paths", problem)
    id_counts = Counter[str]()
    unique_slides = []
    for slide in {slide.path: slide for slide in slides}.values():
        key = slide.slide_id.casefold()
        id_counts[key] += 1
        suffix = f"~{id_counts[key]}" if id_counts[key] > 1 else ""
        unique_slides.append(replace(slide, slide_id=slide.slide_id + suffix))
    return unique_slides


def predict_slides(
    scorer: SlideScorer,
    slides: list[SlideFiles],
    tolerance: float | None,
    heat_map_directory: Path | None,
) -> PredictionResult:
    """Score `slides`, and test them for a shift. `Model.predict` documents the parameters."""
    rows: list[SlidePrediction] = []
    patients = []
    for group in [[slide] for slide in slides] if tolerance else [slides]:
        if tolerance:
            results = _score_to_tolerance(scorer, group[0], tolerance)
        else:
            results = scorer.score_slides(group)
        model = load_current_model(results.context, STUDY)
        for slide in group:
            rows += _build_rows(scorer, results, model, slide, heat_map_directory)
        patients += load_bags(
            results.context, STUDY, COHORT, results.asset_plan.get_input_key(STUDY)
        )
    _, shift = compute_cohort_shift(model, patients)
    warning = shift.format_warning("This set of slides")
    rows = [replace(row, cohort_shifted=shift.is_shifted) for row in rows]
    return PredictionResult(rows, [warning] if warning else [], shift)


def _score_to_tolerance(scorer: SlideScorer, slide: SlideFiles, tolerance: float) -> ProjectResults:
    """Score growing samples of tiles, until the standard error is at most `tolerance`."""
    max_tiles = scorer.manifest.tiles.max_per_slide
    sample_size: int | None = INITIAL_SAMPLE_SIZE
    while sample_size:
        results = scorer.score_slides([slide], min(sample_size, max_tiles or sample_size))
        tile_stds = _read_output(results, "patient_predictions")["tile_spread"].to_list()
        if not tile_stds:
            break
        tile_counts = _count_tiles(scorer, results, slide.slide_id)
        sample_size = compute_next_sample_size(max(tile_stds), *tile_counts, tolerance)
    return results


def _count_tiles(scorer: SlideScorer, results: ProjectResults, slide_id: str) -> tuple[int, float]:
    """Return the number of scored tiles, and the slide's total at the same rejection rate."""
    patches_key = format_patches_key(results.asset_plan.input_spec_by_study[STUDY].tiling)
    rows = results.read_table(patches_key, COHORT, "slide_quality", slide_id=slide_id)
    counts = rows.row(0, named=True)
    examined_count = counts["kept"] + counts["blur"] + counts["flat"] + counts["few_cells"]
    total_count = counts["kept"] * (1 + counts["not_sampled"] / examined_count)
    return counts["kept"], min(total_count, scorer.manifest.tiles.max_per_slide or total_count)


def _read_output(
    results: ProjectResults, table_name: str, target: TargetModel | None = None, **values: object
) -> pl.DataFrame:
    """Read a table of the predictions step, filtered by `target` and by column `values`."""
    rows = results.read_table(PREDICTIONS_KEY, COHORT, table_name, **values)
    return rows.filter(target.row_filter) if target else rows


def _build_rows(
    scorer: SlideScorer,
    results: ProjectResults,
    model: StoredModel,
    slide: SlideFiles,
    heat_map_directory: Path | None,
) -> Iterator[SlidePrediction]:
    files = results.read_table(SLIDES, COHORT, "slide_files")
    slide_file = files.filter(slide_id=slide.slide_id)
    # A duplicate is set aside, and gets the result of the usable file with its fingerprint.
    usable_copies = files.filter(fingerprint=slide_file["fingerprint"][0], status="ok")
    scored_file = pl.concat([usable_copies, slide_file])
    scored_id, patient_id, mpp = scored_file.select("slide_id", "patient_id", "mpp").row(0)
    empty_row = SlidePrediction(
        slide=slide.path, slide_id=slide.slide_id, simulated=scorer.manifest.simulated
    )
    predictions = _read_output(results, "patient_predictions", patient_id=patient_id)
    if predictions.is_empty():
        yield replace(empty_row, reason=_find_failure_reason(results, scored_id))
    for target in model.targets:
        for prediction in predictions.filter(target.row_filter).iter_rows(named=True):
            scores = _read_output(results, "patient_scores", target, patient_id=patient_id)
            slide_rows = _read_output(results, "slide_predictions", target, patient_id=patient_id)
            row = replace(
                empty_row,
                **{column: prediction[column] for column in _PREDICTION_COLUMNS},
                scores=dict(scores.select("class", "score").iter_rows()),
                is_part=target.variant.is_part,
                n_tiles=slide_rows["n_tiles"][0],
                mpp=mpp,
                scored_as=scored_id,
            )
            if prediction["tile_spread"] is not None and mpp:
                tile_count, total_count = _count_tiles(scorer, results, scored_id)
                error = compute_standard_error(prediction["tile_spread"], tile_count, total_count)
                row = replace(row, standard_error=error, share_read=tile_count / total_count)
            if not row.is_part:
                row = replace(row, details=_load_details(results, model, target, patient_id))
            if heat_map_directory and not row.is_part:
                file_name = f"{slide.slide_id}.{sanitize_file_name(target.title)}.heat_map.png"
                path = heat_map_directory / file_name
                if _write_heat_map(results, model, target, row, path):
                    row = replace(row, heat_map=path)
            yield row


def _load_details(
    results: ProjectResults, model: StoredModel, target: TargetModel, patient_id: str
) -> dict[str, Any]:
    method = METHODS[model.method]
    rows_by_table = {
        name: _read_output(results, name, target, patient_id=patient_id).to_dicts()
        for name, table in method.patient_tables.items()
        if "patient_id" in table.schema
    }
    details = method.get_prediction_details(rows_by_table)
    if not isinstance(details, dict):
        raise ConfigError(
            f"{model.method}: `get_prediction_details` must return a dict, not "
            f"{type(details).__name__}."
        )
    return details


def _find_failure_reason(results: ProjectResults, slide_id: str) -> str:
    """Return the first reason for which a step set the slide aside, or the scoring warnings."""
    for paths in results.context.get_table_paths().values():
        for table in (pl.scan_parquet(path, glob=False) for path in paths):
            if {"slide_id", "reason"} <= set(table.collect_schema()):
                failures = table.filter(slide_id=slide_id).drop_nulls("reason").collect()
                for row in failures.iter_rows(named=True):
                    return _REASON_BY_CODE.get(row.get("reason_code", ""), row["reason"])
    record = results.get_record(PREDICTIONS_KEY, COHORT)
    return " ".join(record.warnings if record else ()) or "The model cannot score this slide."


def _write_heat_map(
    results: ProjectResults,
    model: StoredModel,
    target: TargetModel,
    row: SlidePrediction,
    path: Path,
) -> bool:
    """Draw the tile scores for `row`. Return False if the method has produced none."""
    from molpath_platform.reports.figures import plotting, slide_images
    from molpath_platform.slides.slide import Slide

    tiles = _read_output(results, "tile_predictions", target, slide_id=row.scored_as)
    if target.classes:
        label = f"Probability of {row.predicted}"
        values = tiles["scores"].list.get(target.classes.index(str(row.predicted)))
    else:
        label = "risk" if target.kind == "survival" else "value"
        values = tiles[label]
    if not values.count() or row.mpp is None:
        return False
    with Slide(row.slide) as slide:
        figure = slide_images.draw_heat_map(
            slide,
            tiles.select("x", "y").to_numpy(),
            compute_extent_px(model.contract["size_px"], model.contract["mpp"], row.mpp),
            values.to_numpy(),
            f"{row.slide_id}: {target.title}",
            label,
            limits=(0, 1) if target.classes else None,
        )
    write_bytes(path, plotting.render_figure(figure, "png", simulated=row.simulated))
    return True
