"""Pixel sizes, scenes and focal planes."""

import cv2
import numpy as np
import pytest
import tifffile

from molpath_platform import read_tiles
from molpath_platform.errors import SlideError
from molpath_platform.slides.slide import Slide
from molpath_platform_tests.slides.formats.writers import (
    SECTION,
    assert_shows,
    blur_image,
    describe_ome,
    draw_section,
    read_header,
    read_square,
    shrink_image,
    write_ome_scenes,
    write_tiff,
)

LABEL = np.zeros((700, 600, 3), np.uint8)


@pytest.mark.parametrize("mpp_y", [1.0, 0.6, 0.25])
@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
def test_non_square_pixels_are_resampled(tmp_path, name, mpp_y):
    section = blur_image(draw_section(height=360), 1.5)
    stored = cv2.resize(section, None, fx=1, fy=0.5 / mpp_y, interpolation=cv2.INTER_AREA)
    options = {"resolution": (20_000, 10_000 / mpp_y)}
    if name == "a.ome.tif":
        options = {"metadata": describe_ome(PhysicalSizeY=mpp_y)}
    path = write_tiff(tmp_path / name, stored, **options)
    assert_shows(path, section, max_error=2)
    assert_shows(path, section[120:, 120:], max_error=2, corner=(120, 120))
    with Slide(path) as slide:
        assert (slide.header.mpp, slide.header.height_px) == (0.5, 360)
        assert slide.y_scale == pytest.approx(mpp_y / 0.5, rel=1e-4)


def test_nearly_square_pixels_are_unchanged_and_absurd_ones_refused(tmp_path):
    path = write_tiff(tmp_path / "a.ome.tif", metadata=describe_ome(PhysicalSizeY=0.504))
    assert read_header(path).decoding is None
    path = write_tiff(tmp_path / "b.ome.tif", metadata=describe_ome(PhysicalSizeY=50))
    with pytest.raises(SlideError, match=r"0\.5 × 50 µm"):
        read_header(path)


@pytest.mark.parametrize(
    ("unit", "pixels_per_unit", "expected_mpp"),
    [
        ("micron", 4, 0.25),
        ("um", 4, 0.25),
        ("\\u00B5m", 4, 0.25),
        ("nm", 0.004, 0.25),
        ("mm", 4000, 0.25),
        ("inch", 72, None),
        ("pixel", 1, None),
    ],
)
def test_imagej_scale(tmp_path, unit, pixels_per_unit, expected_mpp):
    path = tmp_path / "a.tif"
    resolution = (pixels_per_unit, pixels_per_unit)
    tifffile.imwrite(path, SECTION, imagej=True, resolution=resolution, metadata={"unit": unit})
    assert read_header(path).mpp == pytest.approx(expected_mpp)
    assert_shows(path)


def test_pixel_size_in_a_wrong_unit_is_absent(tmp_path):
    path = write_tiff(tmp_path / "a.ome.tif", metadata=describe_ome(mpp=0.0005))
    assert read_header(path).mpp is None


def test_mpp_that_contradicts_the_objective_needs_the_slide_table(tmp_path):
    description = "Aperio Image Library v12\n384x320|AppMag = 40|MPP = 1.0"
    svs_path = write_tiff(tmp_path / "a.svs", description=description)
    ome_path = write_tiff(tmp_path / "a.ome.tif", metadata=describe_ome(mpp=1.0))
    instrument = '<Instrument ID="I"><Objective ID="O" NominalMagnification="40"/></Instrument>'
    xml = tifffile.tiffcomment(ome_path).replace("<Image ", f"{instrument}<Image ")
    tifffile.tiffcomment(ome_path, xml.replace("<Pixels ", '<ObjectiveSettings ID="O"/><Pixels '))
    for path in (svs_path, ome_path):
        with pytest.raises(SlideError, match=r"1 µm/px contradicts .* 40x .* `mpp` column"):
            read_tiles(path, [(0, 0)])
        assert read_tiles(path, [(0, 0)], slide_mpp=0.25).shape == (1, 224, 224, 3)


