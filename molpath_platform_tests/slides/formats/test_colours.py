"""Colour spaces, bit depths, codecs and ICC profiles."""

import struct
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from molpath_platform import read_tiles
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.pixel_formats import detect_ycbcr, infer_significant_bits
from molpath_platform.slides.probe import probe_slide
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.slides.formats.writers import (
    GLASS_PX,
    SECTION,
    assert_shows,
    convert_to_ycbcr,
    cut_tiles,
    describe_ome,
    encode_jpeg2000,
    read_header,
    read_square,
    write_tiff,
)
from molpath_platform_tests.slides.images import load_rgb

DATA_DIRECTORY = Path(__file__).with_name("data")
SVS_DESCRIPTION = "Aperio Image Library v12\n384x320 (128x128)|AppMag = 20|MPP = 0.5"


@pytest.mark.parametrize(
    ("name", "max_error"),
    [
        ("bioformats_jpeg2000.ome.tif", 0.1),
        ("bioformats_planar_jpeg.ome.tif", 3),
        ("bioformats_channels.ome.tif", 0.1),
        ("bioformats_z_stack.ome.tif", 0.1),
        ("bioformats_jpeg_1.dcm", 3),
        ("bioformats_jpeg2000_0.dcm", 1),
        ("libvips_jpeg2000.tif", 1),
        ("libvips_webp.tif", 3),
        ("libczi_12_bit.czi", 0.1),
        ("libczi_z_stack.czi", 0.1),
        ("libczi_scenes.czi", 0.1),
    ],
)
def test_files_of_other_libraries_show_their_source(name, max_error):
    assert_shows(DATA_DIRECTORY / name, load_rgb(DATA_DIRECTORY / "source.png"), max_error)
    expected_mpp = None if name == "bioformats_jpeg2000.ome.tif" else pytest.approx(0.5)
    assert probe_slide(DATA_DIRECTORY / name).mpp == expected_mpp


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.svs"])
@pytest.mark.parametrize("compression", [33003, 33004, 33005, 34712])
@pytest.mark.parametrize(("is_ycbcr", "mct"), [(False, False), (False, True), (True, False)])
def test_jpeg2000_has_right_colours_whatever_its_tag(tmp_path, name, compression, is_ycbcr, mct):
    options = {"description": SVS_DESCRIPTION} if name == "a.svs" else {}
    stored = convert_to_ycbcr(SECTION) if is_ycbcr else SECTION
    encode = partial(encode_jpeg2000, mct=mct)
    path = write_tiff(tmp_path / name, stored, encode, compression=compression, **options)
    assert_shows(path)
    assert read_header(path).mpp == 0.5


@pytest.mark.parametrize(
    ("name", "compression", "is_ycbcr"), [("a.ome.tif", 33003, False), ("a.tif", 33004, True)]
)
def test_jpeg2000_without_glass_has_right_colours(tmp_path, name, compression, is_ycbcr):
    dark_tissue = SECTION[GLASS_PX:, GLASS_PX:] // 4 * 3
    stored = convert_to_ycbcr(dark_tissue) if is_ycbcr else dark_tissue
    path = write_tiff(tmp_path / name, stored, encode_jpeg2000, compression=compression)
    assert_shows(path, dark_tissue)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
@pytest.mark.parametrize("stored_space", ["rgb", "ycbcr"])
@pytest.mark.parametrize("photometric", [2, 6])
def test_jpeg_has_right_colours_whatever_its_tag(tmp_path, name, stored_space, photometric):
    def encode(tile):
        return imagecodecs.jpeg8_encode(tile, 95, outcolorspace=stored_space, subsampling="444")

    path = write_tiff(tmp_path / name, SECTION, encode, compression="jpeg", subsampling=(1, 1))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(photometric)
    assert_shows(path, max_error=2)


def test_jpeg_without_glass_follows_its_markers(tmp_path):
    dark_tissue = SECTION[GLASS_PX:, GLASS_PX:] // 4 * 3
    path = write_tiff(tmp_path / "a.ome.tif", dark_tissue, compression="jpeg")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    assert_shows(path, dark_tissue, max_error=3)


def test_uncompressed_ycbcr_is_converted(tmp_path):
    options = {"photometric": "ycbcr", "subsampling": (1, 1), "tile": None}
    assert_shows(write_tiff(tmp_path / "a.tif", convert_to_ycbcr(SECTION), **options))


@pytest.mark.parametrize("codec", ["webp", "jpegxl", "zstd", "png", "jpegxr", "lzma"])
def test_pyramid_codecs_that_openslide_lacks(tmp_path, codec):
    assert_shows(write_tiff(tmp_path / "a.tif", compression=codec), max_error=3)


