"""The registry of methods, keyed by the value of a study's `method`."""

import copy
import inspect
import reprlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Tiles
from molpath_platform.errors import ConfigError, format_suggestion
from molpath_platform.methods.attention_mil import AttentionMil
from molpath_platform.methods.base import Method
from molpath_platform.methods.gated_cnn import GatedCnn
from molpath_platform.methods.linear_probe import LinearProbe
from molpath_platform.methods.morphometric_subtypes.method import MorphometricSubtypes
from molpath_platform.methods.multiscale_svm.method import MultiscaleSvm
from molpath_platform.methods.response_cascade.method import ResponseCascade
from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.methods.transformer_mil import TransformerMil
from molpath_platform.plugins import Plugin, find_plugin, list_entry_points

ENTRY_POINT_GROUP = "molpath.methods"
METHODS: dict[str, Method] = {
    "linear_probe": LinearProbe(),
    "attention_mil": AttentionMil(),
    "transformer_mil": TransformerMil(),
    "transfer_cnn": TransferCnn(),
    "multiscale_svm": MultiscaleSvm(),
    "gated_cnn": GatedCnn(),
    "morphometric_subtypes": MorphometricSubtypes(),
    "response_cascade": ResponseCascade(),
}
"""The built-in methods, and the plugins that `load_method` has loaded. A lookup imports nothing."""


class _LoadedPlugin(NamedTuple):
    plugin: Plugin
    source_digest: str


_loaded_plugins: dict[str, _LoadedPlugin] = {}


def load_method(name: str, project_directory: Path | None) -> Method:
    """Return the method `name`. A plugin is imported, or reloaded if edited, and put in METHODS.

    Args:
        name: A built-in method, `module:name`, or an entry point in ENTRY_POINT_GROUP. It must come
            from the user, never from an exported model.
        project_directory: The directory to search for the module before the installed packages.

    Raises:
        ConfigError: There is no such method, it fails to import, or it is not a `Method`.
    """
    if is_builtin_method(name):
        return METHODS[name]
    METHODS.pop(name, None)
    plugin = find_plugin(name, ENTRY_POINT_GROUP, project_directory)
    if plugin is None:
        valid_names = [*filter(is_builtin_method, METHODS), *list_entry_points(ENTRY_POINT_GROUP)]
        raise ConfigError(f"no method {name!r}. {format_suggestion(name, valid_names)}")
    # Hashed before the import, so that an edit in between leaves the results stale.
    source_digest = plugin.compute_source_digest()
    method = _instantiate_plugin(plugin)
    _loaded_plugins[name] = _LoadedPlugin(plugin, source_digest)
    METHODS[name] = method
    return method


def is_builtin_method(name: str) -> bool:
    """Return whether `name` is a registered method that is not a plugin."""
    return name in METHODS and name not in _loaded_plugins


def get_plugin_versions(name: str) -> dict[str, str]:
    """Return the source digest of the loaded method `name` by a label, or nothing if built in."""
    if name not in _loaded_plugins:
        return {}
    return {f"the code of {name}": _loaded_plugins[name].source_digest}


def locate_method_errors(name: str) -> AbstractContextManager[None]:
    """Return `Plugin.locate_errors` for the method `name`, or a no-op if it is built in."""
    if name not in _loaded_plugins:
        return nullcontext()
    return _loaded_plugins[name].plugin.locate_errors()


def format_unnamed_plugin_error(model: object, name: str) -> str:
    """Format the refusal of `model`, whose method `name` is neither built in nor in the config."""
    return (
        f"{model} uses the method {name}, which is not built in, and a model cannot import code. "
        f'If you trust this plugin, install it and add `method: "{name}"` to the study, or pass '
        f"`--method {name}` to `molpath predict`. If a newer MolPath wrote the model, upgrade."
    )


def _instantiate_plugin(plugin: Plugin) -> Method:
    """Return a new instance of the plugin's method, whose errors name the plugin's line."""
    value = plugin.load_object()
    if not isinstance(value, Method) and not (
        isinstance(value, type) and issubclass(value, Method)
    ):
        raise ConfigError(
            f"Plugin {plugin.reference} must be a subclass or an instance of Method, not "
            f"{reprlib.repr(value)}."
        )
    with plugin.locate_errors(ConfigError):
        method = value() if isinstance(value, type) else copy.copy(value)
    for hook_name, hook in vars(Method).items():
        if inspect.isfunction(hook) and not hook_name.startswith("_"):
            vars(method)[hook_name] = _wrap_hook(plugin, getattr(method, hook_name))
    return method


def _wrap_hook(plugin: Plugin, hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(hook)
    def call_hook(*arguments: Any, **keywords: Any) -> Any:
        with plugin.locate_errors():
            result = hook(*arguments, **keywords)
            # A generator would run the plugin's code after this block has ended.
            return list(result) if inspect.isgenerator(result) else result

    return call_hook


def parse_options(study: Study) -> Any:
    """Validate `study.options` and return them as an instance of the method's `Options`."""
    return METHODS[study.method].Options.model_validate(study.options)


def resolve_study_tiles(config: Config, study: Study) -> Tiles:
    """Merge the tile settings of `study`, its method and `config`, in that order of precedence."""
    method = METHODS[study.method]
    method_tiles = config.nuclei.resolved_tiles if "nuclei" in method.inputs else method.tiles
    tiles = study.tiles.merge_with_defaults(method_tiles.merge_with_defaults(config.tiles))
    return tiles.model_copy(update={"gates": study.gates or tiles.gates})


def resolve_study(config: Config, study: Study) -> Study:
    """Return `study` with the result of `resolve_study_tiles` as its `tiles` and `gates`."""
    tiles = resolve_study_tiles(config, study)
    return study.model_copy(update={"tiles": tiles, "gates": tiles.gates})


def apply_method_defaults(config: Config) -> Config:
    """Return `config` with each method's `study_defaults` for the keys that its studies omit."""
    studies = {}
    for name, study in config.studies.items():
        defaults = {
            key: value
            for key, value in METHODS[study.method].study_defaults.items()
            if key not in study.model_fields_set
        }
        studies[name] = study.model_copy(update=defaults)
    return config.model_copy(update={"studies": studies})


def resolve_study_name(config: Config, by: str) -> str | None:
    """Return the name of the study that a grouping variable refers to.

    Args:
        config: The project's config.
        by: A study (`pam50`), one of its patient tables that has a `group_name` column
            (`pam50.heterogeneity`), or any other name, for which the result is None.
    """
    study_name, _, table_name = by.partition(".")
    if study_name not in config.studies:
        return None
    method = METHODS.get(config.studies[study_name].method)
    if method is None:
        return None
    if not table_name:
        return study_name
    table = method.patient_tables.get(table_name)
    return study_name if table and "group_name" in table.schema else None
