"""CZI, VSI, iSyntax and OME-Zarr."""

import json
import shutil

import numpy as np
import pytest
import zarr

from molpath_platform import read_tiles
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.discovery import find_slides, resolve_slide_files
from molpath_platform.slides.probe import probe_slide
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.slides.formats.test_colours import DATA_DIRECTORY
from molpath_platform_tests.slides.formats.writers import (
    SECTION,
    assert_shows,
    blur_image,
    draw_section,
    read_header,
    write_czi,
    write_tiff,
    write_vsi,
    write_zarr,
    write_zarr_image,
)
from molpath_platform_tests.slides.images import load_rgb

PLANES = SECTION.transpose(2, 0, 1)
LABEL = np.zeros((600, 500, 3), np.uint8)


@pytest.mark.parametrize("is_jpegxr", [True, False])
@pytest.mark.parametrize("bit_count", [8, 14, 16])
def test_czi_codecs_and_bit_depths(tmp_path, is_jpegxr, bit_count):
    path = write_czi(tmp_path / "a.czi", is_jpegxr=is_jpegxr, bit_count=bit_count)
    assert_shows(path)
    assert probe_slide(path).mpp == pytest.approx(0.5)


def test_unscanned_glass_of_a_czi_is_white(tmp_path):
    path = write_czi(tmp_path / "a.czi", gap_px=3000)
    assert (read_tiles(path, [(100, 0), (1500, 0)], 224)[:, :, 60:] == 255).all()


def test_damaged_czi_is_reported(tmp_path):
    path = write_czi(tmp_path / "a.czi")
    content = path.read_bytes()
    path.write_bytes(content.replace(b"WMPHOTO", bytes(7), 1))
    with pytest.raises(SlideError, match="cannot be decoded"):
        read_tiles(path, [(0, 0)])
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(SlideError, match="truncated"):
        probe_slide(path)


def test_uncalibrated_czi_has_no_mpp(tmp_path):
    assert read_header(write_czi(tmp_path / "a.czi", mpp=1.0)).mpp is None


def test_second_czi_scene_is_read():
    source = load_rgb(DATA_DIRECTORY / "source.png")
    assert_shows(DATA_DIRECTORY / "libczi_scenes.czi", source[:128, :128], corner=(3584, 0))


@pytest.mark.parametrize("name", ["libczi_fluorescence.czi", "vsi-ets-test-jpg2k.vsi"])
def test_fluorescence_opens_and_is_not_brightfield(name):
    path = require_data_file(f"slides/{name}") if name.endswith("vsi") else DATA_DIRECTORY / name
    with pytest.raises(SlideError, match="Not H&E") as error:
        probe_slide(path)
    assert error.value.code is SlideFailureCode.NOT_BRIGHTFIELD


def test_vsi_shows_its_scans_and_never_its_label_or_overview(tmp_path):
    second_section = draw_section(1, 200, 200)
    layers = [
        (1, "Label", LABEL, 0.5),
        (10000, "Overview", np.vstack([LABEL, LABEL]), 2.7),
        (10002, "20x_BF_01", SECTION, 0.5),
        (10005, "20x_BF_02", second_section, 0.5),
    ]
    path = write_vsi(tmp_path / "a.vsi", layers)
    assert_shows(path, max_error=3)
    assert_shows(path, second_section, max_error=3, corner=(3584, 0))
    header = probe_slide(path)
    assert (header.format, header.mpp, header.skipped_images) == ("olympus", 0.5, ())
    (slide,) = find_slides(tmp_path)
    assert len(slide.companions) == 4
    assert resolve_slide_files(path) == slide

    for stack in ("stack10002", "stack10005"):
        shutil.rmtree(tmp_path / "_a_" / stack)
    with pytest.raises(SlideError, match="only label or overview"):
        probe_slide(path)
    shutil.rmtree(tmp_path / "_a_")
    with pytest.raises(SlideError, match="directory _a_, which is missing"):
        probe_slide(path)


def test_corrupt_isyntax_is_unreadable(tmp_path):
    (tmp_path / "a.isyntax").write_bytes(b"not a slide")
    with pytest.raises(SlideError, match=r"Unreadable \(.*XmlHeader"):
        probe_slide(tmp_path / "a.isyntax")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zarr_format": 3, "mpp": 500, "unit": "nanometer"},
        {"pixels": SECTION, "axes": "yxc"},
        {"pixels": PLANES.astype(">u2") << 4},
        {"pixels": PLANES[::-1], "omero": {"channels": [{"label": name} for name in "BGR"]}},
        {
            "pixels": np.stack([blur_image(SECTION, 2).transpose(2, 0, 1), PLANES], 1)[None],
            "axes": "tczyx",
        },
    ],
)
def test_ome_zarr_layouts(tmp_path, options):
    path = write_zarr(tmp_path / "a.ome.zarr", **options)
    assert_shows(path, max_error=0.1)
    (slide,) = find_slides(tmp_path)
    assert slide.slide_id == "a"
    assert probe_slide(slide.path).mpp == pytest.approx(0.5)


@pytest.mark.parametrize("options", [{"unit": None}, {"mpp": 1}])
def test_uncalibrated_ome_zarr_has_no_mpp(tmp_path, options):
    assert read_header(write_zarr(tmp_path / "a.zarr", **options)).mpp is None


def test_bioformats2raw_layout_never_shows_its_label(tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    write_zarr_image(root.create_group("0"), LABEL.transpose(2, 0, 1), name="label image")
    write_zarr_image(root.create_group("1"), PLANES)
    assert_shows(tmp_path / "a.zarr")
    assert read_header(tmp_path / "a.zarr").width_px == SECTION.shape[1]


def test_zarr_with_pickled_chunks_is_refused(tmp_path):
    metadata_path = write_zarr(tmp_path / "a.zarr") / "0" / ".zarray"
    metadata = json.loads(metadata_path.read_text()) | {"compressor": {"id": "pickle"}}
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(SlideError, match="pickle"):
        probe_slide(tmp_path / "a.zarr")


def test_only_zarr_images_without_an_original_are_slides(tmp_path):
    write_zarr(tmp_path / "a.ome.zarr")
    write_zarr(tmp_path / "b.zarr")
    write_tiff(tmp_path / "b.tif")
    zarr.open_group(tmp_path / "features.zarr", mode="w")
    assert [slide.path.name for slide in find_slides(tmp_path)] == [".zattrs", "b.tif"]
    assert [slide.slide_id for slide in find_slides(tmp_path / "a.ome.zarr")] == ["a"]


def test_every_chunk_of_a_large_zarr_is_in_its_identity(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", np.tile(PLANES, (1, 2, 2)))
    (slide,) = find_slides(tmp_path)
    assert len(slide.paths) < 70
    unhashed_path = next(chunk for chunk in path.glob("0/[0-9]*") if chunk not in slide.paths)
    unhashed_path.write_bytes(b"")
    assert find_slides(tmp_path)[0].listing_digest != slide.listing_digest
