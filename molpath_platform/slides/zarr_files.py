"""Identify the files of an OME-Zarr directory, without importing zarr."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from molpath_platform.files import compute_digest

ZARR_SUFFIX = ".zarr"
ROOT_FILE_NAMES = ("zarr.json", ".zattrs")
"""The file with a group's attributes, in Zarr format 3 and 2."""
_IMAGE_KEYS = frozenset({"multiscales", "bioformats2raw.layout", "plate"})
_METADATA_NAMES = (*ROOT_FILE_NAMES, ".zarray", ".xml")
_MAX_HASHED_CHUNK_COUNT = 64


class ZarrFiles(NamedTuple):
    """Hold the fields of `SlideFiles` for an OME-Zarr directory."""

    path: Path
    companions: tuple[Path, ...]
    listing_digest: str


def find_zarr_files(directory: Path) -> ZarrFiles | None:
    """Return the files that identify an OME-Zarr image, or None for any other directory.

    An image can have 100,000 chunk files. The metadata files and an evenly spaced sample of the
    chunks are fingerprinted by content, and the other chunks by name and size.
    """
    root_path = next(filter(_is_image_root, (directory / name for name in ROOT_FILE_NAMES)), None)
    if root_path is None:
        return None
    sizes = sorted(_list_file_sizes(str(directory), ""))
    names = [name for name, _ in sizes if name.endswith(_METADATA_NAMES)]
    chunk_names = [name for name, _ in sizes if not name.endswith(_METADATA_NAMES)]
    names += chunk_names[:: max(1, -(-len(chunk_names) // _MAX_HASHED_CHUNK_COUNT))]
    companions = tuple(directory / name for name in names if name != root_path.name)
    return ZarrFiles(root_path, companions, compute_digest(sizes))


def _is_image_root(path: Path) -> bool:
    try:
        document = json.loads(path.read_bytes())
        attributes = document.get("attributes", document)
        return not _IMAGE_KEYS.isdisjoint(attributes.get("ome", attributes))
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError, ValueError, AttributeError, TypeError:
        return True  # It is set aside, with the cause, when it is opened.


def _list_file_sizes(directory: str, prefix: str) -> Iterator[tuple[str, int]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(".") and entry.name not in _METADATA_NAMES:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _list_file_sizes(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name, entry.stat().st_size
