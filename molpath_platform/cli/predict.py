"""`molpath predict`: score slides with a study's model or an exported one."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from molpath_platform.api.project import Project
from molpath_platform.cli.common import (
    DIRECTORY,
    exit_with_status,
    print_message,
    print_warnings,
    project_option,
)
from molpath_platform.cli.predict_output import print_prediction
from molpath_platform.errors import ConfigError
from molpath_platform.paths import CONFIG_NAME

if TYPE_CHECKING:
    from molpath_platform.api.model import Model


@click.command("predict")
@click.argument("model_name", metavar="STUDY_OR_MODEL_DIR")
@click.argument("slides", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@project_option
@click.option(
    "--json", "as_json", is_flag=True, help="Print a list of objects, one per slide and target."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, min_open=True),
    metavar="SE",
    help="Read a sample of tiles, until the score's standard error is this small.",
)
@click.option(
    "--heat-map",
    "heat_map_directory",
    type=DIRECTORY,
    metavar="DIR",
    help="Write each slide's heat map here.",
)
@click.option("--mpp", type=click.FloatRange(0.05, 32), help="Override the slides' µm/px.")
@click.option("--preparation", type=click.Choice(["ffpe", "frozen"]))
@click.option(
    "--subtype", metavar="VALUE", help="The known receptor subtype, for a method that takes one."
)
@click.option("--method", metavar="NAME", help="Allow an exported model to import this plugin.")
@click.option("--encoder", metavar="NAME", help="Allow an exported model to import this plugin.")
def predict_command(
    model_name: str,
    slides: tuple[Path, ...],
    root: Path,
    as_json: bool,
    subtype: str | None,
    method: str | None,
    encoder: str | None,
    **options: Any,
) -> None:
    """Score slides outside any cohort. A directory stands for the slides in it."""
    import json

    model = resolve_model(root, model_name, method, encoder)
    print_warnings(model.warnings)
    result = model.predict(slides, patient_values={"subtype": subtype}, **options)
    print_warnings([warning for warning in result.warnings if warning not in model.warnings])
    if any(row.simulated for row in result):
        print_message("The model was trained on simulated data.")
    if as_json:
        print(json.dumps([row.to_dict() for row in result], default=str))
    else:
        for row in result:
            if not (row.variant and row.is_part):
                print_prediction(row)
    exit_with_status(1 if all(row.reason for row in result) else 0)


def resolve_model(
    root: Path, model_name: str, method: str | None = None, encoder: str | None = None
) -> Model:
    """Load the model that a command-line argument names.

    Args:
        root: The project directory, which need not have a config.
        model_name: A study of that project, or the directory of an export.
        method: The value of `--method`.
        encoder: The value of `--encoder`.
    """
    from molpath_platform.api.model import load_model
    from molpath_platform.config.manifest import MANIFEST_NAME

    is_path = "/" in model_name or (Path(model_name) / MANIFEST_NAME).exists()
    if not is_path and (root / CONFIG_NAME).exists():
        if method or encoder:
            raise ConfigError(
                f"--method and --encoder are for an exported model. Study {model_name} uses "
                f"those that {CONFIG_NAME} names."
            )
        return Project(root).load_model(model_name)
    if not is_path and not Path(model_name).is_dir():
        raise ConfigError(
            f"{model_name} is not a directory, and {root} has no {CONFIG_NAME}. Pass --project."
        )
    return load_model(model_name, method=method, encoder=encoder, project_directory=root)
