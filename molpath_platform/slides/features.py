"""Read and write per-slide feature files, including those of CLAM, TRIDENT, STAMP and Slideflow."""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from molpath_platform.errors import SlideError, SlideFailureCode, format_list
from molpath_platform.files import write_atomically
from molpath_platform.slides.discovery import SlideFiles, walk_directory
from molpath_platform.slides.feature_metadata import (
    SLIDEFLOW_SETTINGS_NAME,
    STAMP_SETTINGS_NAME,
    FeatureMetadata,
    build_stamp_1_metadata,
    has_stamp_1_grid,
    parse_attributes,
    read_slideflow_metadata,
)

FEATURE_SUFFIXES = (".h5", ".hdf5", ".npy", ".pt")
MAX_VALUE_COUNT = 400_000_000
MAX_MAGNITUDE = 1e12
"""The largest feature value. The sum of `MAX_VALUE_COUNT` squares of it is finite in float32."""
_MAX_COORDINATE = 1e9
_MAX_TORCH_BYTES = 8 * MAX_VALUE_COUNT
_DATASET_NAMES = ("features", "feats", "embeddings")
_COORDINATE_DIRECTORY_NAME = "patches"


@dataclass(frozen=True)
class Features:
    """Hold the per-tile inputs of one slide.

    Attributes:
        values: The features, (tiles, features), or the tiles' pixels.
        xy: The tiles' top-left corners in level-0 pixels, (tiles, 2), if they are known.
        encoder: The encoder's name, if the file has it.
        n_scales: The number of concentric views whose features are concatenated in `values`.
        region: The annotated region name of each tile, for features of several scales and for
            annotated feature files.
        cellularity: The nuclei per mm² of each tile, for features of several scales.
    """

    values: np.ndarray
    xy: NDArray[np.int64] | None = None
    encoder: str | None = None
    n_scales: int = 1
    region: np.ndarray | None = None
    cellularity: np.ndarray | None = None


@dataclass(frozen=True)
class FeatureFile:
    """Hold the content of a feature file, before its coordinates are converted.

    Attributes:
        features: The validated features, without `xy`.
        coordinates: The tiles' positions as `metadata` describes them, (tiles, 2), or None.
        metadata: What the file states about its tiles.
    """

    features: Features
    coordinates: NDArray[np.float64] | None = None
    metadata: FeatureMetadata = field(default_factory=FeatureMetadata)


def find_feature_files(root: Path) -> list[SlideFiles]:
    """Find the feature files under a directory, recursively.

    Args:
        root: The directory to search.

    Returns:
        The files, sorted by slide id and path.
    """
    paths = [
        directory / name
        for directory, _, file_names in walk_directory(root)
        for name in file_names
        if name.lower().endswith(FEATURE_SUFFIXES) and not name.endswith("_patches.h5")
    ]
    # CLAM's `patches` directory has only coordinates.
    stems = {path.stem for path in paths if path.parent.name != _COORDINATE_DIRECTORY_NAME}
    paths = [
        path
        for path in paths
        if path.parent.name != _COORDINATE_DIRECTORY_NAME or path.stem not in stems
    ]
    # CLAM writes a .pt and an .h5 file for each slide, and only the .h5 file has coordinates.
    non_torch_stems = {path.stem for path in paths if not _is_torch_file(path)}
    paths = [path for path in paths if not (_is_torch_file(path) and path.stem in non_torch_stems)]
    paths.sort(key=lambda path: (path.stem, str(path)))
    return [SlideFiles(path.stem, path) for path in paths]


def find_settings_files(directories: Iterable[Path]) -> list[Path]:
    """Find the settings that STAMP 1 and Slideflow write in the `directories` of feature files."""
    names = (STAMP_SETTINGS_NAME, SLIDEFLOW_SETTINGS_NAME)
    candidates = (directory / name for directory in directories for name in names)
    return list(filter(Path.is_file, candidates))


def find_coordinate_file(path: Path) -> Path | None:
    """Find Slideflow's, TRIDENT's or CLAM's list of the tiles of the feature file `path`."""
    job_directory = path.parent.parent
    candidates = (
        path.with_suffix(".index.npz"),
        job_directory / _COORDINATE_DIRECTORY_NAME / f"{path.stem}_patches.h5",
        job_directory / _COORDINATE_DIRECTORY_NAME / f"{path.stem}.h5",
        job_directory / "h5_files" / f"{path.stem}.h5",
    )
    return next((file for file in candidates if file != path and file.is_file()), None)


