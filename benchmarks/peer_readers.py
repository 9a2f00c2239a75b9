"""Tile readers based on peer libraries, and a script that times one of them.

The script runs in a peer's virtual environment, so this module must not import MolPath. Each
factory takes the slide's `path`, the tile's side in level-0 pixels (`extent_px`) and the side of
the returned tile (`size_px`).
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, TypedDict

import cv2
import numpy as np
import openslide

type ReadTile = Callable[[int, int], Any]
"""A function that returns the tile whose top-left corner is (x, y) in level-0 pixels."""


class TimingRequest(TypedDict):
    """The JSON object that the script reads from standard input."""

    peer: str
    path: str
    extent_px: int
    size_px: int
    xy: list[list[int]]


def create_openslide_reader(path: str, extent_px: int, size_px: int) -> ReadTile:
    """Create a reader that uses OpenSlide and OpenCV's resize, which is faster than Pillow's."""
    slide = openslide.OpenSlide(path)
    level = slide.get_best_level_for_downsample(1.02 * extent_px / size_px)
    side_px = round(extent_px / slide.level_downsamples[level])

    def read_tile(x: int, y: int) -> np.ndarray:
        region = np.asarray(slide.read_region((x, y), level, (side_px, side_px)).convert("RGB"))
        return cv2.resize(region, (size_px, size_px), interpolation=cv2.INTER_AREA)

    return read_tile


def create_cucim_reader(path: str, extent_px: int, size_px: int) -> ReadTile:
    """Create a reader that decodes level 0 with cuCIM on the CPU, with its tile cache enabled."""
    from cucim import CuImage

    CuImage.cache("per_process", memory_capacity=256)
    slide = CuImage(path)

    def read_tile(x: int, y: int) -> np.ndarray:
        region = np.asarray(slide.read_region((x, y), (extent_px, extent_px), 0))
        return cv2.resize(region, (size_px, size_px), interpolation=cv2.INTER_AREA)

    return read_tile


def create_tiatoolbox_reader(path: str, extent_px: int, size_px: int) -> ReadTile:
    """Create a reader that uses TIAToolbox's `WSIReader`."""
    from tiatoolbox.wsicore.wsireader import WSIReader

    reader = WSIReader.open(path)

    def read_tile(x: int, y: int) -> np.ndarray:
        return reader.read_rect((x, y), (size_px, size_px), size_px / extent_px, "baseline")

    return read_tile


def create_lazyslide_reader(path: str, extent_px: int, size_px: int) -> ReadTile:
    """Create a reader that makes the same two wsidata calls as LazySlide's tile dataset."""
    from wsidata import open_wsi

    reader = open_wsi(path, store=None).reader

    def read_tile(x: int, y: int) -> np.ndarray:
        region = reader.get_region(x, y, extent_px, extent_px, level=0)
        return reader.resize_img(region, dsize=(size_px, size_px))

    return read_tile


def create_torchstain_reader(path: str, extent_px: int, size_px: int) -> ReadTile:
    """Create a reader that uses OpenSlide and torchstain's per-tile Macenko normalisation."""
    import torch
    import torchstain

    torch.set_num_threads(1)
    read_tile = create_openslide_reader(path, extent_px, size_px)
    normalizer = torchstain.normalizers.MacenkoNormalizer(backend="torch")

    def read_normalized_tile(x: int, y: int) -> Any:
        try:
            tile = torch.from_numpy(read_tile(x, y)).permute(2, 0, 1).float()
            return normalizer.normalize(tile, stains=False)
        except IndexError, RuntimeError:  # torchstain cannot fit the stain vectors of a pale tile.
            return None

    return read_normalized_tile


_READER_FACTORIES = {
    "openslide": create_openslide_reader,
    "tiatoolbox": create_tiatoolbox_reader,
    "lazyslide": create_lazyslide_reader,
    "torchstain": create_torchstain_reader,
}


def main() -> None:
    """Read a `TimingRequest` from standard input and print the shorter of two CPU times."""
    request: TimingRequest = json.load(sys.stdin)
    create_reader = _READER_FACTORIES[request["peer"]]
    cv2.setNumThreads(1)
    durations_s = []
    for _ in range(2):
        read_tile = create_reader(request["path"], request["extent_px"], request["size_px"])
        start_time = time.process_time()
        for x, y in request["xy"]:
            read_tile(x, y)
        durations_s.append(time.process_time() - start_time)
    print(min(durations_s))


if __name__ == "__main__":
    main()
