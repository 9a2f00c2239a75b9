"""Execute `molpath run` as an in-process run of `refresh`, so that the UI shows it."""

from collections.abc import Mapping

import dagster as dg

from molpath_platform.defs.instance import (
    QUIET_RUN_CONFIG,
    build_lock_tags,
    delete_damaged_run_log,
    get_instance_directory,
    open_instance,
)
from molpath_platform.defs.names import WAREHOUSE_RESOURCE
from molpath_platform.defs.refresh import OP_NAME, build_job, refresh_steps
from molpath_platform.defs.resources import WarehouseResource
from molpath_platform.defs.session import Session
from molpath_platform.defs.user_code import ProjectCode, load_project_code
from molpath_platform.engine.runner import Runner
from molpath_platform.engine.steps import Step
from molpath_platform.errors import MolPathError, is_disk_full_error
from molpath_platform.interrupts import raise_if_interrupted


def launch_refresh(runner: Runner, steps: Mapping[str, Step]) -> None:
    """Execute the stale ones among `steps` with `runner`, which holds the failures afterwards.

    This adds warning filters, so call it within `warnings.catch_warnings`.
    """
    root = runner.project.root
    code = load_project_code(runner.project, dict(runner.steps))
    while True:
        try:
            _execute_job(code, runner, steps)
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        except MolPathError:
            raise
        except Exception as error:
            raise_if_interrupted()
            if is_disk_full_error(error):
                raise
            if not delete_damaged_run_log(root):
                raise MolPathError(
                    f"Dagster could not record the run: {str(error).strip()} Its run log in "
                    f"{get_instance_directory(root)} holds no results. If that is damaged, delete "
                    "it and run again."
                ) from error
        else:
            raise_if_interrupted()
            return


def _execute_job(code: ProjectCode, runner: Runner, steps: Mapping[str, Step]) -> None:
    root = runner.project.root
    errors: list[BaseException] = []

    @dg.op(name=OP_NAME, out=dg.Out(dg.Nothing))
    def update_stale_assets(context: dg.OpExecutionContext) -> None:
        try:
            session = Session(context.instance, context.run, code, runner)
            session.start_writing([])
            refresh_steps(context, session, steps)
        except BaseException as error:
            errors.append(error)
            raise

    resources = {
        WAREHOUSE_RESOURCE: WarehouseResource(project_directory=str(root)),
        **(code.user_definitions.resources or {}),
    }
    with open_instance(root, captures_output=False) as instance:
        # With `raise_on_error`, Dagster would not call the failure hooks.
        result = build_job(update_stale_assets, code.hooks, QUIET_RUN_CONFIG).execute_in_process(
            instance=instance,
            resources=resources,
            tags=build_lock_tags(root) | {"molpath/launched_by": "molpath run"},
            raise_on_error=False,
        )
    if errors and not isinstance(errors[0], dg.Failure):
        raise errors[0]
    if not errors and not result.success:
        failures = (
            getattr(event.event_specific_data, "error", None) for event in result.all_events
        )
        error = next(filter(None, failures), None)
        raise RuntimeError((error.cause or error).message if error else "It ended prematurely.")