def read_features(path: Path) -> Features:
    """Read the feature file `path`, with its coordinates only if they are level-0 pixels.

    Raises:
        SlideError: As for `read_feature_file`.
    """
    file = read_feature_file(path)
    if file.coordinates is None or file.metadata.um_per_unit:
        return file.features
    return replace(file.features, xy=file.coordinates.astype(np.int64))


def read_feature_file(path: Path, coordinate_path: Path | None = None) -> FeatureFile:
    """Read and validate a feature file, without unpickling any object but an array.

    Args:
        path: An HDF5, NumPy or PyTorch file.
        coordinate_path: The result of `find_coordinate_file`. A list of other tiles is ignored.

    Raises:
        SlideError: The file is malformed or too large, or a value is not finite or is extreme.
    """
    try:
        if path.suffix.lower() == ".npy":
            values = np.load(path, mmap_mode="r", allow_pickle=False)
            file = _build_feature_file(values, None, FeatureMetadata())
        else:
            file = _read_torch(path) if _is_torch_file(path) else _read_hdf5(path)
    except SlideError, MemoryError:
        raise
    except Exception as error:  # The parsers raise arbitrary exception types for corrupt files.
        raise _build_error(
            f"Unreadable as features ({type(error).__name__}). The file must be complete and "
            "contain numeric arrays: pickled objects are never loaded."
        ) from error
    return _merge_coordinate_file(file, coordinate_path) if coordinate_path else file


def write_features(path: Path, features: Features) -> None:
    """Write features to an HDF5 file atomically.

    Args:
        path: The destination file.
        features: The features, which must have coordinates.
    """
    # With a Python file object, h5py reports a full disk as an ordinary OSError.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w+b") as stream,
        h5py.File(stream, "w") as file,
    ):
        file["features"] = features.values
        file["coords"] = features.xy
        if features.region is not None:
            file.attrs["molpath_scales"] = features.n_scales
            file["cellularity"] = features.cellularity
            file["region"] = np.char.encode(features.region.astype(str))


def _is_torch_file(path: Path) -> bool:
    return path.suffix.lower() == ".pt"


def _build_error(message: str) -> SlideError:
    return SlideError(message, SlideFailureCode.BAD_FEATURES)


def _read_hdf5(path: Path) -> FeatureFile:
    with h5py.File(path, locking=False) as file:
        dataset = file[_select_dataset_name(file)]
        coordinates = file.get("coords")
        coordinate_attributes = {} if coordinates is None else coordinates.attrs
        attributes = ChainMap(dataset.attrs, coordinate_attributes, file.attrs)
        result = _build_feature_file(dataset, coordinates, parse_attributes(attributes))
        if (
            dataset.name == "/feats"
            and result.coordinates is not None
            and not result.metadata.tile_um
            and not result.metadata.extent_px
            and not result.metadata.um_per_unit
            and has_stamp_1_grid(result.coordinates, is_marked="augmented" in file)
        ):
            metadata = build_stamp_1_metadata(result.metadata.encoder, path.parent)
            return replace(result, metadata=metadata)
        if "molpath_scales" not in attributes:
            return result
        features = replace(
            result.features,
            n_scales=int(attributes["molpath_scales"]),
            region=np.char.decode(file["region"][()]),
            cellularity=file["cellularity"][()],
        )
        return replace(result, features=features)


def _read_torch(path: Path) -> FeatureFile:
    import torch

    def convert_array(array: Any) -> np.ndarray:
        if not isinstance(array, torch.Tensor):
            return np.asarray(array)
        return (array.float() if array.is_floating_point() else array).detach().numpy()

    _check_size(path.stat().st_size, _MAX_TORCH_BYTES, "bytes")
    # TRIDENT saves a NumPy array. An array of objects is refused, since its dtype is not listed.
    reconstruct_array = np.empty(0).__reduce__()[0]
    array_globals: list[Any] = [
        reconstruct_array,
        (reconstruct_array, "numpy.core.multiarray._reconstruct"),  # Its name in NumPy 1.
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
    ]
    with torch.serialization.safe_globals(array_globals):
        content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, dict):
        content = {"features": content}
    values = convert_array(content[_select_dataset_name(content)])
    coordinates = None if content.get("coords") is None else convert_array(content["coords"])
    return _build_feature_file(values, coordinates, read_slideflow_metadata(path.parent))


