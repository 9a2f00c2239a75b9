"""Train a gate on labelled tiles or annotated slides, and cross-validate it by source."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from molpath_platform.assets.encoders import get_pinned_weights
from molpath_platform.assets.pinned_gates import dump_input_settings, record_gate_weights
from molpath_platform.assets.plan import SLIDES, AssetPlan, format_gate_key
from molpath_platform.assets.tiles.patches import build_patch_jobs
from molpath_platform.assets.tiles.stain import load_tileable_slides
from molpath_platform.cohorts.labelled_tiles import (
    TILE_SUFFIXES,
    cut_tiles,
    find_labelled_tiles,
    list_tile_files,
)
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.devices import get_default_device
from molpath_platform.engine.cache import SlideJob
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.locks import lock_gpu_if
from molpath_platform.engine.progress import track_progress
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import WHOLE, StepOutput, format_step_id
from molpath_platform.errors import StudyError
from molpath_platform.files import compute_digest, write_bytes
from molpath_platform.methods.common.tile_gate import (
    LabelledTiles,
    assign_source_folds,
    fit_gate,
    get_gate_threshold,
    get_kept_classes,
    parse_gate_options,
)
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.slides.tile_store import StoredTiles, store_tiles
from molpath_platform.slides.tissue_gate import serialize_tissue_gate
from molpath_platform.tasks import pixels as pixel_tasks
from molpath_platform.tasks.results import GateExamplesResult
from molpath_platform.warehouse.schema import Row

_VERSION = "1"
_NO_HELD_OUT_FOLD = -1


class _ExampleGroup(NamedTuple):
    """Pair the training examples from one source with the cache key of their content."""

    cache_key: str
    examples: LabelledTiles
    patient_key: str | None
    fingerprint: str | None = None


def fingerprint_gate_sources(project: Project, gate_name: str) -> dict[str, str]:
    """Fingerprint the labelled tiles, and their tables, that the gate `gate_name` trains on."""
    sources: dict[str, str] = {}
    for cohort_name in project.config.gates[gate_name].train:
        cohort = project.config.cohorts[cohort_name]
        if root := cohort.labelled_tiles:
            for path, fingerprint in project.fingerprints.get_fingerprints(
                list_tile_files(root)
            ).items():
                sources[f"{cohort_name}/{path.relative_to(root)}"] = fingerprint
            sources |= project.fingerprint_sources(cohort.slide_table)
    return sources


def train_gate(gate_name: str, asset_plan: AssetPlan, context: StepContext) -> StepOutput:
    """Train one model of the gate `gate_name` for each preparation, and write `gates`.

    Raises:
        StudyError: There are no examples, or those of a preparation are insufficient.
    """
    config = context.project.config
    gate = config.gates[gate_name]
    if any(config.cohorts[cohort].labelled_tiles for cohort in gate.train):
        context.guard_source_files("labelled tiles are missing", TILE_SUFFIXES)
    groups_by_preparation: dict[str | None, list[_ExampleGroup]] = defaultdict(list)
    for cohort in gate.train:
        if config.cohorts[cohort].slides:
            cohort_groups = _load_annotated_examples(context, gate_name, asset_plan, cohort)
        else:
            cohort_groups = _load_labelled_examples(context, gate_name, cohort)
        for group in cohort_groups:
            groups_by_preparation[group.examples.preparation].append(group)
    if not groups_by_preparation:
        raise StudyError(
            f"gates.{gate_name}: its cohorts contain no labelled tile or annotated region."
        )
    models = {}
    for preparation, groups in sorted(
        groups_by_preparation.items(), key=lambda item: item[0] or ""
    ):
        try:
            cached_path, metrics = _fit_and_cross_validate(context, gate_name, asset_plan, groups)
        except StudyError as error:
            preparation_suffix = f", {preparation}" if preparation else ""
            raise StudyError(f"gates.{gate_name}{preparation_suffix}: {error}") from None
        models[preparation] = (cached_path.read_bytes(), metrics)
    all_groups = [group for groups in groups_by_preparation.values() for group in groups]
    return _store_models(context, gate_name, models, all_groups)


def write_builtin_gate(gate_name: str, context: StepContext) -> StepOutput:
    """Store the built-in tissue gate as the model of the gate `gate_name`, and write `gates`."""
    return _store_models(context, gate_name, {None: (serialize_tissue_gate(), {})}, [])


def _store_models(
    context: StepContext,
    gate_name: str,
    models: dict[str | None, tuple[bytes, Row]],
    all_groups: list[_ExampleGroup],
) -> StepOutput:
    """Store each preparation's model file and metrics, and the sources of `all_groups`."""
    gate = context.project.config.gates[gate_name]
    record_gate_weights(context.project.store, gate_name, gate)
    rows = []
    model_paths = {}
    for preparation, (content, metrics) in models.items():
        version = hashlib.sha256(content).hexdigest()[:12]
        model_path = context.project.store.state / "gates" / gate_name / f"{version}.safetensors"
        write_bytes(model_path, content)
        model_paths[preparation or ""] = context.project.store.get_relative_path(model_path)
        key_columns = {
            "gate": gate_name,
            "kind": gate.kind,
            "preparation": preparation,
            "gate_version": version,
        }
        rows.append(metrics | key_columns)
    paths = [context.project.root / path for path in model_paths.values()]
    # Studies do not validate on these patients and slides.
    data = {
        "models": model_paths,
        "settings": dump_input_settings(gate),
        "patients": sorted({group.patient_key for group in all_groups if group.patient_key}),
        "slides": sorted({group.fingerprint for group in all_groups if group.fingerprint}),
    }
    return StepOutput({"gates": rows}, data, {WHOLE: compute_digest(data)}, paths)


