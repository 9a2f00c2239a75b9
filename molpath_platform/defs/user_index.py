"""Derive the planner's steps from users' Dagster assets and checks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import dagster as dg

from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.assets.user_definitions import UserStepEntry
from molpath_platform.defs.names import INPUTS_KEY, WAREHOUSE_RESOURCE, build_asset_key
from molpath_platform.defs.nodes import Node
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Step
from molpath_platform.errors import InputError, format_suggestion
from molpath_platform.paths import DEFINITIONS_NAME
from molpath_platform.warehouse.tables import RESERVED_NAMES

_WAREHOUSE_KEY = dg.AssetKey(WAREHOUSE)
type _StepIds = dict[str | None, str]
"""The step ids of one asset, by partition."""


@dataclass(frozen=True)
class _Unit:
    """One asset of a definition, or a definition that has only checks."""

    key: dg.AssetKey
    definition: dg.AssetsDefinition
    spec: dg.AssetSpec | None
    dependencies: Mapping[dg.AssetKey, dg.PartitionMapping | None]
    """What must be current before it is executed."""

    @property
    def partitions(self) -> dg.PartitionsDefinition | None:
        if self.spec:
            return self.spec.partitions_def
        return next(iter(self.definition.check_specs)).partitions_def


def format_check_key(definition: dg.AssetsDefinition) -> str:
    """Return the asset key of the step that executes `definition`, which has only checks."""
    return f"checks/{definition.node_def.name}"


def format_table_name(key: str) -> str:
    """Return the warehouse's name for the frame of the user's asset `key`."""
    return key.replace("/", "_").lower()


def build_index_entries(
    project: Project,
    builtin_steps: Sequence[Step],
    definitions: Sequence[dg.AssetsDefinition],
    declared_keys: Collection[dg.AssetKey],
) -> list[UserStepEntry]:
    """Return the steps of the user's assets and checks, parents first.

    An asset whose partitions are not cohorts has no step, and neither have its descendants.

    Args:
        project: The project.
        builtin_steps: Its other steps.
        definitions: The user's executable definitions.
        declared_keys: The keys of all the user's assets, including external ones.

    Raises:
        InputError: A name is taken, a dependency is undefined, or dependencies form a cycle.
    """
    step_ids: dict[dg.AssetKey, _StepIds] = {}
    for step in builtin_steps:
        step_ids.setdefault(build_asset_key(step.asset.key), {})[step.cohort] = step.id
    units = [unit for definition in definitions for unit in _iterate_units(definition)]
    _validate_names(project, builtin_steps, units)
    _validate_dependencies(units, {*step_ids, *declared_keys})
    units_by_key = {unit.key: unit for unit in units}
    graph = {unit.key: [*unit.dependencies, *_list_blocking_checks(unit, units)] for unit in units}
    try:
        sorted_keys = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = " → ".join(key.to_user_string() for key in error.args[1])
        raise InputError(f"{DEFINITIONS_NAME}/: the assets {cycle} form a cycle.") from None
    entries = []
    for unit in (units_by_key[key] for key in sorted_keys if key in units_by_key):
        if any(key in units_by_key and key not in step_ids for key in graph[unit.key]):
            continue
        for cohort in _list_cohorts(project, unit):
            parent_ids = [
                parent_id
                for key in graph[unit.key]
                for parent_id in _map_partition(unit, cohort, key, step_ids.get(key, {}))
            ]
            entry = _build_entry(unit, cohort, parent_ids)
            step_ids.setdefault(unit.key, {})[cohort] = entry.id
            entries.append(entry)
    return entries


def add_dependencies(
    definition: dg.AssetsDefinition, nodes: Mapping[dg.AssetKey, Node]
) -> dg.AssetsDefinition:
    """Add the edges to `inputs` and `warehouse` that `nodes` have and `definition` lacks."""
    # Dagster allows a definition one mapping to each parent, so its assets share their partitions.
    steps = [step for key in sorted(definition.keys & nodes.keys()) for step in nodes[key].steps]
    specs = []
    added_keys = set[dg.AssetKey]()
    for spec in definition.specs:
        node = nodes.get(spec.key)
        keys = node.parent_keys - {dep.asset_key for dep in spec.deps} if node else set()
        dependencies = [
            Node(steps, []).build_inputs_dependency() if key == INPUTS_KEY else dg.AssetDep(key)
            for key in sorted(keys)
        ]
        specs.append(spec.merge_attributes(deps=dependencies))
        added_keys |= keys
    if not added_keys:
        return definition
    # `map_asset_specs` would also turn the asset's loaded inputs into mere dependencies.
    attributes = definition.get_attributes_dict()
    added_keys -= set(attributes["keys_by_input_name"].values())
    keys_by_name = {f"molpath_{key.to_python_identifier()}": key for key in sorted(added_keys)}
    inputs = {**definition.op.ins, **dict.fromkeys(keys_by_name, dg.In(dg.Nothing))}
    attributes["node_def"] = definition.op.with_replaced_properties(definition.op.name, inputs)
    attributes["keys_by_input_name"] = {**attributes["keys_by_input_name"], **keys_by_name}
    attributes["specs"] = specs
    return dg.AssetsDefinition.dagster_internal_init(**attributes)


def _iterate_units(definition: dg.AssetsDefinition) -> Iterator[_Unit]:
    implicit_dependencies: dict[dg.AssetKey, dg.PartitionMapping | None] = {}
    if WAREHOUSE_RESOURCE in definition.required_resource_keys:
        implicit_dependencies[_WAREHOUSE_KEY] = None
    if not definition.keys:
        keys = {spec.asset_key for spec in definition.check_specs}
        keys.update(
            dep.asset_key for spec in definition.check_specs for dep in spec.additional_deps
        )
        keys.update(definition.keys_by_input_name.values())
        check_key = dg.AssetKey.from_user_string(format_check_key(definition))
        yield _Unit(
            check_key, definition, None, implicit_dependencies | dict.fromkeys(sorted(keys))
        )
    for spec in definition.specs:
        # Assets that are computed together need the parents of all of them.
        siblings = [] if definition.can_subset else definition.specs
        dependencies = [
            *(
                dep
                for other in siblings
                for dep in other.deps
                if dep.asset_key not in definition.keys
            ),
            *spec.deps,
        ]
        mappings = {dep.asset_key: dep.partition_mapping for dep in dependencies}
        yield _Unit(
            spec.key, definition, spec, implicit_dependencies | dict(sorted(mappings.items()))
        )


def _list_blocking_checks(unit: _Unit, units: Sequence[_Unit]) -> list[dg.AssetKey]:
    return [
        other.key
        for other in units
        if unit.spec
        and other.spec is None
        and any(
            spec.blocking and spec.asset_key in unit.dependencies
            for spec in other.definition.check_specs
        )
    ]


def _list_cohorts(project: Project, unit: _Unit) -> Sequence[str | None]:
    if unit.partitions is None:
        return [None]
    if not isinstance(unit.partitions, dg.StaticPartitionsDefinition):
        return []
    keys = unit.partitions.get_partition_keys()
    return keys if project.config.cohorts.keys() >= set(keys) else []


def _map_partition(
    unit: _Unit, cohort: str | None, parent_key: dg.AssetKey, parent_ids: _StepIds
) -> list[str]:
    """Return the steps of `parent_key` that a partition reads, or all for another mapping."""
    mapping = unit.dependencies.get(parent_key)
    if isinstance(mapping, dg.SpecificPartitionsPartitionMapping):
        cohorts = list(mapping.partition_keys)
    elif cohort and parent_key in unit.dependencies and mapping is None and None not in parent_ids:
        cohorts = [cohort]
    else:
        return list(parent_ids.values())
    if parent_ids and (missing_cohorts := set(cohorts) - parent_ids.keys()):
        raise InputError(
            f"{DEFINITIONS_NAME}/: {unit.key.to_user_string()} reads the partition "
            f"{min(missing_cohorts)!r}, which {parent_key.to_user_string()} does not have."
        )
    return [parent_ids[name] for name in cohorts if name in parent_ids]


def _build_entry(unit: _Unit, cohort: str | None, parent_ids: list[str]) -> UserStepEntry:
    spec = unit.spec
    dependency_keys = {dep.asset_key for dep in spec.deps} if spec else set()
    # Dagster cannot add dependencies to a graph-backed asset.
    if spec and isinstance(unit.definition.node_def, dg.OpDefinition):
        dependency_keys |= {INPUTS_KEY, *(unit.dependencies.keys() & {_WAREHOUSE_KEY})}
    return UserStepEntry(
        key=unit.key.to_user_string(),
        cohort=cohort,
        description=(spec.description if spec else None) or f"From {DEFINITIONS_NAME}/.",
        group=(spec.group_name if spec else None) or DEFINITIONS_NAME,
        code_version=spec.code_version if spec else None,
        parent_ids=parent_ids,
        dependency_keys=sorted(key.to_user_string() for key in dependency_keys),
        is_check=spec is None,
    )


def _validate_names(project: Project, builtin_steps: Sequence[Step], units: list[_Unit]) -> None:
    taken_keys = {INPUTS_KEY, *(build_asset_key(step.asset.key) for step in builtin_steps)}
    taken_tables = {*project.store.tables, *RESERVED_NAMES}
    taken_tables.update(name for step in builtin_steps for name in step.asset.tables)
    for unit in units:
        key = unit.key.to_user_string()
        if build_asset_key(key) != unit.key or key.startswith("_"):
            raise InputError(
                f"{DEFINITIONS_NAME}/: the asset key {key!r} must be ASCII, with no `/` inside a "
                "part and no leading `_`. Rename the asset."
            )
        if unit.key in taken_keys or format_table_name(key) in taken_tables:
            raise InputError(
                f"{DEFINITIONS_NAME}/: another asset or table has the name of {key}. Rename it."
            )
        taken_keys.add(unit.key)
        taken_tables.add(format_table_name(key))


def _validate_dependencies(units: Sequence[_Unit], valid_keys: set[dg.AssetKey]) -> None:
    valid_names = sorted(key.to_user_string() for key in valid_keys)
    for unit in units:
        if undefined_keys := unit.dependencies.keys() - valid_keys:
            name = min(undefined_keys).to_user_string()
            raise InputError(
                f"{DEFINITIONS_NAME}/: {unit.key.to_user_string()} depends on the undefined asset "
                f"{name!r}. {format_suggestion(name, valid_names)} Declare an asset from elsewhere "
                "with `AssetSpec`."
            )
