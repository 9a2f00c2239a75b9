"""Declarations of the platform's warehouse tables. Methods declare their own."""

from molpath_platform.warehouse.association_tables import ASSOCIATION_TABLES
from molpath_platform.warehouse.calibration_tables import CALIBRATION_TABLES
from molpath_platform.warehouse.cohort_tables import COHORT_TABLES
from molpath_platform.warehouse.expression_tables import EXPRESSION_TABLES
from molpath_platform.warehouse.input_tables import INPUT_TABLES
from molpath_platform.warehouse.metric_tables import METRIC_TABLES
from molpath_platform.warehouse.prediction_tables import PREDICTION_TABLES
from molpath_platform.warehouse.review_tables import REVIEW_TABLES
from molpath_platform.warehouse.schema import Table
from molpath_platform.warehouse.screen_tables import SCREEN_TABLES
from molpath_platform.warehouse.survival_tables import SURVIVAL_TABLES
from molpath_platform.warehouse.tile_tables import TILE_TABLES

TABLES: dict[str, Table] = {
    **COHORT_TABLES,
    **REVIEW_TABLES,
    **TILE_TABLES,
    **INPUT_TABLES,
    **PREDICTION_TABLES,
    **METRIC_TABLES,
    **CALIBRATION_TABLES,
    **SCREEN_TABLES,
    **SURVIVAL_TABLES,
    **EXPRESSION_TABLES,
    **ASSOCIATION_TABLES,
}

HISTORY_TABLES = {f"{name}_history": name for name, table in TABLES.items() if table.has_history}

ASSET_STATUS = Table(
    "Whether each asset is current: as of the last run, or live while the UI runs.",
    """
    asset VARCHAR The asset, with its cohort in brackets.
    status VARCHAR current, stale, failed or blocked.
    message VARCHAR Why it is not current, or the warnings of its last run.""",
)

RESERVED_NAMES = frozenset({"asset_status", "molpath_meta", "molpath_views", *HISTORY_TABLES})
"""The names of the tables that publishing adds to the declared ones."""
