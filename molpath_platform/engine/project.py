"""A project's configuration, store and input fingerprints."""

from dataclasses import dataclass, field
from pathlib import Path

from molpath_platform.config.schema import Config
from molpath_platform.engine.cache import CacheEntry, EntrySummary
from molpath_platform.engine.fingerprints import Fingerprints
from molpath_platform.engine.store import Store


@dataclass(frozen=True)
class Project:
    """Hold the configuration and the stored state of the project at `root`."""

    root: Path
    config: Config
    store: Store
    fingerprints: Fingerprints
    plugin_directory: Path | None = field(default=None, kw_only=True)
    """The directory that is searched for plugins, if it is not `root`."""

    def get_cache_entry(self, kind: str, key: str) -> CacheEntry:
        """Return the entry `key` in the cache subdirectory `kind`."""
        return CacheEntry(self.store.cache / kind, key)

    def read_result(self, entry: CacheEntry) -> EntrySummary | None:
        """Return the result in the cache `entry`, without hashing files that are unchanged."""
        return entry.read_result(self.store.digests.get_digest)

    def fingerprint_sources(self, *paths: Path | None) -> dict[str, str]:
        """Return the fingerprints of `paths` by file name, so that moving a file has no effect."""
        fingerprints = self.fingerprints.get_fingerprints(filter(None, paths))
        sources: dict[str, str] = {}
        for path, fingerprint in fingerprints.items():
            sources[path.name] = sources.get(path.name, "") + fingerprint
        return sources
