"""Import the project's own definitions from `defs/`, and index them for the planner."""

import importlib
import threading
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import dagster as dg

from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.user_definitions import (
    LOADER,
    DefinitionIndex,
    UserStepEntry,
    compute_index_key,
    list_definition_files,
    load_index,
    save_index,
)
from molpath_platform.defs import names
from molpath_platform.defs.assets import build_asset, build_current_check, build_inputs_spec
from molpath_platform.defs.nodes import Node, build_nodes
from molpath_platform.defs.user_index import add_dependencies, build_index_entries
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Step
from molpath_platform.errors import InputError, MolPathError, is_disk_full_error
from molpath_platform.paths import DEFINITIONS_NAME
from molpath_platform.plugins import Plugin

_import_lock = threading.Lock()


@dataclass(frozen=True)
class ProjectCode:
    """Hold a project's steps, and the Dagster definitions of its assets."""

    project: Project
    steps: dict[str, Step]
    user_definitions: dg.Definitions = field(default_factory=dg.Definitions)
    """Those from `defs/`. Empty if it has none, or if they cannot be loaded."""
    hooks: frozenset[dg.HookDefinition] = frozenset()
    """The hooks in `defs/`, which apply to the `refresh` job and to the built-in assets."""

    @property
    def user_assets(self) -> list[dg.AssetsDefinition]:
        """Return the users' assets and checks that can be executed."""
        return _list_executable_assets(self.user_definitions)

    def build_assets(self) -> list[dg.AssetsDefinition | dg.AssetSpec]:
        """Build the built-in assets. Users' assets that cannot be loaded get placeholders."""
        nodes = build_nodes(self.steps)
        user_keys = {key for definition in self.user_assets for key in definition.keys}
        assets = [
            build_asset(self.project, node) for node in nodes.values() if node.key not in user_keys
        ]
        if self.hooks:
            assets = [asset.with_hooks(self.hooks) for asset in assets]
        return [build_inputs_spec(nodes), *assets]

    def build_definitions(self, resources: Mapping[str, Any]) -> dg.Definitions:
        """Merge all assets and checks. The user's resources take precedence over `resources`."""
        user_resources = self.user_definitions.resources or {}
        builtin_definitions = dg.Definitions(
            assets=self.build_assets(),
            asset_checks=[build_current_check(node) for node in build_nodes(self.steps).values()],
            resources={key: value for key, value in resources.items() if key not in user_resources},
        )
        return dg.Definitions.merge(builtin_definitions, self.user_definitions)


def load_project_code(project: Project, steps: dict[str, Step] | None = None) -> ProjectCode:
    """Import the definitions of `project`, and update their index.

    An error in them is stored in the index, where it fails the step `defs` and no built-in step.

    Args:
        project: The project.
        steps: Its steps, if they were already built. They are kept unless the index changes.
    """
    ignore_dagster_warnings()
    steps = steps or build_steps(project)
    if LOADER not in steps:
        return ProjectCode(project, steps)
    with _import_lock:
        previous_index = load_index(project.root)
        key = compute_index_key(project.root, steps)
        try:
            definitions, hooks = _import_definitions(project.root)
            index = DefinitionIndex(key, _index_definitions(project, steps, definitions))
            is_unchanged = index == previous_index
            code = ProjectCode(project, steps if is_unchanged else build_steps(project, index))
            definitions = _add_dependencies(definitions, build_nodes(code.steps).values())
            code = replace(code, user_definitions=definitions, hooks=hooks)
            _validate_definitions(code)
        except Exception as error:  # Dagster's validation raises many types.
            if is_disk_full_error(error):
                raise
            message = str(error) if isinstance(error, MolPathError) else _format_error(error)
            index = DefinitionIndex(key, previous_index.entries, message)
            is_unchanged = index == previous_index
            code = ProjectCode(project, steps if is_unchanged else build_steps(project, index))
        save_index(project.root, index)
    return code


def ignore_dagster_warnings() -> None:
    """Filter the warnings that Dagster gives for its beta and preview features."""
    warnings.simplefilter("ignore", dg.PreviewWarning)
    warnings.simplefilter("ignore", dg.BetaWarning)


def _import_definitions(root: Path) -> tuple[dg.Definitions, frozenset[dg.HookDefinition]]:
    plugin = Plugin(DEFINITIONS_NAME, root)
    plugin.load_object()
    modules = []
    for path in list_definition_files(root):
        parts = path.relative_to(root).with_suffix("").parts
        with plugin.locate_errors(InputError):
            modules.append(importlib.import_module(".".join(parts).removesuffix(".__init__")))
    declared = dg.Definitions.merge(dg.Definitions(), *_find_objects(modules, dg.Definitions))
    hooks = frozenset(_find_objects(modules, dg.HookDefinition))
    return _merge_distinct(declared, dg.load_definitions_from_modules(modules)), hooks


