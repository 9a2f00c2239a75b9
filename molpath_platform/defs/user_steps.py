"""Execute users' assets and checks in Dagster, and convert their results to step outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import dagster as dg
import polars as pl

from molpath_platform.assets.user_definitions import CHECK_KIND
from molpath_platform.defs.event_log import EventLog, get_version
from molpath_platform.defs.instance import QUIET_RUN_CONFIG, build_lock_tags
from molpath_platform.defs.names import build_asset_key
from molpath_platform.defs.user_code import ProjectCode
from molpath_platform.defs.user_index import format_check_key, format_table_name
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import Step, StepOutput, format_step_id
from molpath_platform.errors import MolPathError
from molpath_platform.paths import DEFINITIONS_NAME

_INTERRUPT_CLASS_NAMES = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")


@dataclass
class UserStepExecutor:
    """Execute the user-defined steps of `code`, each as a run in `instance`."""

    code: ProjectCode
    instance: dg.DagsterInstance
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The frames that the IO manager has received, by step id."""
    is_executing: bool = False
    _sibling_outputs: dict[str, StepOutput] = field(default_factory=dict)

    def compute_output(self, resources: Mapping[str, Any], context: StepContext) -> StepOutput:
        """Execute the step of `context` with the built-in `resources`, and return its output.

        Raises:
            MolPathError: The user's code raised an exception, or a blocking check failed.
        """
        step = self.code.steps[context.step.id]
        if output := self._sibling_outputs.pop(step.id, None):
            return output
        key = build_asset_key(step.asset.key)
        definition = self._find_definition(step)
        keys = definition.keys & {key} if definition.can_subset else definition.keys
        check_keys = [
            check for check in definition.check_keys if check.asset_key in keys or not keys
        ]
        result = self._materialize_assets(keys, check_keys, step.cohort, resources)
        checks = {
            evaluation.check_name: None
            if evaluation.passed
            else evaluation.description or "Failed."
            for evaluation in result.get_asset_check_evaluations()
        }
        for sibling_key in keys - {key}:
            sibling = self.code.steps[format_step_id(sibling_key.to_user_string(), step.cohort)]
            self._sibling_outputs[sibling.id] = self.collect_output(sibling)
        return self.collect_output(step, checks)

    def collect_output(self, step: Step, checks: dict[str, str | None] | None = None) -> StepOutput:
        """Return the output of `step`, which Dagster has just executed, with its `checks`."""
        data: dict[str, Any] = {"description": step.asset.description}
        tables = {}
        if step.id in self.frames:
            tables[format_table_name(step.asset.key)] = self.frames.pop(step.id)
        elif CHECK_KIND not in step.asset.kinds:
            # Its value is elsewhere, so only Dagster's version can tell whether it changed.
            data["data_version"] = get_version(EventLog(self.instance).fetch_materialization(step))
        return StepOutput(tables, data, checks=checks or {})

    def _find_definition(self, step: Step) -> dg.AssetsDefinition:
        for definition in self.code.user_assets:
            keys = [key.to_user_string() for key in definition.keys]
            if step.asset.key in (keys or [format_check_key(definition)]):
                return definition
        raise MolPathError(f"{DEFINITIONS_NAME}/ no longer defines {step.asset.key}.")

    def _materialize_assets(
        self,
        keys: Collection[dg.AssetKey],
        check_keys: list[dg.AssetCheckKey],
        cohort: str | None,
        resources: Mapping[str, Any],
    ) -> dg.ExecuteInProcessResult:
        user = self.code.user_definitions
        selection = dg.AssetSelection.assets(*keys).without_checks()
        assets: list[Any] = [*self.code.build_assets(), *(user.assets or ())]
        self.is_executing = True
        try:
            result = dg.materialize(
                [*assets, *(user.asset_checks or ())],
                selection=selection | dg.AssetSelection.checks(*check_keys),
                partition_key=cohort,
                instance=self.instance,
                resources={**resources, **(user.resources or {})},
                run_config=QUIET_RUN_CONFIG,
                tags=build_lock_tags(self.code.project.root),
                raise_on_error=False,
            )
        except dg.DagsterError as error:  # Such as a missing run config.
            raise MolPathError(str(error).strip()) from None
        finally:
            self.is_executing = False
        if not result.success:
            raise MolPathError(self._describe_failure(result))
        return result

    def _describe_failure(self, result: dg.ExecuteInProcessResult) -> str:
        """Return the innermost error of `result`, with its line in the user's code."""
        errors = (getattr(event.event_specific_data, "error", None) for event in result.all_events)
        error = next(filter(None, errors), None)
        if error is None:
            return "Its run ended before its steps did."
        while error.cause:
            error = error.cause
        if error.cls_name in _INTERRUPT_CLASS_NAMES:
            raise dg.DagsterExecutionInterruptedError
        message = error.message.strip().partition(": ")[2] or error.message.strip()
        if error.cls_name == "Failure":
            return message
        directory = str(self.code.project.root / DEFINITIONS_NAME)
        locations = [frame.strip().splitlines()[0] for frame in error.stack if directory in frame]
        return f"{error.cls_name}: {message}" + (f" ({locations[-1]})" if locations else "")
