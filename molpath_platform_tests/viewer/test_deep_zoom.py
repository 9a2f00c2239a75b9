"""The Deep Zoom pyramid shows each pixel where the tables' coordinates say it is."""

from functools import partial
from itertools import product

import cv2
import numpy as np
import openslide
import psutil
import pytest
import simplejpeg
import tifffile
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.viewer.deep_zoom import TILE_PX, DeepZoomImage
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.slides.formats import writers
from molpath_platform_tests.viewer.helpers import write_leica_slide


def render_tile(image, level, column, row):
    return image.render_tile(level, column, row, None, partial(render_tile, image))


def render_level(image, downsample):
    level = image.max_level - downsample.bit_length() + 1
    extent_px = TILE_PX * downsample
    columns = range(-(-image.header.width_px // extent_px))
    rows = range(-(-image.header.height_px // extent_px))
    tiles = [[render_tile(image, level, column, row) for column in columns] for row in rows]
    return np.vstack([np.hstack(list(map(simplejpeg.decode_jpeg, row))) for row in tiles])


def locate_dark_centre(rgb):
    """Return the centroid of the dark area, with pixel edges at integer coordinates."""
    darkness = np.clip(1 - cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) / 250, 0, 1)
    moments = cv2.moments(np.where(darkness > 0.04, darkness, 0))
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5


@pytest.mark.parametrize("downsamples", [(1,), (1, 4), (1, 3)])
def test_every_level_places_a_mark_within_half_a_pixel(tmp_path, downsamples):
    rgb = np.full((1301, 4603, 3), 255, np.uint8)
    rgb[960:1152, 3984:4176] = 0
    write_pyramid(tmp_path / "a.svs", rgb, 0.5, downsamples=downsamples)
    image = DeepZoomImage(tmp_path / "a.svs", apply_icc=False)
    for downsample in (2, 4, 8, 32):
        actual = render_level(image, downsample)
        assert actual.shape[:2] == (-(-1301 // downsample), -(-4603 // downsample))
        expected = np.array([4080, 1056]) / downsample
        assert locate_dark_centre(actual) == pytest.approx(expected, abs=0.5)
    assert simplejpeg.decode_jpeg(render_tile(image, 0, 0, 0)).shape == (1, 1, 3)


def test_real_slide_has_the_tiles_of_openslide():
    path = require_data_file("slides/CMU-1-Small-Region.svs")
    image = DeepZoomImage(path, apply_icc=False)
    generator = DeepZoomGenerator(openslide.OpenSlide(path), TILE_PX, overlap=0)
    assert image.max_level == generator.level_count - 1
    for level, (column_count, row_count) in enumerate(generator.level_tiles):
        for address in product(range(column_count), range(row_count)):
            expected_size = generator.get_tile_dimensions(level, address)
            assert image.compute_tile_size(level, *address) == expected_size
        assert image.compute_tile_size(level, column_count, 0) is None
    for level, address in ((image.max_level, (2, 2)), (image.max_level - 1, (1, 1))):
        actual = simplejpeg.decode_jpeg(render_tile(image, level, *address))
        assert cv2.absdiff(actual, np.asarray(generator.get_tile(level, address))).mean() < 8


def test_scan_bounds_do_not_move_the_pixels_and_the_macro_image_is_absent(tmp_path):
    rgb = np.full((384, 512, 3), 255, np.uint8)
    rgb[96:160, 224:288] = 60
    image = DeepZoomImage(write_leica_slide(tmp_path / "a.scn", rgb, (1100, 700)), apply_icc=True)
    assert image.bounds == (1100, 700, 1612, 1084)
    for downsample in (1, 4):
        expected = np.array([1100 + 256, 700 + 128]) / downsample
        actual = locate_dark_centre(render_level(image, downsample))
        assert actual == pytest.approx(expected, abs=0.25)
    thumbnail = simplejpeg.decode_jpeg(image.render_thumbnail(256))
    assert thumbnail.shape == (192, 256, 3)
    assert locate_dark_centre(thumbnail) == pytest.approx((128, 64), abs=0.25)


def write_png(path):
    Image.fromarray(writers.SECTION).save(path)


def write_dicom(path):
    frames = list(map(writers.encode_jpeg2000, writers.cut_tiles(writers.SECTION)))
    writers.write_dicom(path, frames, "1.2.840.10008.1.2.4.90", "RGB")


def write_vsi(path):
    layers = [
        (1, "Label", np.zeros((640, 640, 3), np.uint8), 3),
        (10001, "20x", writers.SECTION, 0.5),
    ]
    writers.write_vsi(path, layers)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.png", write_png),
        ("a.ome.tif", writers.write_tiff),
        ("a.czi", writers.write_czi),
        ("a.zarr", writers.write_zarr),
        ("a.dcm", write_dicom),
        ("a.vsi", write_vsi),
    ],
)
def test_formats(tmp_path, name, write):
    write(tmp_path / name)
    image = DeepZoomImage(tmp_path / name, apply_icc=True)
    for downsample in (1, 4):
        expected = writers.shrink_image(writers.SECTION, downsample)
        assert cv2.absdiff(render_level(image, downsample), expected).mean() < 8


def test_all_scenes_are_shown_without_the_label(tmp_path):
    scenes = [("1", writers.SECTION, 0.5), ("label", np.zeros((700, 600, 3), np.uint8), 0.5)]
    scenes.append(("2", writers.draw_section(1, 256, 256), 0.5))
    image = DeepZoomImage(writers.write_ome_scenes(tmp_path / "a.ome.tif", scenes), apply_icc=True)
    actual = render_level(image, 8)
    assert actual.min() > 20
    expected = writers.shrink_image(scenes[2][1], 8)
    assert cv2.absdiff(actual[:32, 3584 // 8 :], expected).mean() < 10


def test_corrupt_tile_is_grey_and_the_file_is_closed_with_the_image(tmp_path):
    path = tmp_path / "a.svs"
    write_pyramid(path, np.full((480, 960, 3), 220, np.uint8), 0.5, downsamples=(1,))
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[3])
        file.write(bytes(tiff.pages[0].databytecounts[3]))
    image = DeepZoomImage(path, apply_icc=False)
    assert render_level(image, 1)[100, [100, 900], 0] == pytest.approx([220, 128], abs=2)
    del image
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
