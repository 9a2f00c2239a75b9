"""Find the slides in a directory, and group the files of multi-file formats."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from re import IGNORECASE, compile

from molpath_platform.errors import InputError
from molpath_platform.slides.zarr_files import ZARR_SUFFIX, find_zarr_files

WHOLE_SLIDE_SUFFIXES = frozenset(
    {".svs", ".tif", ".tiff", ".btf", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".svslide", ".bif"}
    | {".dcm", ".czi", ".qptiff", ".avs", ".vsi", ".isyntax", ".i2syntax", ZARR_SUFFIX}
)
IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg"})
UNSUPPORTED_FORMATS = {
    ".kfb": "KFBIO",
    ".sdpc": "Sqray SDPC",
    ".lif": "Leica LIF",
    ".nd2": "Nikon ND2",
    ".jp2": "bare JPEG 2000",
}
SLIDE_SUFFIXES = WHOLE_SLIDE_SUFFIXES | IMAGE_SUFFIXES | UNSUPPORTED_FORMATS.keys()
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle"})
# Scanners export these images with the slide. A label image can show the patient's name.
_ASSOCIATED_IMAGE_PATTERN = compile(
    r"(^|[._ -])(label|macro|thumb|thumbnail|overview|preview)$", IGNORECASE
)


@dataclass(frozen=True)
class SlideFiles:
    """Identify the files of one slide.

    Attributes:
        slide_id: The identifier, derived from the file or directory name.
        path: The file that a reader opens.
        companions: The other files of a multi-file format.
        listing_digest: The hash of the names and sizes of files that are too many to be listed in
            `companions`.
    """

    slide_id: str
    path: Path
    companions: tuple[Path, ...] = ()
    listing_digest: str | None = None

    @property
    def paths(self) -> tuple[Path, ...]:
        """Return `path`, followed by `companions`."""
        return (self.path, *self.companions)


def parse_slide_id(file_name: str) -> str:
    """Return `file_name` without its extension, treating `.ome.tif` as one extension."""
    stem = Path(file_name).stem
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def walk_directory(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk `root` in name order, through links, without hidden files and system directories.

    Raises:
        InputError: A link's target is missing. It may be a directory on an unmounted disk.
    """

    def raise_error(error: OSError) -> None:
        raise error

    visited_paths = set()
    for directory, subdirectories, names in os.walk(root, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name not in _SYSTEM_DIRECTORIES
        )
        visible_names = sorted(name for name in names if name[0] != ".")
        _check_links(directory, set(visible_names))
        yield Path(directory), subdirectories, visible_names


def _check_links(directory: str, names: set[str]) -> None:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink() and entry.name in names and not Path(entry).exists():
                raise InputError(
                    f"{entry.path} is a dangling link: {Path(entry).readlink()} does not exist. "
                    "Mount its disk, or delete the link."
                )


def find_slides(root: Path) -> list[SlideFiles]:
    """Find the slides under a directory, recursively.

    Args:
        root: The directory to search.

    Returns:
        The slides, sorted by slide id and path. Several may have the same slide id.
    """
    if root.suffix.lower() == ZARR_SUFFIX and (files := find_zarr_files(root)):
        return [SlideFiles(parse_slide_id(root.name), *files)]
    slides: list[SlideFiles] = []
    for directory, subdirectory_names, file_names in walk_directory(root):
        slides += _find_directory_slides(
            directory, subdirectory_names, file_names, is_root=directory == root
        )
    return sorted(slides, key=lambda slide: (slide.slide_id, str(slide.path)))


def resolve_slide_files(path: Path) -> SlideFiles:
    """Resolve the slide id and the companion files of one slide.

    Args:
        path: The slide's main file.
    """
    suffix = path.suffix.lower()
    slide_id = parse_slide_id(path.name)
    if suffix not in (".vms", ".vmu", ".mrxs", ".vsi"):
        return SlideFiles(slide_id, path)
    _, subdirectory_names, file_names = next(walk_directory(path.parent))
    companions = _find_companions(path, suffix, subdirectory_names, file_names)
    return SlideFiles(slide_id, path, companions)


