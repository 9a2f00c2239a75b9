"""`molpath forget`: remove a withdrawn patient from all stored state."""

from pathlib import Path

import click

from molpath_platform.api.project import Project
from molpath_platform.cli.common import exit_with_status, print_message, project_option
from molpath_platform.cli.run import print_run_summary
from molpath_platform.errors import ConfigError

_MODEL_NOTE = (
    " The models listed above keep weights that were derived from this patient, and so do their "
    "exports. A study that is pinned to one of them still uses it."
)


@click.command("forget")
@click.argument("patient_id", metavar="PATIENT")
@project_option
@click.option("--yes", "is_confirmed", is_flag=True, help="Delete. Without it, only list.")
def forget_command(patient_id: str, root: Path, is_confirmed: bool) -> None:
    """Remove a withdrawn patient from all stored state, history included."""
    project = Project(root)
    # Printed first: after the removal, nothing records which models the patient trained.
    listing = project.forget(patient_id)
    print(f"Patient {patient_id}: {listing.slide_count} slide(s).")
    for study, version in listing.trained_models:
        print(f"Trained model {version} of study {study}.")
    if not is_confirmed:
        raise ConfigError("Nothing was removed. Removal cannot be undone: confirm with --yes.")
    run_result = project.forget(patient_id, confirm=True).run
    assert run_result is not None
    print_run_summary(run_result)
    print_message(
        f"Removed patient {patient_id} from the warehouse, history, caches, reports and run log."
        + (_MODEL_NOTE if listing.trained_models else "")
    )
    exit_with_status(run_result.exit_status)
