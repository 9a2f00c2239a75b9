"""The names by which Dagster knows the project's steps and resources."""

import re

import dagster as dg

from molpath_platform.files import compute_digest

INPUTS_KEY = dg.AssetKey("inputs")
"""The external asset through which the planner marks a step as stale, in its own partition."""
CURRENT_CHECK = "is_current"
CONFIG_CHECK = "config_is_valid"
SET_ASIDE_CHECK = "no_slide_is_set_aside"
JOB_NAME = "refresh"
REFRESH_SENSOR_NAME = "keep_current"
STATUS_SENSOR_NAME = "report_status"
SESSION_RESOURCE = "molpath_session"
TABLE_IO_MANAGER = "molpath_io_manager"
FILE_IO_MANAGER = "molpath_file_io_manager"
DEFAULT_IO_MANAGER = "io_manager"
WAREHOUSE_RESOURCE = "warehouse"


def build_asset_key(key: str) -> dg.AssetKey:
    """Convert the slash-separated asset `key` to a Dagster AssetKey."""
    return dg.AssetKey(
        [part if part.isascii() else format_dagster_name(part) for part in key.split("/")]
    )


def format_dagster_name(text: str) -> str:
    """Convert `text` to a valid Dagster name, with a hash suffix to prevent collisions."""
    sanitized_name = re.sub(r"\W", "_", text.replace("/", "__"), flags=re.ASCII)
    return (
        sanitized_name
        if sanitized_name == text.replace("/", "__")
        else f"{sanitized_name}_{compute_digest(text)[:4]}"
    )


def format_schedule_name(cohort: str) -> str:
    """Return the name of the schedule of the cohort named `cohort`."""
    return f"ingest_{format_dagster_name(cohort)}"


def escape_unprintable(text: str) -> str:
    """Escape the characters of `text`, except line breaks, that cannot be shown or stored."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text
    )
