"""Asset checks: the planner's status, the slides that were set aside, and the steps' own."""

import re
from collections.abc import Mapping

import dagster as dg
import polars as pl

from molpath_platform.defs.metadata import (
    build_table_value,
    list_slide_failure_tables,
    read_set_aside_slides,
)
from molpath_platform.defs.names import CURRENT_CHECK, SET_ASIDE_CHECK, escape_unprintable
from molpath_platform.engine.freshness import Plan, StepState, describe_causes
from molpath_platform.engine.steps import Asset, Step
from molpath_platform.engine.store import MaterializationRecord, Store
from molpath_platform.errors import format_list

CURRENT_RESULT = dg.AssetCheckResult(passed=True, check_name=CURRENT_CHECK)
_REMAINDER_COUNT = re.compile(r" and [\d,]+ more")


def list_record_checks(store: Store, asset: Asset) -> list[tuple[str, str]]:
    """Return the name and description of each check that a record of `asset` decides."""
    checks = list(asset.checks)
    if list_slide_failure_tables(store, asset):
        checks.append((SET_ASIDE_CHECK, "Every slide was usable, or left out by the config."))
    return checks


def build_record_results(
    store: Store, asset: Asset, record: MaterializationRecord
) -> list[dg.AssetCheckResult]:
    """Return the result of each check in `list_record_checks`, for `record` of `asset`."""
    results = [
        build_result(name, record.checks.get(name), is_error=asset.has_sql_tests)
        for name, _ in asset.checks
    ]
    slides = read_set_aside_slides(store, asset, record)
    if slides is not None:
        results.append(_build_set_aside_result(slides))
    return results


def build_status_result(steps: Mapping[str, Step], plan: Plan, step_id: str) -> dg.AssetCheckResult:
    """Return the result of `is_current` for the step `step_id`, by the statuses `plan`."""
    status = plan[step_id]
    if status.state == StepState.CURRENT:
        return CURRENT_RESULT
    causes = describe_causes(steps, plan, step_id) or status.reason
    if status.state == StepState.WAITING:
        # Otherwise each arriving slide would write an event for every asset after `slides`.
        causes = _REMAINDER_COUNT.sub(" and more", causes)
    return build_result(CURRENT_CHECK, causes, is_error=status.is_broken)


def build_result(name: str, failure_message: str | None, *, is_error: bool) -> dg.AssetCheckResult:
    """Return a result of the check `name`, which passed unless there is a `failure_message`."""
    if not failure_message:
        return dg.AssetCheckResult(passed=True, check_name=name)
    message = escape_unprintable(failure_message)
    return dg.AssetCheckResult(
        passed=False,
        check_name=name,
        severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
        description=message,
        metadata={"found": message},
    )


def _build_set_aside_result(slides: pl.DataFrame) -> dg.AssetCheckResult:
    if slides.is_empty():
        return dg.AssetCheckResult(passed=True, check_name=SET_ASIDE_CHECK)
    return dg.AssetCheckResult(
        passed=False,
        check_name=SET_ASIDE_CHECK,
        severity=dg.AssetCheckSeverity.WARN,
        description=escape_unprintable(
            f"Set aside: {format_list(slides['slide_id'])}. The table lists each, with its reason."
        ),
        metadata={"slide count": len(slides), "slides": build_table_value(slides)},
    )
