"""The code location: a project's assets, with the sensors and schedules that keep them current."""

from pathlib import Path

import dagster as dg

from molpath_platform.assets.project import load_project
from molpath_platform.config.notifications import Notifications
from molpath_platform.defs.assets import build_inputs_spec
from molpath_platform.defs.automation import build_ingestion_schedule, build_refresh_sensor
from molpath_platform.defs.monitor import Monitor, compute_definitions_digest
from molpath_platform.defs.refresh import build_refresh_job
from molpath_platform.defs.session import build_resources, build_session_provider
from molpath_platform.defs.user_code import ignore_dagster_warnings, load_project_code
from molpath_platform.errors import MolPathError


def build_definitions(root: Path) -> dg.Definitions:
    """Build the Dagster definitions of the project at `root`.

    If its config is invalid, there are only the sensors, which report that and await a fix.
    """
    ignore_dagster_warnings()
    try:
        code = load_project_code(load_project(root))
    except MolPathError:
        resources = build_resources(root, build_session_provider(root, {}))
        return dg.Definitions.merge(
            dg.Definitions(assets=[build_inputs_spec({})], resources=resources),
            _build_automation(Monitor(root, None, {}, Notifications()), {}, frozenset()),
        )
    config = code.project.config
    digest = compute_definitions_digest(code.project, code.steps)
    return dg.Definitions.merge(
        code.build_definitions(build_resources(root, build_session_provider(root, code.steps))),
        _build_automation(
            Monitor(root, digest, code.steps, config.notifications),
            {name: cohort.schedule for name, cohort in config.cohorts.items()},
            code.hooks,
        ),
    )


def _build_automation(
    monitor: Monitor, cron_by_cohort: dict[str, str], hooks: frozenset[dg.HookDefinition]
) -> dg.Definitions:
    job = build_refresh_job(hooks)
    return dg.Definitions(
        asset_checks=[monitor.build_config_check()],
        jobs=[job],
        sensors=[build_refresh_sensor(monitor.root, job), monitor.build_sensor()],
        schedules=[
            build_ingestion_schedule(monitor.root, cohort, cron, job)
            for cohort, cron in cron_by_cohort.items()
        ],
        # Steps parallelize their slides, and starting a process per step takes seconds.
        executor=dg.in_process_executor,
    )
