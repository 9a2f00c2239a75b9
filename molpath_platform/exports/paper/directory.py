"""Write an export's files without changing any file that the user created or edited."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from molpath_platform.errors import ConfigError, format_list
from molpath_platform.files import compute_file_digest, write_bytes, write_json

INDEX_NAME = ".molpath_paper.json"


def write_export_directory(directory: Path, content_by_name: Mapping[str, bytes]) -> None:
    """Write files, and delete those of an earlier export that are unchanged and no longer needed.

    Args:
        directory: The destination, which may hold other files.
        content_by_name: The content of each file, by its path relative to `directory`.

    Raises:
        ConfigError: A file would replace one that is not an earlier export's unchanged output.
            Nothing is written then.
    """
    own_names = _list_unchanged_files(directory)
    conflicts = {
        conflict
        for name, content in content_by_name.items()
        if name not in own_names and (conflict := _find_conflict(directory, name, content))
    }
    if conflicts:
        raise ConfigError(
            f"The export would replace {format_list(sorted(map(str, conflicts)), 3)}, which an "
            "earlier export did not write, or which was edited since. Choose another directory, or "
            "move that away."
        )
    for name in own_names - content_by_name.keys():
        (directory / name).unlink()
    for name, content in content_by_name.items():
        write_bytes(directory / name, content)
    digests = {name: compute_file_digest(directory / name) for name in content_by_name}
    write_json(directory / INDEX_NAME, digests)


def _list_unchanged_files(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that are as an earlier export wrote them."""
    digests = {}
    with suppress(OSError, ValueError, TypeError):
        digests = dict(json.loads((directory / INDEX_NAME).read_bytes()))
    root = directory.resolve()
    return {
        name
        for name, digest in digests.items()
        if (path := root / name).is_file()
        and path.resolve() == path
        and path.is_relative_to(root)
        and compute_file_digest(path) == digest
    }


def _find_conflict(directory: Path, name: str, content: bytes) -> Path | None:
    """Return the existing path that prevents writing `content` to the file `name`, if any."""
    path = directory / name
    if directory.is_file():
        return directory
    if path.parent != directory and (path.parent.is_symlink() or path.parent.is_file()):
        return path.parent
    if path.is_symlink() or path.is_dir() or (path.exists() and path.read_bytes() != content):
        return path
    return None
