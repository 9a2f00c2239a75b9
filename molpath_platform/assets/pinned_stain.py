"""Give a study the white balance setting that its stored model was trained with."""

from pathlib import Path

from molpath_platform.config.schema import Config
from molpath_platform.errors import MolPathError
from molpath_platform.methods.registry import METHODS, parse_options
from molpath_platform.studies.model_store import load_model


def apply_pinned_stain(config: Config, models_directory: Path) -> Config:
    """Return `config` with the `tiles.white_balance` of the model versions that it names.

    Args:
        config: The project's config. A study's own `tiles.white_balance` takes precedence.
        models_directory: The store's directory of model versions.
    """
    studies = dict(config.studies)
    for name, study in config.studies.items():
        version = study.model or METHODS[study.method].get_base_model_version(parse_options(study))
        if not version or "white_balance" in study.tiles.model_fields_set:
            continue
        try:
            signature = load_model(models_directory / name / version).contract
        except MolPathError, OSError:
            continue  # The study's model step reports a missing or damaged version.
        studies[name] = study.model_copy(update={"tiles": study.tiles.match_signature(signature)})
    return config.model_copy(update={"studies": studies})