def _fit_and_cross_validate(
    context: StepContext, gate_name: str, asset_plan: AssetPlan, groups: list[_ExampleGroup]
) -> tuple[Path, Row]:
    """Return the path of the model fitted to all of `groups`, and the out-of-fold metrics."""
    from molpath_platform.networks.gate import compute_gate_probabilities
    from molpath_platform.stats.roc import compute_auc

    config = context.project.config
    gate = config.gates[gate_name]
    options = parse_gate_options(gate)
    encoder_slug = asset_plan.pretrained_encoders.get(format_gate_key(gate_name, "model"))
    weights, weights_version = get_pinned_weights(context, asset_plan, encoder_slug)
    group_folds = assign_source_folds([group.examples for group in groups], gate.folds, config.seed)
    labels = []
    probabilities = []
    # The last iteration holds out nothing, and so fits the final model.
    held_out_folds = [*np.unique(group_folds), _NO_HELD_OUT_FOLD]
    for held_out_fold in track_progress(held_out_folds, context.step.id, len(held_out_folds)):
        training_groups = [groups[index] for index in np.flatnonzero(group_folds != held_out_fold)]
        held_out_groups = [groups[index] for index in np.flatnonzero(group_folds == held_out_fold)]
        cache_key = compute_digest(
            _VERSION,
            options.model_dump(),
            weights_version,
            config.seed,
            [(group.cache_key, group.examples.source) for group in training_groups],
        )
        entry = context.project.get_cache_entry("fits", cache_key)
        context.cache_entries.append(entry)
        model_path = entry.get_path(".safetensors")
        with lock_gpu_if(True):
            if entry.read_result() is None:
                training_examples = [group.examples for group in training_groups]
                with entry.manage_checkpoints() as checkpoint:
                    arrays = fit_gate(training_examples, options, weights, config.seed, checkpoint)
                    write_bytes(model_path, safetensors.numpy.save(arrays))
                    entry.commit_result({"files": [".safetensors"]})
                context.trained_models.add(gate_name)
            for examples in (group.examples for group in held_out_groups):
                tiles = np.stack([examples.tiles[index] for index in range(len(examples.tiles))])
                probabilities.append(
                    compute_gate_probabilities(model_path, tiles, get_default_device())
                )
                labels.append(examples.is_kept)
    is_kept = np.concatenate(labels)
    probability = np.concatenate(probabilities).astype(np.float64)
    has_passed = probability > get_gate_threshold(gate)
    return model_path, {
        "n_keep": int(is_kept.sum()),
        "n_drop": int((~is_kept).sum()),
        "n_sources": len({group.examples.source for group in groups}),
        "auc": compute_auc(is_kept, probability),
        "sensitivity": has_passed[is_kept].mean(),
        "specificity": 1 - has_passed[~is_kept].mean(),
    }


