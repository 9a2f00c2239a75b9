"""The `molpath` command group and its entry point.

A command imports its implementation when it is called, so that `--help` starts quickly.
"""

import os
import sys
from pathlib import Path

import click

from molpath_platform.api.parameters import ParameterError
from molpath_platform.cli.check import check_command
from molpath_platform.cli.common import group_project_option, print_message
from molpath_platform.cli.demo import demo_command
from molpath_platform.cli.export import export_group
from molpath_platform.cli.forget import forget_command
from molpath_platform.cli.init import init_command
from molpath_platform.cli.predict import predict_command
from molpath_platform.cli.prune import prune_command
from molpath_platform.cli.query import sql_command
from molpath_platform.cli.run import run_command
from molpath_platform.cli.tune_nuclei import tune_nuclei_command
from molpath_platform.cli.ui import ui_command
from molpath_platform.cli.view import view_command
from molpath_platform.errors import MolPathError, is_disk_full_error
from molpath_platform.interrupts import (
    INTERRUPTED_MESSAGE,
    get_received_signal,
    install_interrupt_handlers,
)
from molpath_platform.startup import configure_gc

_FLAG_BY_PARAMETER = {
    "studies": "--study",
    "cohorts": "--cohort",
    "slide_ids": "--slide",
    "tiling": "--tiling",
    "tolerance": "--tolerance",
    "mpp": "--mpp",
    "heat_map_directory": "--heat-map",
    "patient_values": "--subtype",
    "method": "--method",
    "encoder": "--encoder",
    "study": "STUDY",
    "paths": "SLIDES",
    "path": "FILE",
}


@click.group(
    commands=[
        check_command,
        demo_command,
        export_group,
        forget_command,
        init_command,
        predict_command,
        prune_command,
        run_command,
        sql_command,
        tune_nuclei_command,
        ui_command,
        view_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@group_project_option
@click.version_option(package_name="molpath-platform")
@click.pass_context
def molpath(context: click.Context, root: Path | None) -> None:
    """From H&E slides and a patient table to validated predictions and survival, in SQL."""
    context.obj = root


def main() -> None:
    """Configure the process, run the command, and print user errors without a traceback."""
    install_interrupt_handlers()
    configure_gc()
    if sys.argv[1:] not in (["--help"], ["-h"]):  # Importing logging would slow the help by 15%.
        from molpath_platform.engine.progress import configure_console_logging

        configure_console_logging()
    # Pydantic would otherwise search every installed package for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        _invoke_command()
    except MolPathError as error:
        print_message(f"Error: {_format_error(error)}")
        sys.exit(error.exit_status)
    except Exception as error:
        if is_disk_full_error(error):
            sys.exit(
                "Error: the project's disk is full or read-only. Nothing is lost: free space, "
                "and run again."
            )
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"Error: {error.filename}: {error.strerror}.")
        raise


def _invoke_command() -> None:
    try:
        sys.exit(molpath(prog_name="molpath", standalone_mode=False))
    except SystemExit:
        raise
    except BaseException as error:
        if signal_number := get_received_signal():
            print_message(INTERRUPTED_MESSAGE)
            sys.exit(128 + signal_number)
        if isinstance(error, click.ClickException):
            error.show()
            sys.exit(error.exit_code)
        raise


def _format_error(error: MolPathError) -> str:
    if isinstance(error, ParameterError):
        return f"{_FLAG_BY_PARAMETER.get(error.parameter, error.parameter)}: {error.problem}"
    return str(error)
