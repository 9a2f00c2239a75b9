"""Build the step that names the files in a cohort's `labelled_tiles` that are no examples."""

from collections.abc import Iterator
from pathlib import Path

from molpath_platform.cohorts.labelled_tiles import list_tile_files
from molpath_platform.config.cohorts import Cohort
from molpath_platform.engine.steps import Asset, Step, StepOutput
from molpath_platform.files import compute_digest
from molpath_platform.slides.discovery import walk_directory
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_ASSET = Asset("unused_tiles", "The files in `labelled_tiles` that are no examples.", "cohorts")
_REASON = "An example is a PNG, JPEG or TIFF file in the subdirectory of its class."


def build_unused_tile_steps(cohort_name: str, cohort: Cohort) -> Iterator[Step]:
    """Yield the step if `cohort` has `labelled_tiles`."""
    if root := cohort.labelled_tiles:

        def materialize_unused_tiles(_: object) -> StepOutput:
            names = _list_other_files(root, cohort)
            return StepOutput(unused=[UnusedInputs("file", "labelled_tiles", names, _REASON)])

        yield Step(
            _ASSET,
            cohort_name,
            materialize_unused_tiles,
            sources=lambda: {"other files": compute_digest(_list_other_files(root, cohort))},
            is_quick=True,
        )


def _list_other_files(root: Path, cohort: Cohort) -> list[str]:
    used_paths = {*list_tile_files(root), cohort.slide_table, *cohort.clinical}
    paths = (directory / name for directory, _, names in walk_directory(root) for name in names)
    return [str(path.relative_to(root)) for path in paths if path not in used_paths]
