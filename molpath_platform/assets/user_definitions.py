"""Steps for the Dagster assets and checks in the project's own `defs/` directory.

Importing that code imports Dagster. So `molpath_platform.defs` writes an index of its definitions
whenever it changes, and the planner reads only the index.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from molpath_platform.assets.plan import WAREHOUSE
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import InputError, MolPathError
from molpath_platform.files import compute_digest
from molpath_platform.integrity import read_rebuildable_json, write_checked_json
from molpath_platform.paths import DEFINITIONS_NAME, STATE_NAME
from molpath_platform.plugins import Plugin

LOADER = DEFINITIONS_NAME
"""The id of the step that fails while the project's definitions cannot be loaded."""
CHECK_KIND = "check"
DEPENDENCIES_SETTING = "dependencies"
_INDEX_FORMAT_VERSION = 1
_LOADER_ASSET = Asset(
    LOADER,
    f"Whether the project's own definitions in `{DEFINITIONS_NAME}/` can be loaded.",
    DEFINITIONS_NAME,
    kinds=("python",),
)


@dataclass(frozen=True)
class UserStepEntry:
    """Describe one partition of a user's asset or check. Fields are stored by name."""

    key: str
    cohort: str | None
    description: str
    group: str
    code_version: str | None
    parent_ids: list[str]
    dependency_keys: list[str]
    """The asset's parents in Dagster's graph, which can include assets that are not steps."""
    is_check: bool = False

    @property
    def id(self) -> str:
        """Return the step id."""
        return format_step_id(self.key, self.cohort)


@dataclass(frozen=True)
class DefinitionIndex:
    """List the steps of the project's definitions, parents first. Fields are stored by name."""

    key: str = ""
    """The result of `compute_index_key` when the definitions were imported."""
    entries: list[UserStepEntry] = field(default_factory=list)
    error: str | None = None
    """Why they could not be loaded. `entries` are then the last that could."""


def list_definition_files(root: Path) -> list[Path]:
    """Return the Python files in `defs/` of the project at `root`, except hidden ones."""
    directory = root / DEFINITIONS_NAME
    return sorted(
        path
        for path in directory.rglob("*.py")
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def compute_source_digest(root: Path) -> str | None:
    """Hash `defs/` in `root` and the project modules that it imports. Return None without any."""
    paths = list_definition_files(root)
    if not paths:
        return None
    names = [str(path.relative_to(root)) for path in paths]
    return compute_digest(names, Plugin(DEFINITIONS_NAME, root).compute_source_digest())


def compute_index_key(root: Path, steps: Mapping[str, Step]) -> str:
    """Hash what the index depends on: the code in `root`, and the built-in ones among `steps`."""
    builtin_ids = [step.id for step in steps.values() if not step.asset.is_user_defined]
    return compute_digest(_INDEX_FORMAT_VERSION, compute_source_digest(root), builtin_ids)


def is_index_outdated(root: Path, steps: Mapping[str, Step]) -> bool:
    """Return whether the definitions in `root` must be imported before `steps` can be trusted."""
    if LOADER not in steps:
        return False
    index = load_index(root)
    return index.error is not None or index.key != compute_index_key(root, steps)


def load_index(root: Path) -> DefinitionIndex:
    """Return the stored index of the project at `root`, or an empty one if it is unusable."""
    stored = read_rebuildable_json(_get_index_path(root))
    try:
        entries = [UserStepEntry(**entry) for entry in stored.pop("entries", ())]
        return DefinitionIndex(entries=entries, **stored)
    except TypeError:
        return DefinitionIndex()


def save_index(root: Path, index: DefinitionIndex) -> None:
    """Store `index` in the project at `root`, unless it is already stored."""
    if index != load_index(root):
        write_checked_json(_get_index_path(root), asdict(index))


def build_user_steps(
    root: Path, builtin_ids: Collection[str], index: DefinitionIndex | None = None
) -> tuple[list[Step], list[Step]]:
    """Build the steps of the project's definitions.

    Args:
        root: The project directory.
        builtin_ids: The ids of the built-in steps, except the warehouse.
        index: The definitions. By default, the stored index.

    Returns:
        The steps that precede the warehouse and those that depend on it, each parents first.
    """
    source_digest = compute_source_digest(root)
    if source_digest is None:
        return [], []
    index = index or load_index(root)
    sources = {f"{DEFINITIONS_NAME}/": source_digest}.copy
    materialize = partial(_materialize_loader, index.error)
    early_steps = [Step(_LOADER_ASSET, None, materialize, {}, {"error": index.error}, sources)]
    late_steps = []
    known_ids = {*builtin_ids, WAREHOUSE}
    late_ids = {WAREHOUSE}
    for entry in index.entries:
        if entry.id in known_ids:
            continue
        parent_ids = [parent for parent in entry.parent_ids if parent in known_ids]
        if index.error:
            parent_ids.append(LOADER)
        step = _build_user_step(entry, parent_ids, source_digest)
        known_ids.add(step.id)
        if late_ids.isdisjoint(parent_ids):
            early_steps.append(step)
        else:
            late_steps.append(step)
            late_ids.add(step.id)
    return early_steps, late_steps


def _build_user_step(entry: UserStepEntry, parent_ids: Sequence[str], source_digest: str) -> Step:
    asset = Asset(
        entry.key,
        entry.description,
        entry.group,
        code_version=entry.code_version or "",
        kinds=(CHECK_KIND,) if entry.is_check else ("python",),
        is_user_defined=True,
    )
    # A declared code version replaces the digest, so that other edits do not recompute the asset.
    sources = {} if entry.code_version else {f"{DEFINITIONS_NAME}/": source_digest}
    return Step(
        asset,
        entry.cohort,
        _reject_execution,
        depend_on_whole(*parent_ids),
        {DEPENDENCIES_SETTING: entry.dependency_keys},
        partial(dict, sources),
    )


def _materialize_loader(error_message: str | None, context: StepContext) -> StepOutput:
    if error_message:
        raise InputError(error_message)
    return StepOutput()


def _reject_execution(context: StepContext) -> StepOutput:
    raise MolPathError(f"{context.step.id} is defined in {DEFINITIONS_NAME}/, and needs Dagster.")


def _get_index_path(root: Path) -> Path:
    return root / STATE_NAME / "definitions.json"
