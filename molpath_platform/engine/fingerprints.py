"""Content fingerprints of input files, recomputed only after a file is modified."""

import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from molpath_platform.files import DIGEST_CHARS, compute_file_digest
from molpath_platform.integrity import get_stamp, read_rebuildable_json, write_checked_json

COPYING = "copying"
UNREADABLE = "unreadable"
_SETTLE_S = 1.5
_UNSAMPLED_MAX_BYTES = 4 << 20
_END_BYTES = 256 << 10
_BLOCK_BYTES = 4096
_BLOCK_COUNT = 64
_SAVE_INTERVAL_S = 5


class _FileEntry(NamedTuple):
    stamp: list[int] | None
    """The size, mtime and ctime at which the file was read."""
    fingerprint: str
    sample: str | None = None
    """Set if the fingerprint covers the whole file: the digest that sampling would have given."""


@dataclass(frozen=True)
class ContentBaseline:
    """Store the full digest of a file whose fingerprint is a sample.

    The first job that processes a slide records it, since that job reads the slide anyway.
    """

    path: Path

    def record_digest(self, slide_path: Path, stamp: list[int]) -> None:
        """Hash `slide_path`, unless that was done before or the file no longer has `stamp`."""
        if not read_rebuildable_json(self.path):
            digest = compute_file_digest(slide_path)
            if get_stamp(slide_path) == stamp:
                write_checked_json(self.path, {"mtime_ns": stamp[1], "digest": digest})


