"""Validation of export destinations."""

from pathlib import Path

from molpath_platform.config.loading import iterate_input_paths
from molpath_platform.config.manifest import Imported
from molpath_platform.config.schema import Config
from molpath_platform.errors import ConfigError
from molpath_platform.paths import STATE_NAME


def require_not_input(
    root: Path, config: Config, destination: Path, exported_study: str | None = None
) -> None:
    """Raise `ConfigError` if `destination` is inside an input path or the project's store.

    Args:
        root: The project directory.
        config: The config that lists the input paths.
        destination: The output file or directory.
        exported_study: The study whose model is written. If it is imported, that is an input.
    """
    protected_paths = [*iterate_input_paths(config), ("the project's store", root / STATE_NAME)]
    protected_paths += (
        (f"studies.{name}.model", study.manifest.folder)
        for name, study in config.studies.items()
        if isinstance(study, Imported) and name == exported_study
    )
    for key, path in protected_paths:
        if destination.resolve().is_relative_to(path.resolve()):
            raise ConfigError(
                f"{destination} is part of {key}, and inputs are never written to. "
                "Choose a different output path."
            )