def _find_directory_slides(
    directory: Path, subdirectory_names: list[str], file_names: list[str], *, is_root: bool
) -> list[SlideFiles]:
    """Find the slides in `directory`. Remove their data directories from `subdirectory_names`."""
    paths_by_suffix = defaultdict(list)
    for name in file_names:
        suffix = name[name.rfind(".") :].lower()
        if suffix in SLIDE_SUFFIXES and not _ASSOCIATED_IMAGE_PATTERN.search(name[: -len(suffix)]):
            paths_by_suffix[suffix].append(directory / name)

    slides = _group_dicom_series(paths_by_suffix.pop(".dcm", []), use_directory_name=not is_root)
    image_paths = [path for suffix in IMAGE_SUFFIXES for path in paths_by_suffix.pop(suffix, [])]
    for suffix, paths in paths_by_suffix.items():
        for path in paths:
            companions = _find_companions(path, suffix, subdirectory_names, file_names)
            slides.append(SlideFiles(parse_slide_id(path.name), path, companions))

    slides += _find_zarr_slides(directory, subdirectory_names, {slide.slide_id for slide in slides})

    # A PNG or JPEG is not a slide if it is a companion file, or has the id of a whole-slide image.
    companion_paths = {path for slide in slides for path in slide.companions}
    slide_ids = {slide.slide_id for slide in slides}
    for path in image_paths:
        if path not in companion_paths and path.stem not in slide_ids:
            slides.append(SlideFiles(path.stem, path))
    return slides


def _find_zarr_slides(
    directory: Path, subdirectory_names: list[str], other_slide_ids: set[str]
) -> list[SlideFiles]:
    """Find the OME-Zarr images in `directory`. Remove every Zarr from `subdirectory_names`.

    An image with the id of a slide file in `other_slide_ids` is taken to be its conversion.
    """
    slides = []
    for name in [name for name in subdirectory_names if name.lower().endswith(ZARR_SUFFIX)]:
        subdirectory_names.remove(name)
        slide_id = parse_slide_id(name)
        if slide_id not in other_slide_ids and (files := find_zarr_files(directory / name)):
            slides.append(SlideFiles(slide_id, *files))
    return slides


def _find_companions(
    path: Path, suffix: str, subdirectory_names: list[str], file_names: list[str]
) -> tuple[Path, ...]:
    """Find the companion files of `path`. Remove its data directory from `subdirectory_names`."""
    if suffix in (".vms", ".vmu"):
        index_content = path.read_bytes()
        return tuple(
            path.with_name(name) for name in file_names if b"=" + os.fsencode(name) in index_content
        )
    data_directory_name = {".mrxs": path.stem, ".vsi": f"_{path.stem}_"}.get(suffix)
    if data_directory_name is None or data_directory_name not in subdirectory_names:
        return ()
    subdirectory_names.remove(data_directory_name)
    return tuple(
        directory / name
        for directory, _, data_file_names in walk_directory(path.with_name(data_directory_name))
        for name in data_file_names
    )


def _group_dicom_series(paths: list[Path], *, use_directory_name: bool) -> list[SlideFiles]:
    """Group `paths` into one slide per DICOM series.

    With `use_directory_name`, the id of a directory's only series is the directory name, provided
    that the series has several files.
    """
    paths_by_series = defaultdict(list)
    for path in paths:
        paths_by_series[_read_series_uid(path, path.stat().st_mtime_ns)].append(path)
    slides = []
    for main_path, *companions in paths_by_series.values():
        if use_directory_name and len(paths_by_series) == 1 and companions:
            slide_id = main_path.parent.name
        else:
            slide_id = main_path.stem
        slides.append(SlideFiles(slide_id, main_path, tuple(companions)))
    return slides


@lru_cache(maxsize=2**17)
def _read_series_uid(path: Path, mtime_ns: int) -> str:
    """Read the DICOM series UID. `mtime_ns` is only part of the cache key."""
    import pydicom

    try:
        tags = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        return str(tags.SeriesInstanceUID)
    except Exception:  # A corrupt file forms its own series, and is set aside when it is opened.
        return str(path)
