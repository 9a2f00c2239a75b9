"""The Dagster code location that `workspace.yaml` names."""

from molpath_platform.defs.location import build_definitions
from molpath_platform.engine.progress import configure_console_logging
from molpath_platform.paths import resolve_project_root

configure_console_logging()
defs = build_definitions(resolve_project_root())
