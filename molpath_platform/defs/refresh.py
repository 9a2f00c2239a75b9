"""The `refresh` job, which the sensor, the schedules and `molpath run` all launch.

A run of assets has one partition, and its steps are fixed when it starts. A change can cross
cohorts, and what it affects is known only as steps finish. So this job has one op, which follows
the planner and reports each step as a materialization.
"""

from collections.abc import Mapping
from typing import Any

import dagster as dg
from pydantic import Field

from molpath_platform.defs.instance import QUIET_RUN_CONFIG
from molpath_platform.defs.names import JOB_NAME, SESSION_RESOURCE, escape_unprintable
from molpath_platform.defs.session import Session
from molpath_platform.engine.execution import select_scheduled_steps
from molpath_platform.engine.notifications import CRASHED_RUN, list_failure_ids
from molpath_platform.engine.steps import Step
from molpath_platform.errors import format_list

OP_NAME = "update_stale_assets"


class RefreshConfig(dg.Config):
    """Select what a run of `refresh` brings up to date."""

    cohort: str | None = Field(
        default=None, description="If set, leave other cohorts' new files to their schedules."
    )
    retry_failures: bool = Field(default=True, description="Whether failed steps run again.")


def build_run_config(config: RefreshConfig) -> dict[str, Any]:
    """Return the run config of a run of `refresh` with `config`."""
    return {"ops": {OP_NAME: {"config": config.model_dump()}}, **QUIET_RUN_CONFIG}


def build_refresh_job(hooks: frozenset[dg.HookDefinition]) -> dg.JobDefinition:
    """Build the job of the code location, with the user's `hooks`."""

    @dg.op(name=OP_NAME, required_resource_keys={SESSION_RESOURCE}, out=dg.Out(dg.Nothing))
    def update_stale_assets(context: dg.OpExecutionContext, config: RefreshConfig) -> None:
        session: Session = getattr(context.resources, SESSION_RESOURCE)
        runner = session.runner
        runner.retries_failures = config.retry_failures
        steps = runner.steps
        if config.cohort is not None:
            plan = runner.make_plan(steps)
            steps = select_scheduled_steps(steps, plan, runner.project.store, config.cohort)
        refresh_steps(context, session, steps)

    return build_job(update_stale_assets, hooks, build_run_config(RefreshConfig()))


def build_job(
    op: dg.OpDefinition, hooks: frozenset[dg.HookDefinition], run_config: dict[str, Any]
) -> dg.JobDefinition:
    """Build a job named `refresh` from its `op`, its `hooks` and its default `run_config`."""
    graph = dg.GraphDefinition(JOB_NAME, node_defs=[op])
    return graph.to_job(
        description="Bring every stale asset up to date, in all cohorts.",
        config=run_config,
        hooks=hooks,
        executor_def=dg.in_process_executor,
    )


def refresh_steps(
    context: dg.OpExecutionContext, session: Session, steps: Mapping[str, Step]
) -> None:
    """Update `steps` in the op of `context`. Raise Failure if a step or a SQL test failed."""
    try:
        session.update_steps(context, steps)
    except Exception:
        session.notify_failures(CRASHED_RUN)
        raise
    except BaseException:
        session.discard_report()
        raise
    session.report_statuses()
    runner = session.runner
    computed_steps = {step_id: runner.steps[step_id] for step_id in runner.materialized}
    failure_ids = [*runner.failures, *list_failure_ids(computed_steps, runner.project.store)]
    if failure_ids:
        messages = {
            step_id: escape_unprintable(failure.message)
            for step_id, failure in runner.failures.items()
        }
        description = f"{format_list(dict.fromkeys(failure_ids))} failed."
        raise dg.Failure(description, messages, allow_retries=False)