class Fingerprints:
    """Compute the fingerprints of a project's inputs, and cache them in `state_directory`."""

    def __init__(self, state_directory: Path, *, records_baselines: bool = True) -> None:
        """Load the stored fingerprints. A project that sees each slide once needs no baselines."""
        self._records_baselines = records_baselines
        self._path = state_directory / "fingerprints.json"
        self._baseline_directory = state_directory / "baselines"
        self._entries = {
            path: _FileEntry(*entry)
            for path, entry in read_rebuildable_json(self._path).items()
            if isinstance(entry, list)
        }

    def get_fingerprints(self, paths: Iterable[Path], *, sampled: bool = False) -> dict[Path, str]:
        """Return the fingerprint of each of `paths`.

        A file that is still being written keeps its earlier fingerprint, or is COPYING if it has
        none. With `sampled`, a large file that is new to the project is read only in part.
        """
        stamps = {path: get_stamp(path) for path in paths}
        changed_stamps = {
            path: stamp
            for path, stamp in stamps.items()
            if stamp and stamp != self._get_entry(path).stamp
        }
        if changed_stamps:
            latest_change_s = max(stamp[-1] for stamp in changed_stamps.values()) / 1e9
            time.sleep(min(max(latest_change_s + _SETTLE_S - time.time(), 0), _SETTLE_S))
            self._update_entries(changed_stamps, sampled)
        return {
            path: self._get_entry(path).fingerprint if stamp else UNREADABLE
            for path, stamp in stamps.items()
        }

    def add_complete_file(self, path: Path) -> None:
        """Fingerprint a file that this process wrote, without waiting for further writes."""
        self._update_entries({path: get_stamp(path)}, sampled=False)

    def is_unchanged(self, path: Path) -> bool:
        """Return whether `path` is unchanged since its fingerprint was taken."""
        return get_stamp(path) == self._get_entry(path).stamp

    def has_other_content(self, path: Path) -> bool:
        """Return whether `path` is known to differ from its fingerprint, without writing any file.

        A large file is read only in part.
        """
        entry = self._get_entry(path)
        stamp = get_stamp(path)
        if not stamp or not entry.stamp or stamp[:2] == entry.stamp[:2]:
            return False
        digests = (entry.fingerprint, entry.sample)
        if stamp[0] != entry.stamp[0]:
            return True
        if stamp[0] > _UNSAMPLED_MAX_BYTES and entry.sample != entry.fingerprint:
            return _compute_sample_digest(path, stamp[0]) not in digests
        return compute_file_digest(path) not in digests

    def get_baseline(self, path: Path) -> ContentBaseline | None:
        """Return where the full digest of `path` belongs, if its fingerprint is only a sample."""
        entry = self._get_entry(path)
        is_large = entry.stamp is not None and entry.stamp[0] > _UNSAMPLED_MAX_BYTES
        if self._records_baselines and is_large and entry.sample is None:
            return self._locate_baseline(entry.fingerprint)
        return None

    def list_paths(self) -> dict[str, str]:
        """Return the fingerprint of every path that was ever read."""
        return {path: entry.fingerprint for path, entry in self._entries.items()}

    def remove_paths(self, paths: Iterable[str]) -> None:
        """Delete all that is stored about `paths`."""
        for path in paths:
            entry = self._entries.pop(path)
            self._locate_baseline(entry.sample or entry.fingerprint).path.unlink(missing_ok=True)
        write_checked_json(self._path, self._entries)

    def _get_entry(self, path: Path) -> _FileEntry:
        return self._entries.get(str(path)) or _FileEntry(None, COPYING)

    def _locate_baseline(self, sample: str) -> ContentBaseline:
        return ContentBaseline(self._baseline_directory / f"{sample}.json")

    def _update_entries(self, stamps: dict[Path, list[int]], sampled: bool) -> None:
        def read_unchanged_file(path: Path) -> _FileEntry | None:
            stamp = stamps[path]
            if get_stamp(path) != stamp:
                return None
            try:
                if sampled and stamp[0] > _UNSAMPLED_MAX_BYTES:
                    entry = self._identify_large_file(path, stamp)
                else:
                    digest = compute_file_digest(path)
                    entry = _FileEntry(stamp, digest, digest)
            except OSError:
                return _FileEntry(None, UNREADABLE)
            return entry if get_stamp(path) == stamp else None

        last_save_s = time.monotonic()
        with ThreadPoolExecutor(8) as pool:
            for path, entry in zip(stamps, pool.map(read_unchanged_file, stamps), strict=True):
                if entry is not None:
                    self._entries[str(path)] = entry
                if time.monotonic() > last_save_s + _SAVE_INTERVAL_S:
                    self._save_entries()
                    last_save_s = time.monotonic()
        self._save_entries()

    def _identify_large_file(self, path: Path, stamp: list[int]) -> _FileEntry:
        """Use the sample, unless a file with that sample was seen with another mtime."""
        sample = _compute_sample_digest(path, stamp[0])
        previous_entry = self._get_entry(path)
        has_same_sample = sample in (previous_entry.fingerprint, previous_entry.sample)
        if has_same_sample and previous_entry.stamp and previous_entry.stamp[1] == stamp[1]:
            return previous_entry._replace(stamp=stamp)
        baseline = read_rebuildable_json(self._locate_baseline(sample).path)
        if baseline.get("mtime_ns") == stamp[1] or not (baseline or has_same_sample):
            return _FileEntry(stamp, sample)
        digest = compute_file_digest(path)
        if digest == baseline.get("digest"):
            return _FileEntry(stamp, sample)
        return _FileEntry(stamp, digest, sample)

    def _save_entries(self) -> None:
        with suppress(OSError):  # After a failure, the files are only hashed again.
            write_checked_json(self._path, self._entries)


def _compute_sample_digest(path: Path, size_bytes: int) -> str:
    """Hash the size, both ends and evenly spaced blocks. Exported models store these digests."""
    spans = [(0, _END_BYTES), (size_bytes - _END_BYTES, _END_BYTES)]
    for index in range(1, _BLOCK_COUNT):
        spans.append((size_bytes * index // _BLOCK_COUNT, _BLOCK_BYTES))
    hasher = hashlib.sha256(str(size_bytes).encode())
    with path.open("rb", buffering=0) as file:
        for offset, length in spans:
            hasher.update(os.pread(file.fileno(), length, offset))
    return hasher.hexdigest()[:DIGEST_CHARS]
