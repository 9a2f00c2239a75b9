"""`molpath run`: materialize the stale steps, or list them."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from molpath_platform.api.project import Project
from molpath_platform.cli.common import exit_with_status, print_message, project_option
from molpath_platform.errors import format_list

if TYPE_CHECKING:
    from molpath_platform.api.estimation.run_estimate import RunEstimate
    from molpath_platform.api.run import RunResult

_JSON_KEYS = ("materialized", "failed", "slides_processed", "models_trained")


@click.command("run")
@project_option
@click.option(
    "--study", "studies", multiple=True, metavar="S", help="Only this study and what it needs."
)
@click.option(
    "--cohort", "cohorts", multiple=True, metavar="C", help="Only this cohort and what it needs."
)
@click.option("--dry-run", is_flag=True, help="Say what is stale and why, and change nothing.")
@click.option(
    "--estimate",
    is_flag=True,
    help="Time a sample, say how many tiles, hours and GB a run needs, and change nothing.",
)
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Confirm that many slides or labels were removed on purpose.",
)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON.")
def run_command(
    root: Path,
    studies: tuple[str, ...],
    cohorts: tuple[str, ...],
    dry_run: bool,
    estimate: bool,
    accept_loss: bool,
    as_json: bool,
) -> None:
    """Bring what is stale up to date."""
    import json
    from dataclasses import asdict

    result = Project(root).run(
        studies, cohorts, dry_run=dry_run, estimate=estimate, accept_loss=accept_loss
    )
    if result.estimate:
        _print_estimate(result, result.estimate)
    elif dry_run:
        _print_plan(result)
    else:
        print_run_summary(result)
    if as_json:
        summary = {key: getattr(result, key) for key in _JSON_KEYS}
        if result.estimate:
            summary["estimate"] = asdict(result.estimate)
        print(json.dumps(summary))
    exit_with_status(result.exit_status)


def print_run_summary(result: RunResult) -> None:
    """Print the warnings, errors and counts of `result` to standard error."""
    for warning in result.warnings:
        print_message(warning)
    for step_id, message in result.errors.items():
        print_message(f"Error in {step_id}: {message}")
    if not result.materialized and not result.failed:
        print_message("Everything is current.")
        return
    print_message(
        f"{_format_count(len(result.materialized), 'asset')} updated, {len(result.failed)} failed; "
        f"{_format_count(result.slides_processed, 'slide')} processed, "
        f"{_format_count(result.models_trained, 'model')} trained."
    )


def _print_plan(result: RunResult) -> None:
    from molpath_platform.engine.freshness import StepState

    if not result.planned_steps:
        print("Everything is current.")
        return
    for step in result.planned_steps:
        counts = {"slide": step.slide_count, "training": step.training_count}
        cost = ", ".join(_format_count(count, noun) for noun, count in counts.items() if count)
        suffix = f" ({cost})" if cost else ""
        print(f"{step.state:8} {step.step_id}: {step.reason}{suffix}")
    model_count = _format_count(result.models_trained, "model")
    # A waiting step is not computed if its parents' outputs turn out to be unchanged.
    if any(
        step.training_count and step.state == StepState.WAITING for step in result.planned_steps
    ):
        model_count = f"at most {model_count}"
    slide_count = _format_count(result.slides_processed, "slide")
    print(f"A run would process {slide_count} and train {model_count}.")


def _print_estimate(result: RunResult, estimate: RunEstimate) -> None:
    for step_id, message in result.errors.items():
        print_message(f"Error in {step_id}: {message}")
    if not estimate.stages:
        print("Nothing can run." if result.errors else "Everything is current.")
        return
    print(f"{'Slides':>7} {'Tiles':>12} {'Time':>10} {'Disk':>10}  Steps")
    for stage in estimate.stages:
        slides, tiles = (
            f"{count:,}" if count else "" for count in (stage.slide_count, stage.tile_count)
        )
        print(
            f"{slides:>7} {tiles:>12} {_format_hours(stage.hours):>10} "
            f"{_format_bytes(stage.disk_bytes):>10}  {format_list(stage.step_ids, 3)}"
        )
    print(
        f"A run would process {_format_count(result.slides_processed, 'slide')} with about "
        f"{_format_count(estimate.tile_count, 'tile')}, and train "
        f"{_format_count(result.models_trained, 'model')}. It would take about "
        f"{_format_hours(estimate.hours)} and {_format_bytes(estimate.disk_bytes)} of disk."
    )
    if _format_hours(estimate.max_hours) != _format_hours(estimate.hours):
        print(f"If no network stops early, it takes {_format_hours(estimate.max_hours)}.")
    if estimate.disk_bytes > estimate.free_disk_bytes:
        print(f"The project's disk has only {_format_bytes(estimate.free_disk_bytes)} free.")
    for note in estimate.notes:
        print(note)


def _format_hours(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    minutes = 60 * hours
    return f"{minutes:.0f} min" if minutes >= 2 else f"{60 * minutes:.0f} s"


def _format_bytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
