"""Detect damage to stored files: checksums inside JSON, and digests of everything else."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from molpath_platform.errors import DamagedFileError
from molpath_platform.files import DIGEST_CHARS, compute_file_digest, write_bytes
from molpath_platform.paths import STATE_NAME

_CHECKSUM_KEY = "checksum"


def write_checked_json(path: Path, value: dict[str, Any]) -> None:
    """Write `value` to `path` atomically, with a checksum as its last key."""
    body = json.dumps(value).encode().removesuffix(b"}") + (b", " if value else b"")
    write_bytes(path, body + _format_trailer(body))


def read_checked_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if there is no such file.

    Files of release 0.1.0 have no checksum, and are accepted if they parse.

    Raises:
        DamagedFileError: The file is not a JSON object, or does not match its checksum.
    """
    try:
        content = path.read_bytes()
        value = json.loads(content)
    except FileNotFoundError:
        return None
    except ValueError:
        raise DamagedFileError(path) from None
    if not isinstance(value, dict):
        raise DamagedFileError(path)
    if value.pop(_CHECKSUM_KEY, None) is not None:
        body = content[: -len(_format_trailer(b""))]
        if content != body + _format_trailer(body):
            raise DamagedFileError(path)
    return value


def read_rebuildable_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or damaged."""
    try:
        return read_checked_json(path) or {}
    except DamagedFileError:
        return {}


def _format_trailer(body: bytes) -> bytes:
    return f'"{_CHECKSUM_KEY}": "{hashlib.sha256(body).hexdigest()[:DIGEST_CHARS]}"}}'.encode()


def get_stamp(path: Path | str) -> list[int]:
    """Return the size, mtime and ctime of `path`, or an empty list if it cannot be examined."""
    try:
        status = os.stat(path)  # noqa: PTH116  Callers with many files pass strings, for speed.
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def try_file_digest(path: Path) -> str | None:
    """Return the digest of `path`, or None if it cannot be read."""
    try:
        return compute_file_digest(path)
    except OSError:
        return None


class DigestCache:
    """Cache the digests of stored files. A file is hashed again only after it is modified."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._path = root / STATE_NAME / "digests.json"
        self._entries = read_rebuildable_json(self._path)
        self._is_modified = False

    def get_digest(self, path: Path | str) -> str | None:
        """Return the digest of `path`, absolute or in the project, or None if it is unreadable."""
        key = str(path).removeprefix(self._root + os.sep)
        stamp = self._get_stamp(key)
        if not stamp:
            return None
        entry = self._entries.get(key)
        if entry is None or entry[0] != stamp:
            digest = try_file_digest(Path(self._root, key))
            if digest is None:
                return None
            entry = self._entries[key] = [stamp, digest]
            self._is_modified = True
        return entry[1]

    def add_digest(self, path: Path, digest: str) -> None:
        """Cache the `digest` that the writer of `path` has just computed."""
        key = str(path).removeprefix(self._root + os.sep)
        self._entries[key] = [self._get_stamp(key), digest]
        self._is_modified = True

    def is_table_intact(self, file: Path | str) -> bool:
        """Return whether `file`, which is named by its digest, still has that content."""
        return self.get_digest(file) == Path(file).stem

    def save_digests(self) -> None:
        """Write new digests to disk. An OSError is ignored, as they can be recomputed."""
        if self._is_modified:
            self._entries = {
                key: entry for key, entry in self._entries.items() if self._get_stamp(key)
            }
            with suppress(OSError):
                write_checked_json(self._path, self._entries)
            self._is_modified = False

    def _get_stamp(self, key: str) -> list[int]:
        return get_stamp(os.path.join(self._root, key))  # noqa: PTH118
