"""Segment the nuclei of H&E images into label images. Importing it does not load torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.devices import configure_malloc, get_default_device
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH, NETWORK_MPP, STRIDE_PX
from molpath_platform.nuclei.label_images import convert_to_rgb
from molpath_platform.nuclei.watershed import compute_watershed
from molpath_platform.slides.levels import PixelArray
from molpath_platform.streaming.network import Network

type ChunkMapper = Callable[[Iterable[tuple[Any, np.ndarray]]], Iterator[tuple[Any, np.ndarray]]]
"""The `map_chunks` of a client or a feeder of a `SegmentationSpec`'s network."""

MIN_MPP = 0.1
MAX_MPP = 1.0
_WINDOW_PX = 640
_HALO_PX = 40
# These four thresholds were tuned on three TNBC patients held out from a trial training run.
_MIN_LOGIT = 0.0
_MIN_PROMINENCE = 0.18
_MIN_PEAK_DEPTH = 0.5
_MIN_AREA_UM2 = 6.0


@dataclass(frozen=True)
class SegmentationSpec:
    """Identify the segmentation network by its weights file, as a `NetworkSpec`."""

    path: Path
    mtime_ns: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Identify the present content of the file `path`."""
        return cls(path, path.stat().st_mtime_ns)

    def load_network(self, device: str) -> Network:
        """Load the network on the torch device `device`."""
        from molpath_platform.nuclei.network import load_inference_network

        return load_inference_network(self.path, device)


_load_cached_network = lru_cache(maxsize=2)(SegmentationSpec.load_network)


def segment_nuclei(
    rgb: PixelArray,
    mpp: float = 0.25,
    *,
    weights: str | Path | None = None,
    device: str | None = None,
) -> NDArray[np.int32]:
    """Segment the nuclei of an H&E image.

    Args:
        rgb: uint8 image of shape (height, width, 3).
        mpp: Pixel size in microns, from 0.1 to 1.
        weights: A file from `molpath tune-nuclei`. Defaults to the bundled weights.
        device: A torch device name. Defaults to the best available device.

    Returns:
        A label image of shape (height, width): 0 for background, and 1 to n for the nuclei.

    Raises:
        ValueError: `rgb` has an invalid shape or dtype, or `mpp` is out of range.
    """
    from molpath_platform.streaming.feeder import get_feeder

    rgb = convert_to_rgb(rgb)
    configure_malloc()
    device = device or get_default_device()
    spec = SegmentationSpec.from_path(Path(weights or BUNDLED_WEIGHTS_PATH))
    network = _load_cached_network(spec, device)
    map_chunks = partial(get_feeder(device).map_chunks, network)
    ((_, compute_labels),) = segment_images([(None, rgb)], mpp, map_chunks)
    return compute_labels()


def segment_images[K](
    images: Iterable[tuple[K, PixelArray]], mpp: float, map_chunks: ChunkMapper
) -> Iterator[tuple[K, Callable[[], NDArray[np.int32]]]]:
    """Run the network on overlapping windows of each image, which bound its memory.

    Args:
        images: A key and the uint8 (height, width, 3) pixels of each image. They are read ahead.
        mpp: Pixel size in microns, from MIN_MPP to MAX_MPP.
        map_chunks: Runs the network.

    Yields:
        Each key, and a function that computes the image's labels. It may run on any thread.

    Raises:
        ValueError: `mpp` is out of range.
    """
    if not MIN_MPP <= mpp <= MAX_MPP:
        raise ValueError(f"mpp must be from {MIN_MPP} to {MAX_MPP} µm/px, not {mpp}")

    def iterate_windows() -> Iterator[tuple[tuple[K, _WindowLayout], PixelArray]]:
        for key, rgb in images:
            layout = _WindowLayout(rgb.shape[1], rgb.shape[0], mpp)
            yield from (((key, layout), window[None]) for window in layout.split_image(rgb))

    window_maps = []
    for (key, layout), maps in map_chunks(iterate_windows()):
        window_maps.append(maps[0])
        if len(window_maps) == len(layout.windows):
            yield key, partial(_compute_labels, layout, window_maps)
            window_maps = []


class _WindowLayout:
    """Divide an image of `width_px` by `height_px` at `mpp` into the network's input windows."""

    def __init__(self, width_px: int, height_px: int, mpp: float) -> None:
        self.mpp = mpp
        self._size_px = (width_px, height_px)
        self._width, self._height = (
            max(1, round(side_px * mpp / NETWORK_MPP)) for side_px in self._size_px
        )
        self._padded_shape = [side + -side % STRIDE_PX for side in (self._height, self._width)]
        self.windows = list(product(*map(_split_axis, self._padded_shape)))

    def split_image(self, rgb: PixelArray) -> list[np.ndarray]:
        """Resize `rgb` to NETWORK_MPP, and return its windows."""
        interpolation = cv2.INTER_AREA if self.mpp < NETWORK_MPP else cv2.INTER_CUBIC
        resized = cv2.resize(rgb, (self._width, self._height), interpolation=interpolation)
        padded = cv2.copyMakeBorder(
            resized, 0, -self._height % STRIDE_PX, 0, -self._width % STRIDE_PX, cv2.BORDER_REFLECT
        )
        return [padded[rows, columns] for (rows, _), (columns, _) in self.windows]

    def merge_maps(self, window_maps: Sequence[np.ndarray], channel: int) -> np.ndarray:
        """Return one `channel` of the network's `window_maps`, as float32 of the image's size."""
        merged = np.empty(self._padded_shape, np.float32)
        for maps, ((rows, core_rows), (columns, core_columns)) in zip(
            window_maps, self.windows, strict=True
        ):
            merged[rows, columns][core_rows, core_columns] = maps[channel, core_rows, core_columns]
        return cv2.resize(merged[: self._height, : self._width], self._size_px)


def _compute_labels(layout: _WindowLayout, window_maps: Sequence[np.ndarray]) -> NDArray[np.int32]:
    logits = layout.merge_maps(window_maps, 0)
    depths = layout.merge_maps(window_maps, 1)
    # Foreground depths are quantised to levels 1 to 255. Level 0 is background.
    levels = cv2.max(cv2.convertScaleAbs(cv2.max(depths, 0.0), alpha=255), 1)
    foreground = cv2.compare(logits, np.full_like(logits, _MIN_LOGIT), cv2.CMP_GT)
    return compute_watershed(
        cv2.bitwise_and(levels, foreground),
        255 * _MIN_PROMINENCE,
        255 * _MIN_PEAK_DEPTH,
        _MIN_AREA_UM2 / layout.mpp**2,
    )


def _split_axis(length_px: int) -> list[tuple[slice, slice]]:
    """Split an axis into windows of nearly equal length.

    Returns:
        For each window, its slice of the axis including the halo, and the slice of that window
        which excludes the halo.
    """
    window_count = -(-length_px // _WINDOW_PX)
    step_px = -(-length_px // (window_count * STRIDE_PX)) * STRIDE_PX
    windows = []
    for start in range(0, length_px, step_px):
        leading_halo_px = min(start, _HALO_PX)
        window = slice(start - leading_halo_px, start + step_px + _HALO_PX)
        core = slice(leading_halo_px, leading_halo_px + step_px)
        windows.append((window, core))
    return windows
