"""Simulated patients, and checks of a method's outputs, for `check_method`."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from molpath_platform.methods.base import (
    Arrays,
    Bag,
    Biopsy,
    EncodedTiles,
    FitResult,
    Method,
    Patient,
    Prediction,
)
from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS
from molpath_platform.slides.features import Features
from molpath_platform.warehouse.schema import Row, Table

FEATURE_COUNT = 12
_SIGNAL_FEATURE_COUNT = 3
_TILE_COUNT = 8
_TILE_PX = 16
_NUCLEI_PER_TILE = 20


class ContractError(AssertionError):
    """Report that a method violates the contract of `Method`."""


def require_condition(condition: object, message: str) -> None:
    """Raise ContractError with `message` unless `condition` is true."""
    if not condition:
        raise ContractError(message)


def simulate_patient(
    method: Method,
    options: object,
    patient_index: int,
    shift: float | np.ndarray,
    slide_count: int = 1,
) -> Patient:
    """Simulate a patient with the input that `method` declares.

    Args:
        method: Its `inputs` select embeddings, pixels or nuclei.
        options: The method's options, which name its patient columns.
        patient_index: The patient's id and random seed.
        shift: Added to features 0 to 2, which set the colour of pixels and the size of nuclei.
            A scalar, or shape (FEATURE_COUNT,).
        slide_count: The number of slides, which are near-copies of each other.
    """
    rng = np.random.default_rng(patient_index)
    is_signal = np.arange(FEATURE_COUNT) < _SIGNAL_FEATURE_COUNT
    tiles = rng.normal(size=(_TILE_COUNT, FEATURE_COUNT)) + shift * is_signal
    bags = [
        _simulate_bag(method, f"{patient_index}-{slide_index}", tiles, rng)
        for slide_index in range(slide_count)
    ]
    value = simulate_column_value(patient_index)
    columns: dict[str, object] = {}
    for option in method.patient_column_options:
        column_names = getattr(options, option)
        if isinstance(column_names, str | None):
            columns[option] = column_names and value
        else:
            columns[option] = (value,) * len(column_names)
    return Patient(f"{patient_index:03}", bags, columns=columns)


def simulate_column_value(patient_index: int) -> str:
    """Return a clinical value that is valid as a category and as a number."""
    return str(patient_index // 3 % 2)


def predict_patient(
    method: Method, options: object, arrays: Arrays, patient: Patient, output_count: int
) -> Prediction:
    """Encode and predict `patient` as the platform does, and check the result.

    Args:
        method: The method under test.
        options: The options that the model was fitted with.
        arrays: The model's parameters.
        patient: A result of `simulate_patient`.
        output_count: The expected number of outputs.

    Raises:
        ContractError: A shape, part or table differs from its declaration.
    """
    tiles = []
    for bag in patient.slides:
        features = bag.load_features()
        values = method.encode(arrays, features)
        require_condition(
            len(values) == len(features.values),
            f"`encode` must return a row per tile: {len(features.values)}, not {len(values)}.",
        )
        tiles.append(EncodedTiles(values, features.xy))
    prediction = method.predict(arrays, patient, tiles, options)
    _check_shapes("Prediction", prediction, patient, output_count)
    for name, part in prediction.parts.items():
        require_condition(
            name in method.parts, f"`predict` returned the part {name!r}, not in `parts`."
        )
        _check_shapes(f"Prediction.parts[{name!r}]", part, patient, output_count)
    _check_tables("patient_tables", method.patient_tables, prediction.rows)
    return prediction


def check_fit_result(
    method: Method, result: FitResult, patient_count: int, output_count: int
) -> None:
    """Check what `method.fit` returned for `patient_count` patients and `output_count` outputs.

    Raises:
        ContractError: A type, shape or table of `result` differs from its declaration.
    """
    require_condition(
        isinstance(result, FitResult),
        f"`fit` must return a FitResult, not {type(result).__name__}.",
    )
    for name, values in result.arrays.items():
        dtype = np.asarray(values).dtype
        require_condition(
            dtype.kind in "biuf", f"FitResult.arrays[{name!r}] must be numeric, not {dtype}."
        )
    if result.held_out is not None:
        _check_shape("FitResult.held_out", result.held_out, (patient_count, output_count))
    _check_tables("tables", method.tables, result.tables)


def _check_shape(name: str, values: np.ndarray, expected_shape: tuple[int, ...]) -> None:
    shape = np.shape(values)
    require_condition(
        shape == expected_shape, f"{name} must have shape {expected_shape}, not {shape}."
    )


def _check_shapes(name: str, prediction: Prediction, patient: Patient, output_count: int) -> None:
    require_condition(
        isinstance(prediction, Prediction),
        f"`predict` must return a Prediction, not {type(prediction).__name__}.",
    )
    tile_count = sum(bag.n_tiles for bag in patient.slides)
    _check_shape(f"{name}.patient", prediction.patient, (output_count,))
    _check_shape(f"{name}.slides", prediction.slides, (len(patient.slides), output_count))
    optional_shapes = {
        "tiles": (tile_count, output_count),
        "attention": (tile_count,),
        "calls": (1 + len(patient.slides),),
    }
    for field_name, shape in optional_shapes.items():
        if (values := getattr(prediction, field_name)) is not None:
            _check_shape(f"{name}.{field_name}", values, shape)


def _check_tables(
    attribute: str,
    declared_tables: Mapping[str, Table],
    actual_tables: Mapping[str, pl.DataFrame | Sequence[Row]],
) -> None:
    for name, rows in actual_tables.items():
        require_condition(
            name in declared_tables, f"The table {name!r} is not declared in `{attribute}`."
        )
        if isinstance(rows, pl.DataFrame):
            column_names = set(rows.columns)
        else:
            column_names = {key for row in rows for key in row}
        undeclared_names = sorted(column_names - set(declared_tables[name].schema))
        require_condition(
            declared_tables[name].is_open or not undeclared_names,
            f"The table {name!r} does not declare the columns {undeclared_names}.",
        )


def _simulate_bag(
    method: Method, slide_id: str, tiles: np.ndarray, rng: np.random.Generator
) -> Bag:
    embeddings = (tiles + 0.01 * rng.normal(size=tiles.shape)).astype(np.float32)
    xy = np.outer(np.arange(_TILE_COUNT), [_TILE_PX, 0]).astype(np.int64)
    nuclei = _simulate_nuclei(embeddings, rng)
    if "pixels" in method.inputs:
        colours = embeddings[:, None, None, :3]
        textures = np.resize(embeddings[:, 3:], (_TILE_COUNT, _TILE_PX, _TILE_PX, 3))
        pixels = 128 + 20 * colours + 5 * textures
        features = Features(pixels.clip(0, 255).astype(np.uint8), xy)
    elif "embeddings" in method.inputs:
        features = Features(embeddings, xy)
    else:
        features = Features(nuclei)
    left_nuclei, right_nuclei = np.split(nuclei, 2)
    regions = {(0, 0): left_nuclei, (_TILE_PX * _TILE_COUNT // 2, 0): right_nuclei}
    return Bag(
        slide_id,
        slide_id,
        _TILE_COUNT,
        embeddings.mean(axis=0),
        lambda: features,
        n_nuclei=len(nuclei),
        biopsy=Biopsy(_TILE_PX, 1.0, lambda: regions, lambda: xy[:-1]),
    )


def _simulate_nuclei(embeddings: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the nuclei of each tile, with features shifted by the tile's first three values."""
    values = rng.normal(8, 1, (_NUCLEI_PER_TILE * len(embeddings), len(NUCLEUS_COLUMNS)))
    values[:, 2:14] += np.tile(embeddings[:, :3], 4).repeat(_NUCLEI_PER_TILE, axis=0)
    values[:, :2] = rng.uniform(0, _TILE_PX, (len(values), 2))
    values[:, 0] += _TILE_PX * np.arange(len(embeddings)).repeat(_NUCLEI_PER_TILE)
    return values.astype(np.float32)
