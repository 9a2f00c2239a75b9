"""Everything that the page shows beside one slide: its results, and the layers that it has."""

from dataclasses import asdict

import polars as pl

from molpath_platform.viewer.embedding_sets import find_embedding_row
from molpath_platform.viewer.errors import ViewerError
from molpath_platform.viewer.responses import Json
from molpath_platform.viewer.selection import (
    Selection,
    find_method,
    find_nucleus_row,
    get_slide_key,
    select_slide_variant,
)
from molpath_platform.viewer.slide_images import SlideImages, find_normalization
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.viewer.tile_layers import count_tiles, describe_tile_layers
from molpath_platform.viewer.worklist import get_worklist_frame
from molpath_platform.warehouse.schema import Row

_SLIDE_FIELDS = ("cohort", "slide_id", "patient_id", "site", "status", "reason", "preparation")
_PREDICTION_FIELDS = (
    "split",
    "fold",
    "predicted",
    "confidence",
    "scores",
    "prediction_set",
    "value",
    "risk",
    "unfamiliar",
    "novelty",
)


def describe_slide(
    snapshot: Snapshot, selection: Selection, slide: Row, images: SlideImages
) -> Json:
    """Describe `slide` and its results in `selection`. A missing file is not an error."""
    slide_key = get_slide_key(slide)
    worklist = get_worklist_frame(snapshot, selection)
    entry = worklist.filter(**slide_key).row(0, named=True)
    patient_slides = worklist.filter(
        (pl.col("patient_id") == pl.lit(slide["patient_id"], pl.String))
        | (pl.col("slide_id") == slide["slide_id"]),
        cohort=slide["cohort"],
    )
    variant = select_slide_variant(snapshot, selection, slide)
    details = {name: slide[name] for name in (*_SLIDE_FIELDS, "format")} | variant.to_json()
    details |= {name: entry[name] for name in ("left_out", "label", "time", "event")}
    try:
        details |= {"image": images.describe_image(snapshot, slide), "image_error": None}
    except ViewerError as error:
        details |= {"image": None, "image_error": error.to_json()}
    quality = count_tiles(snapshot, selection.study, slide)
    embeddings = find_embedding_row(snapshot, selection.study, slide)
    has_image = details["image"] is not None
    tiles = snapshot.read_table(
        "tile_predictions", ["attention"], **slide_key, **variant.id_columns
    )
    slide_prediction = snapshot.read_row("slide_predictions", **slide_key, **variant.id_columns)
    return details | {
        "variant": variant.id_columns.get("variant"),
        "patient": _select_prediction_fields(_read_patient_prediction(snapshot, variant, slide)),
        "slide": _select_prediction_fields(slide_prediction),
        "decision": _explain_decision(snapshot, variant, slide),
        "tile_layers": asdict(describe_tile_layers(variant)),
        "slides": patient_slides.select("cohort", "slide_id").to_dicts(),
        "quality": quality,
        "note": embeddings[1]["note"] if embeddings else None,
        "layers": {
            "predictions": not tiles.is_empty(),
            "attention": bool(tiles["attention"].count()),
            "rejected": bool(quality),
            "annotations": has_image and slide["annotation_path"] is not None,
            "nuclei": find_nucleus_row(snapshot, selection.study, slide) is not None,
            "normalized": has_image and bool(find_normalization(snapshot, selection.study, slide)),
            "similar": embeddings is not None,
        },
    }


def _get_patient_filters(selection: Selection, slide: Row) -> Row:
    return selection.id_columns | {"cohort": slide["cohort"], "patient_id": slide["patient_id"]}


def _read_patient_prediction(snapshot: Snapshot, selection: Selection, slide: Row) -> Row | None:
    filters = _get_patient_filters(selection, slide)
    prediction = snapshot.read_row("patient_predictions", **filters)
    if prediction and selection.classes:
        rows = snapshot.read_table("patient_scores", ["class", "score"], **filters)
        prediction["scores"] = list(map(dict(rows.iter_rows()).get, selection.classes))
    return prediction


def _select_prediction_fields(row: Row | None) -> Json | None:
    return {name: row.get(name) for name in _PREDICTION_FIELDS} if row else None


def _explain_decision(snapshot: Snapshot, selection: Selection, slide: Row) -> Json | None:
    """Return the stage that gave the patient's call, and its regions on `slide`."""
    if (method_and_options := find_method(selection)) is None:
        return None
    method, options = method_and_options
    filters = _get_patient_filters(selection, slide)
    rows = {}
    for name, table in method.patient_tables.items():
        table_filters = {column: filters[column] for column in filters.keys() & table.schema.keys()}
        rows[name] = snapshot.read_table(name, **table_filters).to_dicts()
    decision = method.explain_decision(options, rows) if any(rows.values()) else None
    if decision is None:
        return None
    return {
        "stage": decision.stage,
        "reason": decision.reason,
        "uses_tile_scores": decision.uses_tile_scores,
        "regions": [
            {
                "x": region.x,
                "y": region.y,
                "extent_px": round(region.side_um / slide["mpp"]),
                "scores": None if region.scores is None else list(region.scores),
            }
            for region in decision.regions
            if region.slide_id == slide["slide_id"]
        ],
    }
