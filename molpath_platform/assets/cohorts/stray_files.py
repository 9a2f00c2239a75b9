"""Find the files in a cohort's directories that are of no format that MolPath reads there."""

import zipfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from molpath_platform.cohorts.reviews import REVIEW_SUFFIX
from molpath_platform.cohorts.sample_directories import SAMPLE_DIRECTORY_SUFFIXES
from molpath_platform.config.cohorts import MOLECULAR_KEYS
from molpath_platform.config.loading import iterate_input_paths
from molpath_platform.engine.project import Project
from molpath_platform.errors import ConfigError
from molpath_platform.nuclei.label_images import LABEL_SUFFIXES
from molpath_platform.paths import REPORTS_NAME
from molpath_platform.slides.discovery import SLIDE_SUFFIXES, walk_directory
from molpath_platform.slides.features import FEATURE_SUFFIXES
from molpath_platform.slides.zarr_files import ZARR_SUFFIX
from molpath_platform.warehouse.unused_inputs import UnusedInputs

_ANNOTATION_FORMATS = (".geojson", ".json", ".xml", ".csv")
ANNOTATION_SUFFIXES = (
    *_ANNOTATION_FORMATS,
    *(f"{suffix}.gz" for suffix in _ANNOTATION_FORMATS),
    ".zip",
)
_CSV_HEADER_BYTES = 1024
_SLIDE_SUFFIXES = tuple(SLIDE_SUFFIXES)
_SUFFIXES_BY_KEY = {
    "annotations": ANNOTATION_SUFFIXES,
    "nucleus_labels": LABEL_SUFFIXES,
    "features": FEATURE_SUFFIXES,
    "slides": _SLIDE_SUFFIXES,
}
# Files that come and go, and the files of a MolPath project.
_IGNORED_SUFFIXES = (
    *(".part", ".partial", ".crdownload", ".download", ".filepart", ".tmp", ".lock"),
    *(".log", ".ini", "thumbs.db", ".yaml", ".duckdb", ".sql", ".py", ".pyc"),
)
_REASON_BY_KEY = {
    "annotations": (
        "Annotations must be QuPath GeoJSON, ASAP XML, Aperio XML or a Slideflow ROI table. Export "
        "them in one of these formats."
    ),
    "nucleus_labels": "A label image must be a PNG, TIFF or .npy file.",
    "features": "A feature file must end in .h5, .hdf5, .pt or .npy.",
    "slides": "No slide format has this extension.",
}


def list_directory_files(project: Project, cohort_name: str, config_key: str) -> list[Path]:
    """List the files under the directory that a cohort's `config_key` names, if it is set.

    A Zarr directory counts as one file.

    Raises:
        ConfigError: The directory does not exist.
    """
    root = getattr(project.config.cohorts[cohort_name], config_key)
    if root is None:
        return []
    if not root.is_dir():
        raise ConfigError(f"cohorts.{cohort_name}.{config_key}: there is no directory {root}.")
    paths: list[Path] = []
    for directory, subdirectory_names, file_names in walk_directory(root):
        if directory == project.root and REPORTS_NAME in subdirectory_names:
            subdirectory_names.remove(REPORTS_NAME)
        zarr_names = [name for name in subdirectory_names if name.lower().endswith(ZARR_SUFFIX)]
        subdirectory_names[:] = [name for name in subdirectory_names if name not in zarr_names]
        paths += (directory / name for name in (*file_names, *zarr_names))
    return [path for path in paths if not path.name.endswith(REVIEW_SUFFIX)]


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` has an annotation suffix, and is no other kind of table or archive."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".zip"):
        return path.name.lower().endswith(ANNOTATION_SUFFIXES)
    try:
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return any(
                    name.lower().endswith(_ANNOTATION_FORMATS) for name in archive.namelist()
                )
        with path.open("rb") as file:
            return b"x_base" in file.read(_CSV_HEADER_BYTES).lower().replace(b"\0", b"")
    except OSError, zipfile.BadZipFile:
        return True  # Its slide is set aside, with the cause.


def find_stray_files(
    project: Project, cohort_name: str, used_paths: Collection[Path]
) -> list[UnusedInputs]:
    """Describe the files in a cohort's directories that are not in `used_paths`.

    A directory may hold several kinds of input. A file that another config key reads is omitted.
    """
    input_paths = list(iterate_input_paths(project.config))
    seen_paths = {*used_paths, *(path for _, path in input_paths)}
    cohort = project.config.cohorts[cohort_name]
    paths_by_group = defaultdict(list)
    for key in _SUFFIXES_BY_KEY:
        for path in list_directory_files(project, cohort_name, key):
            if path in seen_paths or path.name.lower().endswith(_IGNORED_SUFFIXES):
                continue
            if not _is_other_input(path, key, input_paths):
                seen_paths.add(path)
                relative_path = str(path.relative_to(getattr(cohort, key)))
                paths_by_group[key, _describe_stray_file(path, key)].append(relative_path)
    return [
        UnusedInputs("file", key, paths, reason) for (key, reason), paths in paths_by_group.items()
    ]


def _is_other_input(path: Path, key: str, input_paths: list[tuple[str, Path]]) -> bool:
    """Return whether `path`, in the directory of `key`, is in that of a key that reads its kind."""
    name = path.name.lower()
    for dotted_key, directory in input_paths:
        other_key = dotted_key.rpartition(".")[2]
        default_suffixes = SAMPLE_DIRECTORY_SUFFIXES if other_key in MOLECULAR_KEYS else ""
        is_readable = name.endswith(_SUFFIXES_BY_KEY.get(other_key, default_suffixes))
        if other_key != key and is_readable and path.is_relative_to(directory):
            return True
    return False


def _describe_stray_file(path: Path, key: str) -> str:
    name = path.name.lower()
    if key == "features" and name.endswith((*FEATURE_SUFFIXES, ".index.npz")):
        return "It lists only coordinates, or another feature file has its name."
    if key == "slides" and name.endswith(_SLIDE_SUFFIXES):
        return "By its name, it is the label, overview, thumbnail or conversion of a slide."
    if key == "slides" and name.endswith((".geojson", ".geojson.gz", ".xml")):
        return "If these are annotations, set `annotations` to their directory."
    return _REASON_BY_KEY[key]
