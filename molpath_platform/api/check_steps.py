"""Execute, for `molpath check`, the input code of the steps that a dry run only estimates.

Nothing here has rules of its own: each function calls the code that fails in a run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from molpath_platform.assets.input_specs import NucleusSpec
from molpath_platform.assets.plan import (
    AssetPlan,
    format_association_key,
    format_gate_key,
    format_survival_key,
)
from molpath_platform.assets.warehouse.sql import run_sql_tests
from molpath_platform.cohorts.labelled_tiles import cut_tiles, find_labelled_tiles
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.config.schema import Config
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.freshness import StepState, make_plan
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Step, format_step_id
from molpath_platform.errors import StudyError, prefix_errors
from molpath_platform.methods.common.tile_gate import (
    LabelledTiles,
    assign_source_folds,
    get_kept_classes,
)
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.warehouse.catalog import open_workspace, resolve_stored_tables
from molpath_platform.warehouse.sql_models import load_sql_files
from molpath_platform.warehouse.tables import HISTORY_TABLES

_HE_COLOURS = ((226, 160, 200), (85, 50, 130))


def select_checked_steps(config: Config, steps: Mapping[str, Step]) -> dict[str, Step]:
    """Return the steps that `check` executes, parents first.

    These are the quick steps, those that validate feature files, the analyses that need neither
    predictions nor a gene matrix, and the SQL models, for which all other steps' tables are empty.
    """
    analysis_ids = {
        *map(format_survival_key, config.survival),
        *map(format_association_key, config.associations),
    }
    matrix_ids = {
        format_step_id(key, name) for key in ("expression", "counts") for name in config.cohorts
    }
    checked_steps: dict[str, Step] = {}
    for step in steps.values():
        parents = {key: facets for key, facets in step.parents.items() if key in checked_steps}
        if step.is_quick:
            checked_steps[step.id] = step
        elif step.asset.key.startswith("features/"):
            checked_steps[step.id] = replace(step, is_quick=True)
        elif "sql" in step.asset.kinds:
            checked_steps[step.id] = replace(step, parents=parents, is_quick=True)
        elif step.id in analysis_ids and step.parents.keys() == parents.keys() - matrix_ids:
            checked_steps[step.id] = replace(step, is_quick=True)
    return checked_steps


def check_sql_tests(
    project: Project, steps: Mapping[str, Step], checked_steps: Mapping[str, Step]
) -> Iterator[str]:
    """Yield the failures of the SQL tests. One that reads a table still to come is only bound.

    Args:
        project: The dry run's project, in which all of `checked_steps` are materialized.
        steps: All steps, by id.
        checked_steps: The result of `select_checked_steps`.
    """
    store = project.store
    pending_ids = set[str]()
    pending_tables = set(HISTORY_TABLES)
    files: dict[str, list[Path]] = {name: [] for name in HISTORY_TABLES}
    for step in steps.values():
        if step.id not in checked_steps or not pending_ids.isdisjoint(step.parents):
            pending_ids.add(step.id)
            pending_tables.update(step.asset.tables)
        record = store.get_record(step.id) if step.id in checked_steps else None
        for name, file in record.tables.items() if record else ():
            files.setdefault(name, []).append(store.get_table_path(file))
    for name, test in load_sql_files(project.root)[1].items():
        table_names = resolve_stored_tables(test.source_tables, store.tables)
        if not table_names <= {*store.tables, *files}:
            continue  # A table such as `asset_status` exists only in a published warehouse.
        if not pending_tables.isdisjoint(table_names):
            test = replace(test, query=f"FROM (\n{test.query.rstrip(';')}\n) LIMIT 0")
        with open_workspace(
            test.source_tables, store.tables, files, project.root, [store.state]
        ) as database:
            yield from filter(None, run_sql_tests(database, {name: test}).values())


def list_file_checks(
    project: Project, asset_plan: AssetPlan, steps: Mapping[str, Step]
) -> Iterator[Callable[[], object]]:
    """Yield a function for each stain reference, weight file and gate that a run will read.

    Args:
        project: The project to check.
        asset_plan: Its asset plan.
        steps: All of its steps, by id.
    """
    for name, tiles in asset_plan.tilings.items():
        if name in asset_plan.tiled_cohorts and tiles.stain != "none":
            yield partial(_fit_stain, tiles)
    for spec in asset_plan.input_specs.values():
        if isinstance(spec, NucleusSpec):
            nuclei = spec.nuclei_override or project.config.nuclei
            if nuclei.weights:
                yield partial(_load_nucleus_weights, nuclei.weights)
    for name in project.config.gates:
        step = steps[format_gate_key(name, "model")]
        if make_plan({step.id: step}, project.store)[step.id].state != StepState.CURRENT:
            yield partial(_read_labelled_tiles, project.config, name)


def _fit_stain(tiles: Tiles) -> None:
    """Fit the stain of `tiles` to made-up pixels, which loads its reference and its library."""
    if tiles.stain_reference or tiles.stain == "vahadane":
        from molpath_platform.slides.stain_fit import fit_stain_to_pixels

        pixels = np.linspace(*_HE_COLOURS, 4096).astype(np.uint8)
        fit_stain_to_pixels(pixels, tiles.stain, tiles.stain_reference)


def _load_nucleus_weights(path: Path) -> None:
    from molpath_platform.nuclei.network import load_network

    load_network(path)


def _read_labelled_tiles(config: Config, gate_name: str) -> None:
    """Decode the labelled tiles of a gate and, if it has no other examples, draw its folds."""
    gate = config.gates[gate_name]
    kept_classes = set(map(normalize_key, get_kept_classes(gate)))
    cohorts = [config.cohorts[name] for name in gate.train]
    examples_by_preparation = defaultdict(list)
    for cohort in cohorts:
        extent_px = compute_extent_px(gate.size_px, gate.mpp, cohort.mpp or gate.mpp)
        for tile in find_labelled_tiles(cohort) if cohort.labelled_tiles else ():
            pixels = cut_tiles(tile.path, extent_px, size_px=1)
            is_kept = np.full(len(pixels), normalize_key(tile.label) in kept_classes)
            examples = LabelledTiles(normalize_key(tile.source), tile.preparation, pixels, is_kept)
            examples_by_preparation[tile.preparation].append(examples)
    if cohorts and all(cohort.labelled_tiles for cohort in cohorts):
        with prefix_errors(f"gates.{gate_name}", StudyError):
            if not examples_by_preparation:
                raise StudyError("its cohorts contain no labelled tile.")
            for group in examples_by_preparation.values():
                assign_source_folds(group, gate.folds, config.seed)
