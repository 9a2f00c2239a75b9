"""`molpath export`: write a model, the files of a paper, GeoJSON, tiles or a query's result."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from molpath_platform.api.project import Project
from molpath_platform.cli.common import (
    DIRECTORY,
    FILE,
    group_project_option,
    print_message,
    print_warnings,
    project_option,
)

if TYPE_CHECKING:
    from molpath_platform.api.slide_exports import ExportResult

_directory_argument = click.argument("directory", metavar="DIR", type=DIRECTORY)
_tiling_option = click.option("--tiling", metavar="NAME", help="Which, where there are several.")


def _add_selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--cohort`, `--slide` and `--project` to `command`."""
    cohort_option = click.option(
        "--cohort", "cohorts", multiple=True, metavar="C", help="Only this cohort."
    )
    slide_option = click.option(
        "--slide", "slide_ids", multiple=True, metavar="ID", help="Only this slide."
    )
    return cohort_option(slide_option(project_option(command)))


@click.group("export")
@group_project_option
@click.pass_context
def export_group(context: click.Context, root: Path | None) -> None:
    """Write a model, the files of a paper, GeoJSON, tiles or a query's result."""
    context.obj = root or context.obj


@export_group.command("model")
@click.argument("study")
@_directory_argument
@project_option
def export_model(study: str, directory: Path, root: Path) -> None:
    """A study's model, with its card, as a self-contained directory."""
    model = Project(root).load_model(study)
    print_warnings(model.warnings)
    card_path = model.export(directory)
    print_message(f"Exported version {model.version}. See {card_path}.")


@export_group.command("paper")
@click.argument("study")
@_directory_argument
@click.option("--with-ids", is_flag=True, help="Include tables and figures that name patients.")
@project_option
def export_paper(study: str, directory: Path, with_ids: bool, root: Path) -> None:
    """A study's figures, tables, methods and checklist, for a manuscript."""
    result = Project(root).export_paper(study, directory, with_ids=with_ids)
    print_warnings(result.warnings)
    note = " The data is simulated." if result.is_simulated else ""
    print_message(f"Wrote {len(result.files):,} files. See {directory / 'README.md'}.{note}")


@export_group.command("scores")
@click.argument("study")
@_directory_argument
@_add_selection_options
def export_scores(root: Path, **arguments: Any) -> None:
    """A study's tile scores, as GeoJSON."""
    _print_result(Project(root).export_scores(**arguments), "tiles")


@export_group.command("tissue")
@_directory_argument
@_add_selection_options
def export_tissue(root: Path, **arguments: Any) -> None:
    """Outlines of the tissue, as GeoJSON."""
    _print_result(Project(root).export_tissue(**arguments), "outlines")


@export_group.command("nuclei")
@_tiling_option
@click.option("--all-features", is_flag=True, help="Attach every feature, not just the 15.")
@_directory_argument
@_add_selection_options
def export_nuclei(root: Path, **arguments: Any) -> None:
    """Outlines of the nuclei in the measured tiles, as GeoJSON."""
    _print_result(Project(root).export_nuclei(**arguments), "nuclei")


@export_group.command("tiles")
@_tiling_option
@click.option("--max-per-slide", type=click.IntRange(1), metavar="N", help="An even sample.")
@_directory_argument
@_add_selection_options
def export_tiles(root: Path, **arguments: Any) -> None:
    """The kept tiles, normalised, as PNG."""
    _print_result(Project(root).export_tiles(**arguments), "tiles")


@export_group.command("query")
@click.argument("sql")
@click.argument("file", type=FILE)
@project_option
def export_query(sql: str, file: Path, root: Path) -> None:
    """A query's result, as FILE.csv or FILE.parquet."""
    for warning in Project(root).export_query(sql, file):
        print_message(warning)
    print_message(f"Wrote {file}.")


def _print_result(result: ExportResult, noun: str) -> None:
    print_warnings(result.warnings)
    note = " The data is simulated." if result.is_simulated else ""
    print_message(f"Wrote {result.item_count:,} {noun} to {result.directory}.{note}")
