"""The parts of a step that do not depend on its context, and that the context can read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Asset:
    """Describe an output of the pipeline, independent of its partition."""

    key: str
    description: str
    group: str
    tables: tuple[str, ...] = ()
    code_version: str = "1"
    """Increment it when the same inputs would produce a different output."""
    kinds: tuple[str, ...] = ("polars",)
    checks: tuple[tuple[str, str], ...] = ()
    """(name, description)"""
    is_user_defined: bool = False
    """Whether it comes from the project's `defs/`, so that only Dagster can compute it."""

    @property
    def has_sql_tests(self) -> bool:
        """Return whether its checks are SQL tests, whose failure is an error."""
        return bool(self.checks) and "duckdb" in self.kinds


@dataclass(frozen=True)
class WorkEstimate:
    """Estimate the cost of a step: the slide paths to process and the models to train."""

    slide_paths: frozenset[str] = frozenset()
    training_count: int = 0


class StepDeclaration(Protocol):
    """Expose the fields of a `Step` that are read while it runs. `Step` documents them."""

    @property
    def id(self) -> str: ...
    @property
    def asset(self) -> Asset: ...
    @property
    def cohort(self) -> str | None: ...
    @property
    def parents(self) -> Mapping[str, tuple[str, ...]]: ...
    @property
    def settings(self) -> Mapping[str, object]: ...
    @property
    def sources(self) -> Callable[[], Mapping[str, str]]: ...
    @property
    def is_quick(self) -> bool: ...
    @property
    def required(self) -> list[str]: ...
