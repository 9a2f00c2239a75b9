"""`molpath prune`: delete unused cache files."""

from pathlib import Path

import click

from molpath_platform.api.project import Project
from molpath_platform.cli.common import project_option


@click.command("prune")
@project_option
@click.option("--dry-run", is_flag=True, help="Only print how much would be deleted.")
@click.option(
    "--tile-history",
    is_flag=True,
    help="Also drop the tile scores of superseded models. Their slide and patient results stay.",
)
def prune_command(root: Path, dry_run: bool, tile_history: bool) -> None:
    """Delete cached work that nothing current uses. Models and history stay."""
    result = Project(root).prune(dry_run=dry_run, tile_history=tile_history)
    verb = "Would delete" if dry_run else "Deleted"
    print(f"{verb} {result.file_count:,} unused files, {result.size_bytes / 1e6:,.1f} MB.")
    model_count = result.superseded_model_count
    scores = f"the tile scores of {model_count:,} superseded model{'' if model_count == 1 else 's'}"
    size = f"{result.tile_history_bytes / 1e6:,.1f} MB"
    if not model_count:
        print("No superseded model has tile scores, so `--tile-history` frees nothing.")
    elif tile_history:
        print(f"That includes {size} for {scores}.")
    else:
        print(f"`molpath prune --tile-history` would free another {size}: {scores}.")