def _select_dataset_name(container: Any) -> str:
    for name in _DATASET_NAMES:
        if name in container:
            return name
    names = format_list(container) or "nothing"
    raise _build_error(f"No `features` or `feats` dataset. The file contains: {names}.")


def _check_size(size: int, max_size: int, unit: str) -> None:
    if size > max_size:
        raise SlideError(
            f"Too large: the file has over {max_size:,} {unit}. Subsample its tiles.",
            SlideFailureCode.TOO_LARGE,
        )


def _build_feature_file(dataset: Any, coordinates: Any, metadata: FeatureMetadata) -> FeatureFile:
    """Load and validate the arrays or HDF5 datasets `dataset` and `coordinates`."""
    features = Features(_load_values(dataset), encoder=metadata.encoder)
    tile_count = len(features.values)
    if coordinates is None or not metadata.has_known_unit:
        return FeatureFile(features, None, metadata)
    # A slide encoder's one vector is stored beside the coordinates of all its tiles.
    if tile_count == 1 and (dataset.ndim == 1 or coordinates.size != 2):
        return FeatureFile(features, None, metadata)
    return FeatureFile(features, _load_coordinates(coordinates, tile_count), metadata)


def _load_values(dataset: Any) -> NDArray[np.float32]:
    """Load `dataset` as (tiles, features), and check its size, type, shape and values."""
    _check_size(dataset.size, MAX_VALUE_COUNT, "values")
    if dataset.dtype.kind not in "fiub":
        raise _build_error(f"The features must be real numbers, but their type is {dataset.dtype}.")
    with np.errstate(over="ignore"):
        values = np.asarray(dataset, np.float32)
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    values = np.atleast_2d(values)
    if values.ndim != 2 or not values.size or not dataset.ndim:
        raise _build_error(f"Expected shape (tiles, features), but the shape is {dataset.shape}.")
    magnitude = np.maximum(values.max(), -values.min())
    if not np.isfinite(magnitude):
        raise _build_error("The features contain NaN or infinity. Extract them again.")
    if magnitude > MAX_MAGNITUDE:
        raise _build_error(
            f"The features contain values beyond ±{MAX_MAGNITUDE:g}. Extract them again."
        )
    return values


def _load_coordinates(dataset: Any, tile_count: int) -> NDArray[np.float64]:
    shape = tuple(length for length in dataset.shape if length != 1)
    if tile_count > 1 and shape not in ((tile_count, 2), (2, tile_count)):
        raise _build_error(
            f"The file has {tile_count:,} tiles, but coordinates of shape {dataset.shape}."
        )
    coordinates = np.asarray(dataset, np.float64)
    if tile_count != 2 and shape == (2, tile_count):
        coordinates = coordinates.reshape(shape).T
    if not (np.abs(coordinates) < _MAX_COORDINATE).all():
        raise _build_error("The coordinates contain NaN or extreme values. Extract them again.")
    return np.ascontiguousarray(coordinates.reshape(tile_count, 2))


def _merge_coordinate_file(file: FeatureFile, path: Path) -> FeatureFile:
    """Complete `file` with the coordinates and attributes in `path`, if it lists the same tiles."""
    tile_count = len(file.features.values)
    try:
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                coordinates = _load_coordinates(arrays["arr_0"], tile_count)
            metadata = replace(file.metadata, is_centred=True)
        else:
            with h5py.File(path, locking=False) as hdf5_file:
                coordinates = _load_coordinates(hdf5_file["coords"], tile_count)
                metadata = parse_attributes(hdf5_file["coords"].attrs)
    except Exception:  # The features are valid without it, and the step reports missing positions.
        return file
    if file.coordinates is not None and (
        file.metadata.extent_px or not np.array_equal(file.coordinates, coordinates)
    ):
        return file
    # The tile size stays as the feature file states it, since it is part of the input signature.
    metadata = replace(metadata, encoder=file.metadata.encoder, tile_um=file.metadata.tile_um)
    return FeatureFile(file.features, coordinates, metadata)
