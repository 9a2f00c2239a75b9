"""Publish the steps' statuses: the `asset_status` table, and the notice on each report."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.engine.freshness import Plan, StepState, describe_causes
from molpath_platform.engine.steps import Step
from molpath_platform.engine.store import Store
from molpath_platform.paths import WAREHOUSE_NAME
from molpath_platform.reports.notice import set_report_notice
from molpath_platform.warehouse.catalog import Catalog, amend_catalog, link_catalog, list_catalogs
from molpath_platform.warehouse.tables import ASSET_STATUS


class StatusRow(NamedTuple):
    """A row of the `asset_status` table."""

    asset: str
    status: str
    message: str | None


def add_status_table(catalog: Catalog, store: Store, plan: Plan) -> None:
    """Write `asset_status` to `catalog`, with a row for each step of `plan` in `store`."""
    rows = []
    for step_id, status in plan.items():
        message = status.reason
        if status.state == StepState.CURRENT and (record := store.get_record(step_id)):
            message = " ".join([*record.warnings, *filter(None, record.checks.values())])
        state = StepState.STALE if status.is_pending else status.state
        rows.append(StatusRow(step_id, str(state), message or None))
    catalog.database.register("statuses", pl.DataFrame(rows, ASSET_STATUS.schema, orient="row"))
    catalog.database.execute("DROP TABLE IF EXISTS asset_status")
    catalog.add_table(
        "asset_status", "SELECT * FROM statuses", ASSET_STATUS.description, ASSET_STATUS.comments
    )


def update_report_notices(store: Store, steps: Mapping[str, Step], plan: Plan) -> None:
    """Show on each report in `store` why it is not current, by the statuses `plan` of `steps`."""
    for step_id in steps:
        record = store.get_record(step_id)
        if record and "report" in record.data:
            with suppress(FileNotFoundError):
                cause = describe_causes(steps, plan, step_id)
                set_report_notice(store.root / record.data["report"], cause)


def publish_pending_statuses(store: Store, steps: Mapping[str, Step], plan: Plan) -> None:
    """Publish `plan` between runs, in a copy of the catalog whose other tables are unchanged.

    The copy is not the file that the warehouse step recorded, so that step is stale until it runs
    or `restore_recorded_catalog` is called. The caller must hold the project's lock.
    """
    if store.get_record(WAREHOUSE) and (store.root / WAREHOUSE_NAME).is_symlink():
        with amend_catalog(store.root, _find_recorded_catalog(store)) as catalog:
            add_status_table(catalog, store, plan)
        update_report_notices(store, steps, plan)


def restore_recorded_catalog(store: Store) -> bool:
    """Undo `publish_pending_statuses` in `store`. Return whether the warehouse's link changed."""
    link_path = store.root / WAREHOUSE_NAME
    recorded_path = _find_recorded_catalog(store)
    if recorded_path is None or not link_path.is_symlink() or link_path.resolve() == recorded_path:
        return False
    link_catalog(store.root, recorded_path)
    return True


def _find_recorded_catalog(store: Store) -> Path | None:
    record = store.get_record(WAREHOUSE)
    digest = record.digests.get(WAREHOUSE_NAME) if record else None
    paths = list_catalogs(store.root) if digest else []
    return next((path for path in paths if store.digests.get_digest(path) == digest), None)
