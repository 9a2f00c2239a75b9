"""The layers of a slide's tiles: predictions, and rejected tiles by reason."""

import numpy as np
import polars as pl

from molpath_platform.methods.explanations import TileLayers
from molpath_platform.slides.header import compute_extent_px
from molpath_platform.viewer.embedding_sets import find_embedding_row
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import Json, PackedArrays
from molpath_platform.viewer.selection import Selection, find_method, find_tiling, get_slide_key
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.tile_tables import TILE_TABLES

EVIDENCE_TILE_COUNT = 12
_ATTENTION_RANGE = (0, 5)
_RISK_RANGE = (-3, 3)
_VALUE_QUANTILES = (0.01, 0.99)
_TILE_COLUMNS = ("tile", "x", "y", "predicted", "scores", "value", "risk", "attention")
REJECTION_REASONS = {
    column.name: column.description
    for column in TILE_TABLES["slide_quality"].columns
    if column.sql_type == "INTEGER" and column.name not in ("kept", "pen_circles")
}
"""The description of each value of `patches.rejected`, in the order of the legend."""


def describe_tile_layers(selection: Selection) -> TileLayers:
    """Return what the tile scores and the attention of `selection` mean."""
    if (method_and_options := find_method(selection)) is None:
        return TileLayers()
    method, options = method_and_options
    return method.describe_tile_layers(options)


def find_scored_extent_px(snapshot: Snapshot, selection: Selection, slide: Row) -> int | None:
    """Return the level-0 side of the scored tiles, or None if they cannot be drawn on `slide`."""
    signature = selection.signature
    if "mpp" in signature and slide["mpp"]:
        return compute_extent_px(signature["size_px"], signature["mpp"], slide["mpp"])
    embeddings = find_embedding_row(snapshot, selection.study, slide)
    return embeddings[1]["extent_px"] if embeddings else None


def build_prediction_layer(snapshot: Snapshot, selection: Selection, slide: Row) -> PackedArrays:
    """Return the tile predictions of `selection` on `slide`, and the tiles that matter most."""
    tiles = snapshot.read_table(
        "tile_predictions", _TILE_COLUMNS, **get_slide_key(slide), **selection.id_columns
    ).sort("tile")
    if tiles.is_empty():
        raise ViewerError(ErrorCode.UNAVAILABLE, "The study has no tile scores for this slide.")
    patient_key = {"cohort": slide["cohort"], "patient_id": slide["patient_id"]}
    arrays = {"tile": tiles["tile"].to_numpy()}
    header: Json = selection.to_json() | {"count": len(tiles), "value_range": None}
    header |= _add_positions(
        arrays, tiles, find_scored_extent_px(snapshot, selection, slide), slide
    )

    weights: np.ndarray = np.ones(len(tiles))
    header["attention_range"] = _ATTENTION_RANGE
    if tiles["attention"].count():
        tile_counts = snapshot.read_table(
            "slide_predictions", ["n_tiles"], **patient_key, **selection.id_columns
        )
        arrays["attention"] = tiles["attention"].fill_null(0).to_numpy()
        arrays["relative_attention"] = arrays["attention"] * int(tile_counts["n_tiles"].sum())
        is_mask = describe_tile_layers(selection).attention_kind == "mask"
        weights = arrays["attention"] > 0 if is_mask else arrays["attention"]

    header["evidence_class"] = None
    if classes := selection.classes:
        arrays["scores"] = tiles["scores"].list.to_array(len(classes)).to_numpy()
        calls = tiles["predicted"].cast(pl.Enum(classes)).to_physical().to_numpy()
        arrays["call"] = calls.astype(np.min_scalar_type(len(classes) - 1))
        patient = snapshot.read_row(
            "patient_predictions", ["predicted"], **patient_key, **selection.id_columns
        )
        assert patient is not None
        header["evidence_class"] = patient["predicted"]
        class_index = classes.index(patient["predicted"])
        probabilities = arrays["scores"][:, class_index]
        support = np.where(calls == class_index, probabilities, probabilities - 1)
    else:
        arrays["value"] = tiles.select(pl.coalesce("value", "risk")).to_series().to_numpy()
        arrays["value"] = arrays["value"].astype(np.float32)
        header["value_range"] = _get_value_range(snapshot, selection)
        support = arrays["value"] - np.average(arrays["value"], weights=weights + 1e-30)
    header["supporting"] = _rank_positive_values(weights * support)
    header["opposing"] = _rank_positive_values(weights * -support)
    return header, arrays


