"""Write the files that Dagster needs beside a config. This module does not import Dagster."""

from pathlib import Path

from molpath_platform.files import compute_file_digest, write_bytes
from molpath_platform.paths import STATE_NAME, get_resource_path

_EARLIER_DEFAULT_DIGESTS = ("640f1d091a08c078743ef125",)
"""The digests of `dagster.yaml` as earlier releases wrote it. An unedited copy is upgraded."""


def prepare_dagster_home(root: Path) -> Path:
    """Return Dagster's home in the project at `root`, with a copy of its `dagster.yaml`."""
    for name in ("workspace.yaml", "dagster.yaml"):
        path = root / name
        if not path.exists() or compute_file_digest(path) in _EARLIER_DEFAULT_DIGESTS:
            write_bytes(path, get_resource_path(name).read_bytes())
    home = root / STATE_NAME / "dagster"
    settings = (root / "dagster.yaml").read_bytes()
    settings_path = home / "dagster.yaml"
    if not settings_path.exists() or settings_path.read_bytes() != settings:
        write_bytes(settings_path, settings)
    return home
