"""File names, directory names, URLs and environment variables of a project."""

import os
from pathlib import Path
from urllib.parse import urlencode

CONFIG_NAME = "molpath.yaml"
WAREHOUSE_NAME = "warehouse.duckdb"
STATE_NAME = ".molpath"
REPORTS_NAME = "reports"
REVIEWS_NAME = "reviews"
SQL_NAME = "dbt_like_sql"
DEFINITIONS_NAME = "defs"
DEMO_NAME = "molpath-demo"
PROJECT_VARIABLE = "MOLPATH_PROJECT"
REPORTS_URL_VARIABLE = "MOLPATH_REPORTS_URL"
HOST = "127.0.0.1"
DEFAULT_PAGES_PORT = 3100
"""The port of the viewer and the reports, under both `molpath view` and `molpath ui`."""
VIEWER_PATH = "/viewer/"
DEFAULT_VIEWER_URL = f"http://{HOST}:{DEFAULT_PAGES_PORT}{VIEWER_PATH}"


def format_viewer_url(
    base_url: str = DEFAULT_VIEWER_URL,
    *,
    study: str | None = None,
    target: str | None = None,
    cohort: str | None = None,
    patient_id: str | None = None,
    slide_id: str | None = None,
) -> str:
    """Return the URL of a slide or patient in the viewer, or of the worklist if neither is given.

    The default `base_url` suits a report that is opened as a file. When the viewer serves a report,
    it makes these links relative, so that they work on any port and through an SSH forward.
    """
    parameters = {
        "study": study,
        "target": target,
        "cohort": cohort,
        "patient": patient_id,
        "slide": slide_id,
    }
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{base_url}?{query}" if query else base_url


def get_resource_path(name: str) -> Path:
    """Return the path of the resource `name`: in the package (wheel) or beside it (checkout)."""
    package_directory = Path(__file__).resolve().parent
    return (
        package_directory / name
        if (package_directory / name).exists()
        else package_directory.parent / name
    )


def resolve_project_root() -> Path:
    """Return the root of the project that a Dagster process serves.

    It is $MOLPATH_PROJECT if that is set. Otherwise it is the working directory, or the demo inside
    it if the working directory has no `molpath.yaml`.
    """
    if configured_root := os.environ.get(PROJECT_VARIABLE):
        return Path(configured_root).resolve()
    working_directory = Path.cwd()
    is_checkout = (
        not (working_directory / CONFIG_NAME).exists() and (working_directory / DEMO_NAME).is_dir()
    )
    return working_directory / DEMO_NAME if is_checkout else working_directory
