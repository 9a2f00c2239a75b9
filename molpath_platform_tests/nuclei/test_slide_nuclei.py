"""Segmentation of the nuclei in a slide's tiles."""

import subprocess
import sys

import numpy as np
import polars as pl
from PIL import Image
from scipy.spatial import KDTree

from molpath_platform import measure_nuclei, segment_nuclei
from molpath_platform.demo.tissue import add_blur
from molpath_platform.devices import WorkerResources
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH
from molpath_platform.nuclei.segment import SegmentationSpec
from molpath_platform.nuclei.slide_nuclei import build_network_segmenter, extract_slide_nuclei
from molpath_platform.slides.slide import Slide
from molpath_platform.streaming.client import NetworkClient
from molpath_platform_tests.methods.helpers import draw_labelled_tissue
from molpath_platform_tests.streaming.helpers import serve_cpu

ONE_THREAD = WorkerResources()


def measure_tiles(path, corners, size_px=256, resources=ONE_THREAD):
    """Return a row for each nucleus in the tiles at `corners`: x, y, area and further columns."""
    spec = SegmentationSpec.from_path(BUNDLED_WEIGHTS_PATH)
    with Slide(path) as slide, NetworkClient(spec, resources) as client:
        segmenter = build_network_segmenter(client.map_chunks, 0.5)
        blocks = extract_slide_nuclei(
            slide, 0.5, np.array(corners), size_px, 0.5, segmenter, None, resources.thread_count
        )
        return np.vstack([block.values for block in blocks])


def test_nucleus_on_tile_border_is_counted_once_with_full_area(tmp_path):
    path = tmp_path / "slide.png"
    rgb, _ = draw_labelled_tissue(0, (1024, 768))
    Image.fromarray(rgb).save(path)
    expected = measure_nuclei(rgb, segment_nuclei(rgb, 0.5), 0.5).filter(
        pl.col("x").is_between(256, 768, "left"), pl.col("y").is_between(256, 512, "left")
    )
    corners = [(x, y) for x in range(256, 768, 128) for y in (256, 384)]
    per_tile = np.vstack([measure_tiles(path, [corner], 128) for corner in corners])
    batched = measure_tiles(path, corners, 128)
    for actual in (per_tile, batched):
        distances_px, nearest_indices = KDTree(actual[:, :2]).query(expected.select("x", "y"))
        assert len(actual) == len(set(nearest_indices)) == len(expected) > 100
        assert distances_px.max() < 0.2
        np.testing.assert_allclose(actual[nearest_indices, 2], expected["area_um2"], rtol=0.03)


def test_threads_and_a_device_server_give_the_same_nuclei(tmp_path):
    path = tmp_path / "slide.png"
    Image.fromarray(np.tile(draw_labelled_tissue(0)[0], (3, 3, 1))).save(path)
    corners = [(0, 0), (768, 768), (1024, 0), (1280, 0), (1024, 256), (1280, 256), (2048, 1024)]
    expected = measure_tiles(path, corners)
    with serve_cpu() as resources:
        actual = measure_tiles(path, corners, resources=resources)
    assert len(expected) > 300
    np.testing.assert_array_equal(actual, expected)


def test_segmentation_worker_does_not_import_torch():
    script = (
        "import sys, molpath_platform.streaming.client, molpath_platform.nuclei.slide_nuclei; "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_nuclei_in_blurred_stripe_are_excluded(tmp_path):
    sharp, _ = draw_labelled_tissue(1)
    blurred = sharp.copy()
    add_blur(blurred, 1.0, np.random.default_rng(0))
    left, right = np.flatnonzero((blurred != sharp).any(axis=(0, 2)))[[20, -20]]

    def count_nuclei_in_stripe(rgb, path):
        Image.fromarray(rgb).save(path)
        x = measure_tiles(path, [(0, 0), (256, 0), (512, 0)])[:, 0]
        return ((x > left) & (x < right)).sum()

    sharp_count = count_nuclei_in_stripe(sharp, tmp_path / "sharp.png")
    blurred_count = count_nuclei_in_stripe(blurred, tmp_path / "blurred.png")
    assert blurred_count < 0.1 * sharp_count
