"""Tile reading, with OpenSlide as the reference."""

import shutil

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from molpath_platform import read_tiles
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.levels import OpenSlideLevel
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiled_level import TiledLevel
from molpath_platform.slides.tiles import TileReader
from molpath_platform_tests.helpers.data import require_data_file


def read_reference_tiles(path, xy, extent_px, size_px):
    tiles = []
    with openslide.OpenSlide(path) as slide:
        level = slide.get_best_level_for_downsample(1.02 * extent_px / size_px)
        side_px = round(extent_px / slide.level_downsamples[level])
        interpolation = cv2.INTER_AREA if side_px > size_px else cv2.INTER_CUBIC
        for x, y in xy:
            region = slide.read_region((int(x), int(y)), level, (side_px, side_px))
            background = Image.new("RGBA", region.size, "white")
            rgb = np.asarray(Image.alpha_composite(background, region).convert("RGB"))
            tiles.append(cv2.resize(rgb, (size_px, size_px), interpolation=interpolation))
    return np.array(tiles)


def compute_max_tile_error(actual, reference):
    """Return the largest mean absolute error of any tile."""
    return np.abs(actual.astype(int) - reference).mean(axis=(1, 2, 3)).max()


@pytest.mark.parametrize("codec", ["rgb", "ycbcr", "jpeg2000"])
@pytest.mark.parametrize("mpp", [0.125, 0.25, 0.4946, 0.5, 1.0, 2.0])
def test_interior_and_edge_tiles_match_openslide(pyramid_paths, codec, mpp):
    path = pyramid_paths[codec]
    xy = [(0, 0), (448, 224), (241, 477), (1400, 1000), (-100, -60), (5000, 5000)]
    actual = read_tiles(path, xy, 112, mpp)
    reference = read_reference_tiles(path, xy, round(112 * mpp / 0.25), 112)
    # JPEG 2000 downscales with its wavelet's low-pass filter, which differs from area averaging.
    tolerance = 3 if codec == "jpeg2000" and mpp in (0.4946, 0.5, 2.0) else 1
    assert compute_max_tile_error(actual, reference) < tolerance
    with Slide(path) as slide:
        assert isinstance(slide.select_level(1), TiledLevel)


@given(
    xy=st.lists(st.tuples(st.integers(-300, 1600), st.integers(-300, 1200)), max_size=4),
    size_px=st.integers(16, 300),
)
def test_full_resolution_tiles_equal_openslide(pyramid_paths, xy, size_px):
    actual = read_tiles(pyramid_paths["rgb"], xy, size_px, 0.25)
    assert actual.shape == (len(xy), size_px, size_px, 3)
    if xy:
        reference = read_reference_tiles(pyramid_paths["rgb"], xy, size_px, size_px)
        assert compute_max_tile_error(actual, reference) == 0


@pytest.mark.parametrize(
    "file_name",
    [
        "CMU-1-Small-Region.svs",
        "TCGA-CR-7395-01A-01-TS1.svs",
        "CropBreastSlide.tiff",
        "test3-TRITC_fluorescence.ndpi",
        "dicom_camelyon_jpeg/camelyon_jpeg.dcm",
    ],
)
@pytest.mark.parametrize("mpp", [0.5, 1.0])
def test_real_slides_match_openslide(file_name, mpp):
    path = require_data_file(f"slides/{file_name}")
    xy = [(0, 0), (896, 448), (1001, 1303), (1900, 1400)]
    actual = read_tiles(path, xy, 224, mpp, slide_mpp=0.5)
    reference = read_reference_tiles(path, xy, round(448 * mpp), 224)
    assert compute_max_tile_error(actual, reference) < 1


def test_missing_tile_matches_openslide(pyramid_paths, tmp_path):
    path = shutil.copy(pyramid_paths["rgb"], tmp_path / "slide.svs")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages[:2]:
            byte_counts = list(page.databytecounts)
            byte_counts[1] = 0
            page.tags["TileByteCounts"].overwrite(byte_counts)
    for mpp, xy in ((0.5, [(200, 0), (600, 600)]), (1.0, [(800, 0)])):
        actual = read_tiles(path, xy, 112, mpp)
        reference = read_reference_tiles(path, xy, round(448 * mpp), 112)
        assert compute_max_tile_error(actual, reference) < 1


def test_corrupt_tile_raises_with_its_coordinates(corrupt_slide_path):
    with pytest.raises(SlideError, match=r"the tile at \(240, 240\) cannot be decoded") as error:
        read_tiles(corrupt_slide_path, [(0, 0), (240, 240)], 120)
    assert error.value.code is SlideFailureCode.UNREADABLE


def test_openslide_handle_is_reopened_after_corrupt_tile(corrupt_slide_path):
    level = OpenSlideLevel(corrupt_slide_path, openslide.OpenSlide(corrupt_slide_path), 0)
    with Slide(corrupt_slide_path) as slide:
        slide.select_level = lambda downsample: level
        reader = TileReader(slide, 240, 120)
        batch = reader.read_batch(np.array([(0, 0), (240, 240), (480, 480)]))
    assert batch.readable.tolist() == [True, False, True]


def test_threaded_streaming_equals_single_batch(pyramid_paths):
    xy = np.random.default_rng(0).integers(0, 1000, (150, 2))
    with Slide(pyramid_paths["rgb"]) as slide:
        reader = TileReader(slide, 448, 224)
        expected = reader.read_batch(xy).pixels
        batches = list(reader.stream_batches(xy, thread_count=3))
    assert sorted(np.concatenate([batch.index for batch in batches])) == list(range(150))
    for batch in batches:
        assert (batch.pixels == expected[batch.index]).all()
