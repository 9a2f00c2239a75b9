"""Group the planner's steps into the nodes of Dagster's asset graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import dagster as dg

from molpath_platform.assets.user_definitions import CHECK_KIND, DEPENDENCIES_SETTING
from molpath_platform.defs.names import INPUTS_KEY, build_asset_key
from molpath_platform.engine.steps import Asset, Step


@dataclass(frozen=True)
class Node:
    """Hold the steps of one asset: one for each of its partitions."""

    steps: list[Step]
    parents: list[Step]
    """The parents of all of `steps` that have a node."""

    @property
    def asset(self) -> Asset:
        """Return the asset that the steps share."""
        return self.steps[0].asset

    @property
    def key(self) -> dg.AssetKey:
        """Return Dagster's key of the asset."""
        return build_asset_key(self.asset.key)

    @cached_property
    def partitions(self) -> dg.StaticPartitionsDefinition | None:
        """Return the cohorts that have a step, or None if the asset is not partitioned."""
        cohorts = [step.cohort for step in self.steps if step.cohort is not None]
        return dg.StaticPartitionsDefinition(cohorts) if cohorts else None

    @cached_property
    def parent_keys(self) -> set[dg.AssetKey]:
        """Return the asset's parents in Dagster's graph."""
        if self.asset.is_user_defined:
            keys = cast(list[str], self.steps[0].settings[DEPENDENCIES_SETTING])
            return set(map(dg.AssetKey.from_user_string, keys))
        return {INPUTS_KEY, *(build_asset_key(parent.asset.key) for parent in self.parents)}

    def build_inputs_dependency(self) -> dg.AssetDep:
        """Make each partition of the asset depend on its own partition of `inputs`."""
        return self._build_dependency(INPUTS_KEY, {step.id: [step] for step in self.steps})

    def build_dependencies(self) -> list[dg.AssetDep]:
        """Return an edge to each parent asset, which maps exactly the partitions that are read."""
        children_by_key: dict[str, dict[str | None, list[Step]]] = {}
        for parent in self.parents:
            children = [step for step in self.steps if parent.id in step.parents]
            children_by_key.setdefault(parent.asset.key, {})[parent.cohort] = children
        return [
            self._build_dependency(
                build_asset_key(key),
                {cohort: children for cohort, children in children_by_cohort.items() if cohort},
            )
            for key, children_by_cohort in children_by_key.items()
        ]

    def _build_dependency(
        self, key: dg.AssetKey, children_by_partition: Mapping[str, list[Step]]
    ) -> dg.AssetDep:
        if not children_by_partition:
            return dg.AssetDep(key)
        mapping: dg.PartitionMapping
        if self.steps[0].cohort is None:
            mapping = dg.SpecificPartitionsPartitionMapping(list(children_by_partition))
        else:
            mapping = dg.StaticPartitionMapping(
                {
                    partition: [str(child.cohort) for child in children]
                    for partition, children in children_by_partition.items()
                }
            )
        return dg.AssetDep(key, partition_mapping=mapping)


def build_nodes(steps: Mapping[str, Step]) -> dict[str, Node]:
    """Return a node for each asset of `steps`, by asset key. A user's check has none."""
    shown_steps = {step.id: step for step in steps.values() if CHECK_KIND not in step.asset.kinds}
    steps_by_key: dict[str, list[Step]] = {}
    for step in shown_steps.values():
        steps_by_key.setdefault(step.asset.key, []).append(step)
    nodes = {}
    for key, asset_steps in steps_by_key.items():
        parent_ids = dict.fromkeys(parent for step in asset_steps for parent in step.parents)
        parents = [shown_steps[parent] for parent in parent_ids if parent in shown_steps]
        nodes[key] = Node(asset_steps, parents)
    return nodes