def _find_objects[T](modules: Iterable[ModuleType], object_type: type[T]) -> list[T]:
    values = (value for module in modules for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, object_type)}.values())


def _merge_distinct(declared: dg.Definitions, discovered: dg.Definitions) -> dg.Definitions:
    """Add the `discovered` definitions that the user's `Definitions` objects do not list."""
    arguments: dict[str, Any] = {}
    seen_identities = set[object]()
    for definitions in (declared, discovered):
        for kind in ("assets", "asset_checks", "jobs", "schedules", "sensors"):
            for item in getattr(definitions, kind) or ():
                identity = _get_identity(kind, item)
                if identity not in seen_identities:
                    seen_identities.add(identity)
                    arguments.setdefault(kind, []).append(item)
    return dg.Definitions(resources=declared.resources, loggers=declared.loggers, **arguments)


def _get_identity(kind: str, item: Any) -> object:
    """Identify `item` across copies, which Dagster's loaders make of assets."""
    if isinstance(item, dg.AssetsDefinition) and item.is_executable:
        return id(item.node_def)
    if isinstance(item, dg.AssetsDefinition):
        return frozenset(item.keys)
    return frozenset([item.key]) if kind == "assets" and hasattr(item, "key") else id(item)


def _list_executable_assets(definitions: dg.Definitions) -> list[dg.AssetsDefinition]:
    return [
        asset
        for asset in (*(definitions.assets or ()), *(definitions.asset_checks or ()))
        if isinstance(asset, dg.AssetsDefinition)
        and asset.is_executable
        and not asset.is_observable
    ]


def _index_definitions(
    project: Project, steps: Mapping[str, Step], definitions: dg.Definitions
) -> list[UserStepEntry]:
    builtin_steps = [step for step in steps.values() if not step.asset.is_user_defined]
    declared_keys = {spec.key for spec in _list_specs(definitions)}
    return build_index_entries(
        project, builtin_steps, _list_executable_assets(definitions), declared_keys
    )


def _list_specs(definitions: dg.Definitions) -> list[dg.AssetSpec | dg.SourceAsset]:
    specs: list[dg.AssetSpec | dg.SourceAsset] = []
    for asset in definitions.assets or ():
        if isinstance(asset, dg.AssetsDefinition):
            specs += asset.specs
        elif isinstance(asset, dg.AssetSpec | dg.SourceAsset):
            specs.append(asset)
    return specs


def _add_dependencies(definitions: dg.Definitions, nodes: Iterable[Node]) -> dg.Definitions:
    user_nodes = {node.key: node for node in nodes if node.asset.is_user_defined}
    assets = [
        add_dependencies(asset, user_nodes) if isinstance(asset, dg.AssetsDefinition) else asset
        for asset in definitions.assets or ()
    ]
    return dg.Definitions(
        assets=assets,
        asset_checks=definitions.asset_checks,
        jobs=definitions.jobs,
        schedules=definitions.schedules,
        sensors=definitions.sensors,
        resources=definitions.resources,
        loggers=definitions.loggers,
    )


def _validate_definitions(code: ProjectCode) -> None:
    """Raise if Dagster would reject the merged definitions."""
    user = code.user_definitions
    private_io_managers = (names.TABLE_IO_MANAGER, names.FILE_IO_MANAGER)
    reserved_names = {names.JOB_NAME, names.REFRESH_SENSOR_NAME, names.STATUS_SENSOR_NAME}
    reserved_names |= {names.SESSION_RESOURCE, *private_io_managers}
    reserved_names.update(map(names.format_schedule_name, code.project.config.cohorts))
    items = (*(user.jobs or ()), *(user.sensors or ()), *(user.schedules or ()))
    if taken_names := reserved_names & {*(item.name for item in items), *(user.resources or ())}:
        raise InputError(
            f"{DEFINITIONS_NAME}/: MolPath uses the name `{min(taken_names)}`. Rename it."
        )
    placeholders: dict[str, Any] = dict.fromkeys(
        (names.DEFAULT_IO_MANAGER, *private_io_managers), dg.mem_io_manager
    )
    for key in (names.SESSION_RESOURCE, names.WAREHOUSE_RESOURCE):
        placeholders[key] = dg.ResourceDefinition.none_resource()
    dg.Definitions.validate_loadable(code.build_definitions(placeholders))


def _format_error(error: Exception) -> str:
    return f"{DEFINITIONS_NAME}/: Dagster rejects these definitions. {str(error).strip()}"