def test_all_scanned_regions_are_read_and_no_label(tmp_path):
    sections = [draw_section(seed, 300 - seed, 256) for seed in (1, 2, 3)]
    scenes = [(f"ScanRegion{index}", rgb, 0.5) for index, rgb in enumerate(sections)]
    scenes += [
        ("label image", LABEL, 0.5),
        ("ScanRegion3", SECTION, 0.5),
        ("a.scn #Macro", LABEL, 9),
    ]
    path = write_ome_scenes(tmp_path / "a.ome.tif", scenes)
    header = read_header(path)
    corners = [(0, 0), (3584, 0), (0, 3584), (3584, 3584)]
    for corner, rgb in zip(corners, [SECTION, *sections], strict=True):
        assert_shows(path, rgb, corner=corner)
    assert header.decoding.endswith("region 4 at (3584, 3584)")
    assert header.skipped_images == ()
    assert read_square(path, 4096, downsample=8).min() > 0


def test_images_that_are_not_further_regions_are_named(tmp_path):
    scenes = [
        ("Series 1", LABEL, None),
        ("2x scan", LABEL, 5.0),
        ("20x scan", SECTION, 0.5),
        ("40x detail", draw_section(1, 200, 200), 0.25),
        ("level 1", shrink_image(SECTION, 2), 1.0),
        ("level 2", shrink_image(SECTION, 4), 0.5),
    ]
    path = write_ome_scenes(tmp_path / "a.ome.tif", scenes)
    assert_shows(path)
    header = read_header(path)
    assert (header.width_px, header.mpp) == (384, 0.5)
    assert header.decoding == "image 3, which is not the largest"
    assert set(header.skipped_images) == {"Series 1", "2x scan", "40x detail", "level 2"}


def test_file_of_a_label_alone_is_refused(tmp_path):
    with pytest.raises(SlideError, match="only label or overview"):
        read_header(write_ome_scenes(tmp_path / "a.ome.tif", [("Label", SECTION, 0.5)]))
    assert_shows(write_ome_scenes(tmp_path / "b.ome.tif", [("macrophage label", SECTION, 0.5)]))


@pytest.mark.parametrize("sharp_index", [0, 1, 3])
@pytest.mark.parametrize("layout", ["ZYXS", "CZYX", "ZCYX", "imagej"])
def test_sharpest_focal_plane_is_read(tmp_path, layout, sharp_index):
    rng = np.random.default_rng(0)
    planes = np.stack([blur_image(SECTION, 1e-3 + abs(z - sharp_index)) for z in range(4)])
    planes = (planes + rng.normal(0, 3, planes.shape)).clip(0, 255).astype(np.uint8)
    path = tmp_path / ("a.tif" if layout == "imagej" else "a.ome.tif")
    if layout == "imagej":
        tifffile.imwrite(path, planes, imagej=True, metadata={"axes": "ZYXS"})
    else:
        stored = planes.transpose(["ZYXS".index(axis) for axis in layout.replace("C", "S")])
        photometric = "rgb" if layout == "ZYXS" else "minisblack"
        write_tiff(path, stored, photometric=photometric, metadata=describe_ome(layout))
    assert_shows(path, planes[sharp_index], max_error=0.1)
    assert read_header(path).decoding == f"focal plane {sharp_index + 1} of 4"


def test_focal_plane_is_chosen_on_tissue_and_not_on_ink(tmp_path):
    def draw_plane(tissue_sigma_px, ink_sigma_px):
        rgb = np.full((1200, 1200, 3), 242, np.uint8)
        rgb[::24] = rgb[1::24] = (10, 10, 10)
        rgb = blur_image(rgb, ink_sigma_px)
        rgb[:800, :800] = blur_image(draw_section(0, 800, 800), tissue_sigma_px)
        return rgb

    planes = np.stack([draw_plane(2, 0.1), draw_plane(0.1, 3)])
    path = write_tiff(tmp_path / "a.ome.tif", planes, metadata=describe_ome("ZYXS"))
    assert read_header(path).decoding == "focal plane 2 of 2"


def test_later_time_points_are_named(tmp_path):
    metadata = describe_ome("TYXS", Name="scan")
    path = write_tiff(tmp_path / "a.ome.tif", np.stack([SECTION, SECTION // 2]), metadata=metadata)
    assert_shows(path)
    assert read_header(path).skipped_images == ("scan, after its first page or time point",)
