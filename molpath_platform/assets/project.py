"""Load a project: its config, the methods that it names, and its store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from molpath_platform.assets.encoder_defaults import apply_encoder_defaults, check_encoder_presets
from molpath_platform.assets.pinned_gates import apply_pinned_gates
from molpath_platform.assets.pinned_stain import apply_pinned_stain
from molpath_platform.config.checks import check_config
from molpath_platform.config.loading import build_config_error, read_config
from molpath_platform.config.schema import Config
from molpath_platform.engine.fingerprints import Fingerprints
from molpath_platform.engine.project import Project
from molpath_platform.engine.store import Store
from molpath_platform.methods.base import Method
from molpath_platform.methods.checks import check_method_settings, load_study_methods
from molpath_platform.methods.registry import METHODS, apply_method_defaults, is_builtin_method
from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS
from molpath_platform.slides.discovery import SlideFiles
from molpath_platform.warehouse.schema import Table
from molpath_platform.warehouse.tables import RESERVED_NAMES, TABLES


@dataclass(frozen=True)
class TemporaryProject(Project):
    """A project that scores the slides in `slide_files`, in place of a directory's listing."""

    slide_files: Sequence[SlideFiles]


def load_project(root: Path) -> Project:
    """Load the project whose `molpath.yaml` is in the directory `root`, and its plugins.

    Raises:
        ConfigError: The config is invalid. The message lists all problems.
    """
    root = root.resolve()
    config = read_config(root)
    method_by_study, loading_problems = load_study_methods(config, root)
    problems = [
        *check_config(config),
        *loading_problems,
        *check_method_settings(config, method_by_study),
        *check_encoder_presets(config, root, method_by_study),
        *_check_table_names(config, root, method_by_study),
    ]
    if problems:
        raise build_config_error(root, problems)
    config = apply_method_defaults(config)
    store = Store(root, collect_tables(config))
    config = apply_pinned_stain(config, store.models)
    config = apply_pinned_gates(config, store)
    config = apply_encoder_defaults(config, store)
    return Project(root, config, store, Fingerprints(store.state))


def create_temporary_project(
    root: Path, config: Config, slide_files: Sequence[SlideFiles]
) -> TemporaryProject:
    """Return a project in the temporary directory `root`, whose cohort is `slide_files`."""
    store = Store(root, collect_tables(config))
    fingerprints = Fingerprints(store.state, records_baselines=False)
    return TemporaryProject(root, config, store, fingerprints, slide_files)


def collect_tables(config: Config) -> dict[str, Table]:
    """Return the tables of the platform, the built-in methods and the plugins in `config`."""
    return _merge_tables(METHODS[study.method] for study in config.studies.values())


def _merge_tables(study_methods: Iterable[Method]) -> dict[str, Table]:
    """Return the declared tables by name. The first declaration of a name takes precedence."""
    tables = dict(TABLES)
    measurements = "".join(f"\n{name} FLOAT {text}" for name, text in NUCLEUS_COLUMNS.items())
    nuclei = tables["nuclei"]
    tables["nuclei"] = replace(nuclei, layout=nuclei.layout + measurements, is_open=False)
    builtin_methods = [method for name, method in METHODS.items() if is_builtin_method(name)]
    for method in (*builtin_methods, *study_methods):
        for name, table in _list_method_tables(method):
            tables.setdefault(name, table)
    return tables


def _list_method_tables(method: Method) -> list[tuple[str, Table]]:
    return [*method.tables.items(), *method.patient_tables.items()]


def _check_table_names(
    config: Config, root: Path, method_by_study: Mapping[str, Method]
) -> Iterator[str]:
    """Yield a message for each table of a plugin that has the name of a different table."""
    tables = _merge_tables(method_by_study.values())
    for study_name, method in method_by_study.items():
        method_name = config.studies[study_name].method
        method_tables = _list_method_tables(method)
        if is_builtin_method(method_name) or not method_tables:
            continue
        from molpath_platform.warehouse.sql_models import load_sql_files

        sql_models, _ = load_sql_files(root)
        unavailable_names = {*TABLES, *RESERVED_NAMES, *sql_models}
        for name, table in method_tables:
            if name in unavailable_names or tables[name] != table:
                yield (
                    f"studies.{study_name}.method: {method_name} declares the table `{name}`, but "
                    "another table or SQL model has that name. Rename the plugin's table."
                )
