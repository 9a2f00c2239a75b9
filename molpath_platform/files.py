"""Digests, file name sanitization and atomic writes."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DIGEST_CHARS = 24
PARTIAL_SUFFIX = ".partial"


def compute_digest(*parts: object) -> str:
    """Hash the JSON serialization of `parts`. The order of mapping keys affects the result."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:DIGEST_CHARS]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, truncated to DIGEST_CHARS hex digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_CHARS]


def sanitize_file_name(text: str) -> str:
    """Replace the characters of `text` that are unsafe in a file name with underscores."""
    return re.sub(r"[^\w.-]+", "_", text).strip("_")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_arrays(path: Path, **arrays: Any) -> None:
    """Write `arrays` to `path` atomically, as a compressed npz file."""
    import numpy as np

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_exactly(descriptor: int, buffer: memoryview, offset: int) -> None:
    """Fill the C-contiguous `buffer` from byte `offset` of a file. Threads may share `descriptor`.

    Raises:
        EOFError: The file is too short.
    """
    remaining = buffer.cast("B")
    while remaining:
        byte_count = os.preadv(descriptor, [remaining], offset)
        if not byte_count:
            raise EOFError(f"The file ends at byte {offset:,}, {len(remaining):,} bytes early.")
        remaining = remaining[byte_count:]
        offset += byte_count


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_bytes(path, json.dumps(value).encode())