def _load_annotated_examples(
    context: StepContext, gate_name: str, asset_plan: AssetPlan, cohort: str
) -> Iterator[_ExampleGroup]:
    """Yield the examples of each annotated slide of `cohort`. Their source is the patient."""
    gate = context.project.config.gates[gate_name]
    options = parse_gate_options(gate)
    tiles = asset_plan.tilings[asset_plan.gate_tilings[gate_name]]
    slides = [
        slide for slide in load_tileable_slides(context, tiles, cohort) if slide.annotation_path
    ]
    settings = {
        "keep": [class_name.casefold() for class_name in get_kept_classes(gate)],
        "input_px": options.input_px,
        "max_tiles": options.max_tiles,
    }
    jobs = [
        SlideJob(
            patch_job.slide_id,
            patch_job.path,
            context.project.get_cache_entry(
                "tiles", compute_digest(_VERSION, patch_job.entry.key, settings)
            ),
            pixel_tasks.extract_gate_examples,
            settings | {"patches": patch_job.entry},
        )
        for patch_job in build_patch_jobs(context, tiles, slides, cohort)
    ]
    slide_files = context.read_table(format_step_id(SLIDES, cohort), "slide_files")
    patient_ids = dict(slide_files.select("slide_id", "patient_id").iter_rows())
    results = context.process_slides(jobs, GateExamplesResult)
    for slide, job, result in zip(slides, jobs, results, strict=True):
        if isinstance(result, GateExamplesResult) and any(result.counts):
            stored_tiles = StoredTiles(job.entry.get_path(".rgb"), options.input_px)
            is_kept = np.repeat([False, True], result.counts)
            source = normalize_key(patient_ids[slide.slide_id])
            examples = LabelledTiles(source, slide.preparation, stored_tiles, is_kept)
            yield _ExampleGroup(job.entry.key, examples, source, slide.fingerprint)


def _load_labelled_examples(
    context: StepContext, gate_name: str, cohort_name: str
) -> Iterator[_ExampleGroup]:
    """Yield a cohort's labelled tiles, grouped by source, preparation and binary label."""
    gate = context.project.config.gates[gate_name]
    cohort = context.project.config.cohorts[cohort_name]
    input_px = parse_gate_options(gate).input_px
    positive_classes = [normalize_key(class_name) for class_name in get_kept_classes(gate)]
    tile_extent_px = compute_extent_px(gate.size_px, gate.mpp, cohort.mpp or gate.mpp)
    labelled_tiles = find_labelled_tiles(cohort)
    fingerprints = context.project.fingerprints.get_fingerprints(
        tile.path for tile in labelled_tiles
    )
    paths_by_group = defaultdict(list)
    for tile in labelled_tiles:
        is_kept = normalize_key(tile.label) in positive_classes
        paths_by_group[tile.source, tile.preparation, is_kept].append(tile.path)
    for (source, preparation, is_kept), paths in paths_by_group.items():
        group_fingerprints = [fingerprints[path] for path in paths]
        cache_key = compute_digest(_VERSION, group_fingerprints, tile_extent_px, input_px)
        entry = context.project.get_cache_entry("tiles", cache_key)
        context.cache_entries.append(entry)
        if context.project.read_result(entry) is None:
            batches = (cut_tiles(path, tile_extent_px, input_px) for path in paths)
            store_tiles(entry.get_path(".rgb"), batches)
            entry.commit_result({"files": [".rgb"]})
        stored_tiles = StoredTiles(entry.get_path(".rgb"), input_px)
        labels = np.full(len(stored_tiles), is_kept)
        examples = LabelledTiles(normalize_key(source), preparation, stored_tiles, labels)
        # A file name such as 17.png numbers the tile, and does not name patient 17.
        is_counter = source.isdigit() and not (cohort.patient_pattern or cohort.slide_table)
        patient_key = None if is_counter else examples.source
        yield _ExampleGroup(f"{entry.key} {is_kept}", examples, patient_key)
