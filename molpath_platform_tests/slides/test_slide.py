"""File formats and level selection."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from molpath_platform import read_tiles
from molpath_platform.slides.slide import Slide
from molpath_platform_tests.helpers.data import require_data_file


def test_level_selection_tolerates_inexact_downsample():
    with Slide(require_data_file("slides/CropBreastSlide.tiff")) as slide:
        assert slide.select_level(4).downsample == pytest.approx(4.002, abs=1e-3)


def test_lossless_formats_round_trip(tmp_path, source_rgb):
    rgba = np.dstack([source_rgb, np.full(source_rgb.shape[:2], 255, np.uint8)])
    rgba[:100, :100] = 0
    ome_path = tmp_path / "pyramid.ome.tif"
    ome_metadata = {
        "PhysicalSizeX": 250,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 250,
        "PhysicalSizeYUnit": "nm",
    }
    with tifffile.TiffWriter(ome_path) as tiff:
        tiff.write(
            source_rgb, tile=(256, 256), subifds=1, compression="zlib", metadata=ome_metadata
        )
        tiff.write(source_rgb[::4, ::4], tile=(256, 256), subfiletype=1)
    resolution_tags = {"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(
        tmp_path / "strips.tif", source_rgb, compression="lzw", rowsperstrip=50, **resolution_tags
    )
    tifffile.imwrite(
        tmp_path / "planar.tif",
        source_rgb.transpose(2, 0, 1),
        photometric="rgb",
        planarconfig="separate",
        **resolution_tags,
    )
    tifffile.imwrite(tmp_path / "uint16.tif", source_rgb.astype(np.uint16) * 257, **resolution_tags)
    tifffile.imwrite(tmp_path / "rgba.tif", rgba, **resolution_tags)
    Image.fromarray(rgba).save(tmp_path / "rgba.png")

    for path in tmp_path.iterdir():
        slide_mpp = 0.25 if path.suffix == ".png" else None
        corner, interior = read_tiles(path, [(0, 0), (700, 500)], 100, 0.25, slide_mpp=slide_mpp)
        expected_corner = 255 if path.stem == "rgba" else source_rgb[:100, :100]
        assert (interior == source_rgb[500:600, 700:800]).all(), path
        assert (corner == expected_corner).all(), path
    (downsampled,) = read_tiles(ome_path, [(0, 0)], 100, 1.0)
    assert (downsampled == source_rgb[:400:4, :400:4]).all()
