"""What a step factory needs to define a step: its asset, parents, output and work estimate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from molpath_platform.engine.context import StepContext
from molpath_platform.engine.declarations import Asset, WorkEstimate
from molpath_platform.engine.store import Rows
from molpath_platform.warehouse.unused_inputs import UnusedInputs

__all__ = [
    "WHOLE",
    "Asset",
    "Step",
    "StepOutput",
    "WorkEstimate",
    "depend_on_whole",
    "format_step_id",
]

WHOLE = ""
"""The facet that covers the entire output."""


@dataclass(frozen=True)
class StepOutput:
    """Hold the result of a step, before it is stored."""

    tables: Mapping[str, Rows] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """Small JSON for later steps."""
    facets: dict[str, str] = field(default_factory=dict)
    """Versions of parts of the output, so that a child can depend on just the part it reads."""
    files: list[Path] = field(default_factory=list)
    """Files other than tables that belong to the output. The step is stale if one changes."""
    pictures: dict[str, bytes] = field(default_factory=dict)
    checks: dict[str, str | None] = field(default_factory=dict)
    """Each check's failure message, or None if it passed."""
    warnings: list[str] = field(default_factory=list)
    unused: Sequence[UnusedInputs] = ()
    """The user's inputs that had no effect. They become rows of `unused_inputs`, and warnings."""


@dataclass(frozen=True)
class Step:
    """Define how to materialize one asset, for one cohort if it is partitioned."""

    asset: Asset
    cohort: str | None
    run: Callable[[StepContext], StepOutput]
    parents: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each parent's id, the facets that this step reads."""
    settings: Mapping[str, object] = field(default_factory=dict)
    sources: Callable[[], Mapping[str, str]] = dict
    """Fingerprints of the files outside the store that it reads."""
    optional: frozenset[str] = frozenset()
    """Parents that run first, but whose failure does not block this step."""
    is_quick: bool = False
    """Whether a dry run may execute the step to determine what it would change."""
    estimate: Callable[[StepContext], WorkEstimate] = lambda context: WorkEstimate()
    observed_steps: Mapping[str, Step] = field(default_factory=dict)
    """Steps whose status it reports, so that it is stale when one of those statuses changes."""

    @property
    def id(self) -> str:
        """Return the unique id: the asset key and, if partitioned, the cohort."""
        return format_step_id(self.asset.key, self.cohort)

    @property
    def required(self) -> list[str]:
        """Return the ids of the parents that are not optional."""
        return [parent for parent in self.parents if parent not in self.optional]


def format_step_id(key: str, cohort: str | None = None) -> str:
    """Format the id of the step for the asset `key` and the partition `cohort`, if any."""
    return key if cohort is None else f"{key}[{cohort}]"


def depend_on_whole(*parent_ids: str) -> dict[str, tuple[str, ...]]:
    """Return a `Step.parents` mapping that depends on the entire output of `parent_ids`."""
    return dict.fromkeys(parent_ids, (WHOLE,))
