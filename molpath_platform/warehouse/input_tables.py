"""Declarations of the tables of methods' inputs."""

from molpath_platform.warehouse.schema import REASON, REASON_CODE, TILED_SLIDE, Table

INPUT_TABLES: dict[str, Table] = {
    "embeddings": Table(
        "Each slide's tile embeddings.",
        f"""{TILED_SLIDE}
    encoder VARCHAR The encoder, where known.
    n_tiles INTEGER The number of embedded tiles.
    n_features INTEGER The embedding dimension.
    mean FLOAT[] The mean embedding.
    file VARCHAR The file of tile embeddings, in the project or in the cohort's feature directory.
    tile_um DOUBLE The tile side in µm that a feature file states, or `feature_tile_um`.
    n_file_tiles INTEGER The number of tiles in a feature file, including those outside regions.
    extent_px INTEGER The tile side in level-0 pixels, if a feature file's tiles fit their slide.
    note VARCHAR Why a feature file's tiles cannot be drawn, or any correction or partial fit.
    selection_file VARCHAR The file of the level-0 coordinates of a feature file's used tiles.
    file_fingerprint VARCHAR A hash of the feature file's content.
    content VARCHAR A hash of the embeddings.{REASON}{REASON_CODE}""",
    ),
    "tile_stores": Table(
        "Each slide's tiles for a network that takes pixels.",
        f"""{TILED_SLIDE}
    input_px INTEGER The tile side length in pixels at the network input.
    n_tiles INTEGER The number of scored tiles.
    n_stored INTEGER The number of tiles stored on disk for training.
    mean FLOAT[] A summary of their colour and texture.
    file VARCHAR The stored tiles, as raw RGB.
    source VARCHAR The parameters for reading all tiles from the slide, as JSON.
    content VARCHAR A hash of the slide and the settings.{REASON}{REASON_CODE}""",
    ),
    "slide_nuclei": Table(
        "Nucleus counts and mean features of each slide.",
        f"""{TILED_SLIDE}
    n_tiles INTEGER The number of segmented tiles.
    n_found INTEGER The number of nuclei detected in the segmented tiles.
    n_kept INTEGER The number of nuclei stored in the `nuclei` table.
    nuclei_per_mm2 DOUBLE The nucleus density over the segmented tiles.
    mean FLOAT[] The mean of each of the 15 morphometric features.
    corner INTEGER[] The corner of one tile.
    extent_px INTEGER A tile's side length in level-0 pixels.
    file VARCHAR The file of all detected nuclei, as raw float32 in the column order of `nuclei`.
    content VARCHAR A hash of the slide and the settings.{REASON}{REASON_CODE}""",
    ),
    "nuclei": Table(
        "A row per nucleus: a uniform sample of each slide, or all with `per_slide: all`.",
        TILED_SLIDE,
        is_open=True,  # `collect_tables` declares the measurement columns.
    ),
    "encoders": Table(
        "The encoders in use.",
        """
    encoder VARCHAR The hub id, or the directory name.
    revision VARCHAR The hub commit.
    weights VARCHAR A hash of its files.
    licence VARCHAR The licence of a preset.
    preset VARCHAR The preset that was applied.
    input_px INTEGER The side of the network's input, or null if tiles keep their size.
    resize_px INTEGER The side to which tiles are resized before a centre crop, if there is one.
    mean DOUBLE[] The channel means that are subtracted, on a scale from 0 to 1.
    std DOUBLE[] The channel standard deviations, on the same scale.
    pooling VARCHAR class, class_and_mean, mean, projection, pooler, head or plugin.""",
    ),
}