def _add_positions(
    arrays: dict[str, np.ndarray], tiles: pl.DataFrame, extent_px: int | None, slide: Row
) -> Json:
    """Add `x` and `y` to `arrays` if `tiles` can be drawn, and return their header fields."""
    has_positions = not tiles["x"].has_nulls()
    if has_positions and extent_px is None and not slide["has_image"]:
        extent_px = _infer_grid_step_px(tiles)
    if not has_positions or extent_px is None:
        return {"has_positions": False, "extent_px": None, "bounds": None}
    x = arrays["x"] = tiles["x"].to_numpy()
    y = arrays["y"] = tiles["y"].to_numpy()
    bounds = [int(x.min()), int(y.min()), int(x.max()) + extent_px, int(y.max()) + extent_px]
    return {"has_positions": True, "extent_px": extent_px, "bounds": bounds}


def _infer_grid_step_px(tiles: pl.DataFrame) -> int | None:
    """Return the most frequent distance between adjacent tiles of a row or a column."""
    steps = pl.concat(
        tiles.sort(axis).select(step=pl.col(axis).diff().over(other_axis))
        for axis, other_axis in (("x", "y"), ("y", "x"))
    )
    return steps.filter(pl.col("step") > 0).select(pl.col("step").mode().min()).item()


def _rank_positive_values(values: np.ndarray) -> list[int]:
    """Return the indices of the largest positive `values`, largest first."""
    indices = np.argsort(-values, kind="stable")[:EVIDENCE_TILE_COUNT]
    return indices[values[indices] > 0].tolist()


def _get_value_range(snapshot: Snapshot, selection: Selection) -> tuple[float, float]:
    """Return a colour scale that is the same for all slides of a numeric or survival target."""
    if selection.kind == "survival":
        return _RISK_RANGE
    rows = snapshot.read_table("patient_predictions", ["label", "value"], **selection.id_columns)
    values = pl.concat([rows["label"].cast(pl.Float64, strict=False), rows["value"]]).drop_nulls()
    low, high = np.quantile(values.to_numpy(), _VALUE_QUANTILES).tolist()
    return (low, high) if high > low else (low - 1, high + 1)


def count_tiles(snapshot: Snapshot, study: str | None, slide: Row) -> dict[str, int]:
    """Count the kept tiles of `slide`, and the rejected ones by reason. Zeros are omitted."""
    tiling = find_tiling(snapshot, study, slide["cohort"])
    columns = ["kept", *REJECTION_REASONS]
    row = snapshot.read_row("slide_quality", columns, **get_slide_key(slide), tiling=tiling)
    return {name: count for name, count in (row or {}).items() if count}


def build_rejection_layer(snapshot: Snapshot, study: str | None, slide: Row) -> PackedArrays:
    """Return the tiles of `slide` that the tiling of `study` rejected, with their reasons."""
    tiling = find_tiling(snapshot, study, slide["cohort"])
    columns = ["x", "y", "extent_px", "rejected"]
    tiles = snapshot.read_table("patches", columns, **get_slide_key(slide), tiling=tiling)
    if tiles.is_empty():
        raise ViewerError(ErrorCode.UNAVAILABLE, "This slide has not been tiled.")
    rejected = tiles.drop_nulls("rejected")
    reasons = rejected["rejected"].cast(pl.Enum(list(REJECTION_REASONS))).to_physical().to_numpy()
    counts = np.bincount(reasons, minlength=len(REJECTION_REASONS)).tolist()
    header = {
        "count": len(rejected),
        "extent_px": tiles["extent_px"][0],
        "reasons": [
            {"code": code, "description": description, "count": count}
            for (code, description), count in zip(REJECTION_REASONS.items(), counts, strict=True)
        ],
    }
    arrays = {name: rejected[name].to_numpy() for name in ("x", "y")}
    return header, arrays | {"reason": reasons.astype(np.uint8)}
