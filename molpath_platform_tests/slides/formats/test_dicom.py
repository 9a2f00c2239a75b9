"""DICOM series, which are decoded directly, and those that OpenSlide misreads or refuses."""

import os
from functools import partial

import imagecodecs
import numpy as np
import openslide
import pytest
from pydicom import uid

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.levels import OpenSlideLevel
from molpath_platform.slides.probe import probe_slide
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.tiled_level import TiledLevel
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.slides.formats.writers import (
    SECTION,
    TILE_PX,
    assert_shows,
    blur_image,
    build_dataset,
    convert_to_ycbcr,
    cut_tiles,
    encode_jpeg2000,
    read_header,
    read_square,
    shrink_image,
    write_dicom,
)

encode_jpeg = partial(imagecodecs.jpeg8_encode, level=95)


def encode_frames(rgb):
    return [imagecodecs.jpegls_encode(tile) for tile in cut_tiles(rgb)]


FRAMES = encode_frames(SECTION)


def encode_ycbcr_jpeg2000(tile):
    return encode_jpeg2000(convert_to_ycbcr(tile))


@pytest.mark.parametrize(
    ("encode", "syntax", "photometric", "is_corrected"),
    [
        (encode_ycbcr_jpeg2000, uid.JPEG2000, "YBR_ICT", True),
        (encode_ycbcr_jpeg2000, uid.JPEG2000Lossless, "YBR_FULL", True),
        (encode_ycbcr_jpeg2000, uid.JPEG2000, "RGB", True),
        (partial(encode_jpeg2000, mct=True), uid.JPEG2000Lossless, "YBR_RCT", False),
        (encode_jpeg2000, uid.JPEG2000Lossless, "RGB", False),
        (encode_jpeg, uid.JPEGBaseline8Bit, "YBR_FULL_422", False),
        (encode_jpeg, uid.JPEGBaseline8Bit, "RGB", True),
        (imagecodecs.jpegls_encode, uid.JPEGLSLossless, "RGB", True),
        (imagecodecs.htj2k_encode, uid.HTJ2KLossless, "YBR_RCT", True),
        (np.ndarray.tobytes, uid.ExplicitVRLittleEndian, "RGB", False),
    ],
)
def test_codecs_and_colour_spaces(tmp_path, encode, syntax, photometric, is_corrected):
    frames = [encode(tile) for tile in cut_tiles(SECTION)]
    path = write_dicom(tmp_path / "a.dcm", frames, syntax, photometric)
    assert_shows(path, max_error=3)
    header = probe_slide(path)
    assert (header.format, header.mpp) == ("dicom", pytest.approx(0.5))
    assert (header.decoding is not None) == is_corrected
    with Slide(path) as slide:
        assert isinstance(slide.select_level(1), TiledLevel), "it is not read through OpenSlide"


@pytest.mark.parametrize("options", [{"has_offsets": False}, {"fragments": 3}])
def test_frames_without_offsets_or_in_fragments(tmp_path, options):
    assert_shows(write_dicom(tmp_path / "a.dcm", FRAMES, uid.JPEGLSLossless, "RGB", **options))


def test_real_series_has_the_pixels_of_openslide():
    path = max(require_data_file("slides/dicom_camelyon_jpeg").glob("*.dcm"), key=os.path.getsize)
    with Slide(path) as slide, openslide.OpenSlide(path) as handle:
        level = slide.select_level(1)
        assert isinstance(level, TiledLevel)
        assert slide.header.decoding is None, "its cache keys would change"
        side_px = min(handle.dimensions) // 2 * 2
        for size_px in (side_px, side_px // 2):
            actual = level.read_region(0, 0, side_px, size_px)
            expected = OpenSlideLevel(path, handle, 0).read_region(0, 0, side_px, size_px)
            np.testing.assert_array_equal(actual, expected)


def test_jpeg_xl_frames(tmp_path):
    frames = [imagecodecs.jpegxl_encode(tile) for tile in cut_tiles(SECTION)]
    path = write_dicom(tmp_path / "a.dcm", frames, uid.HTJ2KLossless, "RGB")
    # pydicom cannot write this syntax. Its UID has the same length as the one that it replaces.
    syntax = b"1.2.840.10008.1.2.4.110"
    path.write_bytes(path.read_bytes().replace(uid.HTJ2KLossless.encode(), syntax))
    assert_shows(path)


def test_series_opens_from_its_label_and_never_shows_it(tmp_path):
    write = partial(write_dicom, syntax=uid.JPEGLSLossless, photometric="RGB")
    black_frames = [imagecodecs.jpegls_encode(np.zeros((TILE_PX, TILE_PX, 3), np.uint8))] * 9
    label_type = ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]
    label_path = write(tmp_path / "a.dcm", black_frames, ImageType=label_type)
    with pytest.raises(SlideError, match="no whole-slide image"):
        read_header(label_path)
    write(tmp_path / "b.dcm", black_frames, SeriesInstanceUID="1.2.4")
    for index, frames in enumerate((FRAMES[:4], FRAMES[4:]), 1):
        write(
            tmp_path / f"c{index}.dcm", frames, ConcatenationUID="1.5", InConcatenationNumber=index
        )
    reduced = shrink_image(SECTION, 4) - 1
    size = {"TotalPixelMatrixRows": 80, "TotalPixelMatrixColumns": 96}
    write(tmp_path / "d.dcm", encode_frames(reduced), **size)
    assert_shows(label_path)
    assert (read_square(label_path, downsample=4) == reduced[:, :80]).all()


def test_z_stack_and_non_square_pixels(tmp_path):
    frames = [
        tile.tobytes() for rgb in (blur_image(SECTION, 2), SECTION) for tile in cut_tiles(rgb)
    ]
    write = partial(write_dicom, tmp_path / "a.dcm", frames, uid.ExplicitVRLittleEndian, "RGB")
    assert_shows(write(TotalPixelMatrixFocalPlanes=2))
    header = read_header(write(TotalPixelMatrixFocalPlanes=2, PixelSpacing=[0.001, 0.0005]))
    assert (header.mpp, header.height_px) == (pytest.approx(0.5), 640)


def test_sparse_frames_are_placed_by_position(tmp_path):
    indices = [8, 4, 1, 2, 7, 5, 3, 6]
    positions = [
        build_dataset(
            ColumnPositionInTotalImagePixelMatrix=1 + index % 3 * TILE_PX,
            RowPositionInTotalImagePixelMatrix=1 + index // 3 * TILE_PX,
        )
        for index in indices
    ]
    path = write_dicom(
        tmp_path / "a.dcm",
        [FRAMES[index] for index in indices],
        uid.JPEGLSLossless,
        "RGB",
        DimensionOrganizationType="TILED_SPARSE",
        PerFrameFunctionalGroupsSequence=[
            build_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ],
    )
    expected = SECTION.copy()
    expected[:TILE_PX, :TILE_PX] = 255
    assert_shows(path, expected, max_error=0.1)


def test_unsupported_codec_is_named_and_truncation_is_reported(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", FRAMES, uid.RLELossless, "RGB")
    with pytest.raises(SlideError, match="codec RLE Lossless") as error:
        probe_slide(path)
    assert error.value.code is SlideFailureCode.UNSUPPORTED_FORMAT
    for has_offsets in (True, False):
        write_dicom(path, FRAMES, uid.JPEGLSLossless, "RGB", has_offsets=has_offsets)
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(SlideError, match="truncated"):
            probe_slide(path)