def test_unknown_codec_is_named(tmp_path):
    path = write_tiff(tmp_path / "a.tif")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)
    with pytest.raises(SlideError, match="compression JBIG") as error:
        probe_slide(path)
    assert error.value.code is SlideFailureCode.UNSUPPORTED_FORMAT
    assert "copy" not in str(error.value).lower()


@pytest.mark.parametrize(
    ("order", "channels"),
    [
        ([0, 1, 2], {}),
        ([2, 1, 0], {"Name": ["Blue", "Green", "Red"]}),
        ([2, 0, 1], {"Color": [65535, -16776961, 16711935]}),
    ],
)
def test_three_planes_are_read_as_rgb(tmp_path, order, channels):
    planes = SECTION.transpose(2, 0, 1)[order]
    metadata = describe_ome("CYX", Channel=channels)
    assert_shows(
        write_tiff(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=metadata)
    )


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_fluorescence_planes_are_not_brightfield(tmp_path, channel_count):
    planes = np.stack([(242 - SECTION[..., 0]).astype(np.uint16) * 9] * channel_count)
    options = {"photometric": "minisblack", "metadata": describe_ome("CYX")}
    with pytest.raises(SlideError, match="Not H&E"):
        probe_slide(write_tiff(tmp_path / "a.ome.tif", planes, **options))


@pytest.mark.parametrize(
    ("bits", "declared_bits"), [(12, 12), (12, 16), (16, 12), (10, 16), (14, 14), (11, 11), (8, 16)]
)
def test_samples_are_scaled_by_their_significant_bits(tmp_path, bits, declared_bits):
    pixels = SECTION.astype(np.uint16) << (bits - 8)
    metadata = describe_ome(SignificantBits=declared_bits)
    assert_shows(write_tiff(tmp_path / "a.ome.tif", pixels, metadata=metadata))


def test_twelve_bits_without_metadata(tmp_path):
    pixels = SECTION.astype(np.uint16) << 4
    assert_shows(write_tiff(tmp_path / "a.tif", pixels))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    assert_shows(tmp_path / "a.png")
    assert read_header(tmp_path / "a.png").decoding == "12 significant bits"


@given(bits=st.sampled_from([8, 10, 12, 14, 16]), exposure=st.floats(0.4, 1))
def test_bit_depth_does_not_depend_on_exposure_or_fill(bits, exposure):
    pixels = (SECTION[::4, ::4] * exposure * 2 ** (bits - 8)).astype(np.uint16)
    pixels[:8] = 65535
    assert infer_significant_bits([pixels]) == bits


def test_colour_space_of_real_tiles_is_never_misjudged():
    paths = sorted(require_data_file("tiles").rglob("*.jpg"))[::6]
    tiles = [load_rgb(path) for path in paths]
    assert len(tiles) > 100
    assert True not in [detect_ycbcr([tile]) for tile in tiles]
    assert False not in [detect_ycbcr([convert_to_ycbcr(tile)]) for tile in tiles]
    assert detect_ycbcr(cut_tiles(convert_to_ycbcr(np.vstack(tiles[::10])))) is True


def build_linear_profile():
    """Return the sRGB profile with a gamma of 1."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    (offset,) = struct.unpack_from(">I", profile, profile.index(b"rTRC") + 4)
    profile[offset : offset + 12] = b"curv" + bytes(8)
    return bytes(profile)


def apply_srgb_gamma(rgb):
    return np.rint(255 * (1.055 * (rgb / 255) ** (1 / 2.4) - 0.055))


@pytest.mark.parametrize("name", ["a.svs", "a.tif", "a.ome.tif", "a.png"])
def test_icc_profile_is_applied_only_on_request(tmp_path, name):
    path = tmp_path / name
    if name == "a.png":
        Image.fromarray(SECTION).save(path, icc_profile=build_linear_profile())
    else:
        options = {"description": SVS_DESCRIPTION} if name == "a.svs" else {}
        write_tiff(path, iccprofile=build_linear_profile(), **options)
    assert_shows(path)
    (actual,) = read_tiles(path, [(0, 0)], 320, slide_mpp=0.5, apply_icc=True)
    np.testing.assert_allclose(actual, apply_srgb_gamma(SECTION[:, :320]), atol=1)


def test_absent_icc_profile_is_ignored_and_invalid_one_is_reported(tmp_path):
    actual = read_square(write_tiff(tmp_path / "a.ome.tif"), apply_icc=True)
    assert (actual == SECTION[:, :320]).all()
    path = write_tiff(tmp_path / "b.ome.tif", iccprofile=bytes(200))
    assert_shows(path)
    with pytest.raises(SlideError, match="ICC profile is invalid"):
        read_square(path, apply_icc=True)
