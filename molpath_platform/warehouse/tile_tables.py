"""Declarations of the tables of tiles, their quality and their stains."""

from molpath_platform.warehouse.schema import (
    COHORT,
    REASON,
    REASON_CODE,
    SLIDE_ID,
    TILE_POSITION,
    TILED_SLIDE,
    Table,
)

TILE_TABLES: dict[str, Table] = {
    "patches": Table(
        "Every tile of the grid, kept or rejected.",
        f"""{TILED_SLIDE}{TILE_POSITION}
    size_px INTEGER The tile's side length in pixels at the encoder input.
    mpp DOUBLE The tile's microns per pixel.
    extent_px INTEGER The tile's side length in level-0 pixels.
    rejected VARCHAR Null if kept; otherwise the reason code, a column name of slide_quality.
    tissue FLOAT The fraction of the tile that is tissue.
    sharpness FLOAT The ratio of fine to coarse detail. A tile below 3.2 is blurred.
    nuclei_per_mm2 FLOAT The estimated nucleus density, if `min_nuclei_per_mm2` is set.
    region VARCHAR The annotated region that covers at least half of the tile, or pen_circle.""",
    ),
    "slide_quality": Table(
        "Each slide's counts of kept tiles and of rejected tiles by reason.",
        f"""{TILED_SLIDE}
    kept INTEGER Tiles kept.
    background INTEGER Tiles with too little tissue.
    padding INTEGER Tiles of black padding.
    pen INTEGER Tiles with ink.
    blur INTEGER Tiles out of focus.
    unreadable INTEGER Tiles whose image data could not be decoded.
    outside_region INTEGER Tissue tiles outside the annotated regions or the pen circles.
    not_sampled INTEGER Tissue tiles beyond `max_per_slide`.
    gate INTEGER Tissue tiles that a gate rejected.
    flat INTEGER Tiles under `min_colour_variance`.
    few_cells INTEGER Tiles under `min_nuclei_per_mm2`.
    colour_mean DOUBLE[] The mean red, green and blue (0 to 255) of the kept tiles, unnormalised.
    colour_std DOUBLE[] The standard deviation of the same pixels.
    white_point DOUBLE[] The red, green and blue of the slide's glass.
    pen_circles INTEGER The number of regions circled in pen. Null with `pen_circles: ignore`.
    enlargement DOUBLE Slide mpp divided by tile mpp. Above 1, tiles were upsampled.{REASON}\
{REASON_CODE}""",
    ),
    "normalized_tiles": Table(
        "Each slide's stain fit. Normalised pixels are computed from it on demand.",
        f"""{TILED_SLIDE}
    stain VARCHAR macenko, reinhard, vahadane or none.
    n_tiles INTEGER The number of kept tiles that the fit applies to.
    haematoxylin DOUBLE[] The haematoxylin vector in optical density.
    eosin DOUBLE[] The eosin vector.
    max_concentrations DOUBLE[] The 99th percentile of each stain.
    white_point DOUBLE[] The colour that is mapped to white first. Null without white balance.
    transform VARCHAR The fitted colour transform, as JSON.
    note VARCHAR Set if the colours were not normalised.{REASON}{REASON_CODE}""",
    ),
    "gates": Table(
        "Each gate's models, scored on tiles whose source slides were held out.",
        """
    gate VARCHAR The gate's name in molpath.yaml.
    kind VARCHAR tissue or tumour.
    preparation VARCHAR The slide preparation that this model applies to. Null for any.
    gate_version VARCHAR A hash of its weights.
    n_keep INTEGER The number of positive (keep) example tiles.
    n_drop INTEGER The number of negative (drop) example tiles.
    n_sources INTEGER The number of source slides or patients.
    auc DOUBLE The pooled out-of-fold AUC.
    sensitivity DOUBLE The fraction of positive tiles that pass the gate.
    specificity DOUBLE The fraction of negative tiles that the gate rejects.""",
    ),
    "gate_scores": Table(
        "Each gate's score for each tile of the gate's grid.",
        f"""
    gate VARCHAR The gate's name in molpath.yaml.{COHORT}{SLIDE_ID}{TILE_POSITION}
    extent_px INTEGER The tile's side length in level-0 pixels.
    probability FLOAT The probability of the positive (keep) class.
    passed BOOLEAN Whether the probability exceeds the gate's threshold.""",
    ),
}
