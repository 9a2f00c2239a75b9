"""Find and load users' code, by `module:name` or by the name of an entry point."""

import ast
import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from molpath_platform.errors import ConfigError, MolPathError, is_disk_full_error
from molpath_platform.files import compute_digest, compute_file_digest
from molpath_platform.paths import CONFIG_NAME

_PLATFORM_PACKAGE = "molpath_platform"
ENCODER_GROUP = "molpath.encoders"
_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
type _FileDigests = dict[Path, str]
_installed_digests: dict[str, str] = {}
"""For each installed top-level package of a plugin, its source digest when it was last loaded."""


class _UncachedLoader(SourceFileLoader):
    """Compile on each import. Bytecode would hide an edit of equal size within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _ProjectImporter:
    """Import the modules of one project at a time, without putting its directory in `sys.path`."""

    def __init__(self) -> None:
        self.directory: Path | None = None
        self.digests_by_name: dict[str, _FileDigests] = {}
        """The top-level modules that can be imported, with the digests of their files."""

    def activate_modules(self, directory: Path, digests_by_name: dict[str, _FileDigests]) -> None:
        """Make modules importable. Unload all earlier ones if the project or a file differs."""
        is_edited = any(
            digests_by_name.get(name, digests) != digests or not all(map(Path.exists, digests))
            for name, digests in self.digests_by_name.items()
        )
        if is_edited or directory != self.directory:
            # Other plugins of the project may hold references to the edited module.
            _unload_modules(self.digests_by_name)
            self.digests_by_name = {}
            self.directory = directory
        _unload_modules(digests_by_name.keys() - self.digests_by_name.keys())
        self.digests_by_name |= digests_by_name
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find the module `fullname` if it belongs to the project, as a `sys.meta_path` finder."""
        if fullname.partition(".")[0] not in self.digests_by_name:
            return None
        search_path = path or [str(self.directory)]
        spec = PathFinder.find_spec(fullname, search_path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UncachedLoader(fullname, spec.origin)
        elif spec and spec.submodule_search_locations is not None:
            # The path of a namespace package would otherwise be recomputed from `sys.path`.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


_importer = _ProjectImporter()


@dataclass(frozen=True)
class Plugin:
    """A reference to a user's object. It can be sent to a worker, which loads it there."""

    reference: str
    """`module:name`"""
    project_directory: Path | None = None
    """Searched for the module before the installed packages."""

    def load_object(self) -> Any:
        """Import the object. Its modules are imported again if they were edited.

        Raises:
            ConfigError: The module is missing, fails to import or lacks the name.
        """
        try:
            self._prepare_import()
            return pkgutil.resolve_name(self.reference)
        except (Exception, SystemExit) as error:  # A user's module can raise anything.
            location = self._find_error_location(error)
            message = f"Plugin {self.reference} cannot be loaded{location}: {_format_error(error)}"
            if isinstance(error, ModuleNotFoundError | AttributeError) and not location:
                message += " It must be in the project's directory or in an installed package."
            raise ConfigError(message) from error

    def compute_source_digest(self) -> str:
        """Hash the plugin's package and the project modules that it imports. Import nothing."""
        return compute_digest([compute_file_digest(path) for path in self._list_source_paths()])

    @contextmanager
    def locate_errors(self, error_type: type[MolPathError] = MolPathError) -> Iterator[None]:
        """Re-raise an unexpected exception as `error_type`, naming the plugin and its line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, MolPathError) or is_disk_full_error(error):
                raise
            location = self._find_error_location(error)
            message = f"Plugin {self.reference} failed{location}: {_format_error(error)}"
            raise error_type(message) from error

    @property
    def _top_level_name(self) -> str:
        return self.reference.partition(":")[0].partition(".")[0]

    def _find_error_location(self, error: BaseException) -> str:
        """Return ` at FILE, line N` for the plugin's innermost frame in `error`, if it has one."""
        locations: list[tuple[str | None, int | None]] = [
            (frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)
        ]
        if isinstance(error, SyntaxError):
            locations.append((error.filename, error.lineno))
        file_names = set(map(str, self._list_source_paths()))
        for file_name, line_number in reversed(locations):
            if file_name in file_names:
                return f" at {file_name}, line {line_number}"
        return ""

    def _list_source_paths(self) -> list[Path]:
        paths = [path for files in self._find_project_sources().values() for path in files]
        return paths or _list_source_files(_find_installed_spec(self._top_level_name))

    def _find_project_sources(self) -> dict[str, list[Path]]:
        """Return the files of the plugin's top-level module, and of those it imports, by name."""
        if self.project_directory is None:
            return {}
        importlib.invalidate_caches()
        sources: dict[str, list[Path]] = {_PLATFORM_PACKAGE: []}
        pending_names = [self._top_level_name]
        while pending_names:
            name = pending_names.pop()
            if name in sources:
                continue
            spec = PathFinder.find_spec(name, [str(self.project_directory.absolute())])
            # As in Python, a directory without `__init__.py` does not hide an installed package.
            if spec and spec.origin is None and _hides_library(spec):
                spec = None
            sources[name] = _list_source_files(spec)
            for path in sources[name]:
                pending_names += _list_imported_names(path)
        return {name: paths for name, paths in sources.items() if paths}

    def _prepare_import(self) -> None:
        """Make the plugin's modules importable, and unload those that are out of date."""
        sources = self._find_project_sources()
        directory = self.project_directory and self.project_directory.absolute()
        if directory and (sources or (directory / CONFIG_NAME).exists()):
            for name in sources:
                spec = PathFinder.find_spec(name, [str(directory)])
                if spec and _hides_library(spec):
                    raise ImportError(
                        f"the project's {spec.origin} hides the installed module {name}. Rename it"
                    )
            digests_by_name = {
                name: {path: compute_file_digest(path) for path in paths}
                for name, paths in sources.items()
            }
            _importer.activate_modules(directory, digests_by_name)
        if not sources and self._top_level_name != _PLATFORM_PACKAGE:
            digest = self.compute_source_digest()
            if _installed_digests.get(self._top_level_name, digest) != digest:
                _unload_modules([self._top_level_name])
            _installed_digests[self._top_level_name] = digest


def find_plugin(name: str, group: str, project_directory: Path | None) -> Plugin | None:
    """Return the plugin that `name` refers to, without importing it, or None if it is no plugin.

    Args:
        name: `module:name`, or the name of an entry point.
        group: The entry point group, such as `molpath.methods`.
        project_directory: The directory of `molpath.yaml`.
    """
    if _REFERENCE.fullmatch(name):
        return Plugin(name, project_directory)
    reference = list_entry_points(group).get(name)
    return Plugin(reference) if reference else None


@cache
def list_entry_points(group: str) -> dict[str, str]:
    """Return the `module:name` of each installed entry point in `group`, by its name."""
    return {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=group)}


def _format_error(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {message}".rstrip(".: ") + "."


def _unload_modules(top_level_names: Collection[str]) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] in top_level_names:
            del sys.modules[name]


def _find_installed_spec(name: str) -> ModuleSpec | None:
    """Find the top-level module `name` outside the loaded project, without importing it."""
    finders = [finder for finder in sys.meta_path if finder is not _importer]
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)


def _hides_library(project_spec: ModuleSpec) -> bool:
    """Return whether a different installed module has the name of `project_spec`."""
    spec = _find_installed_spec(project_spec.name)
    if spec is None or spec.origin is None:
        return False
    return Path(spec.origin).resolve() != Path(project_spec.origin or "").resolve()


def _list_source_files(spec: ModuleSpec | None) -> list[Path]:
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin)] if spec.has_location and spec.origin else []
    directories = map(Path, spec.submodule_search_locations)
    return sorted(path for directory in directories for path in directory.rglob("[!.]*.py"))


def _list_imported_names(path: Path) -> list[str]:
    """Return the top-level modules that the source file at `path` imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError, ValueError:  # Loading the plugin reports it.
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]
