"""Measure the shape, intensity, texture and spacing of the nuclei in a label image."""

from typing import TYPE_CHECKING

import cv2
import numpy as np

from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS
from molpath_platform.nuclei.kernels import Float64Array
from molpath_platform.nuclei.label_images import convert_to_rgb
from molpath_platform.nuclei.radial import measure_radial_features
from molpath_platform.nuclei.shape import find_bounding_boxes, measure_shapes
from molpath_platform.nuclei.texture import measure_textures
from molpath_platform.nuclei.voronoi import compute_voronoi_areas
from molpath_platform.slides.levels import PixelArray

if TYPE_CHECKING:
    import polars as pl

_MAX_NUCLEUS_SIDE_UM = 500


def measure_nuclei(rgb: PixelArray, labels: np.ndarray, mpp: float = 0.25) -> pl.DataFrame:
    """Measure each nucleus of a label image.

    Args:
        rgb: uint8 image of shape (height, width, 3).
        labels: Non-negative integers of shape (height, width), with 0 for background. In a boolean
            mask, each 4-connected component is a nucleus.
        mpp: Pixel size in microns, from 0.05 to 4.

    Returns:
        One row per nucleus: `label`, the centroid `x` and `y` in pixels, and the features, with
        lengths in microns. A feature is null if the nucleus is too small or crowded to define it.

    Raises:
        ValueError: An argument has an invalid shape, dtype or range, or a label spans over 500 µm.
    """
    import polars as pl

    label_ids, measurements = compute_measurements(convert_to_rgb(rgb), np.asarray(labels), mpp)
    frame = pl.DataFrame(measurements, list(NUCLEUS_COLUMNS), orient="row", nan_to_null=True)
    return frame.insert_column(0, pl.Series("label", label_ids, pl.Int64))


def compute_measurements(
    rgb: PixelArray, labels: np.ndarray, mpp: float
) -> tuple[np.ndarray, Float64Array]:
    """Measure nuclei into arrays. Arguments and errors are those of `measure_nuclei`.

    Returns:
        The non-zero labels that occur, in ascending order, and their measurements, of shape
        (nucleus_count, len(NUCLEUS_COLUMNS)). Undefined features are NaN.
    """
    _validate_arguments(rgb, labels, mpp)
    mpp = float(mpp)
    label_ids, labels = _compact_labels(labels)
    padded_labels = _pad_image(labels.astype(np.int32, copy=False), cv2.BORDER_CONSTANT)
    padded_grey = _pad_image(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.BORDER_REPLICATE)
    boxes = find_bounding_boxes(padded_labels, len(label_ids) - 1)
    boxes = boxes[boxes[:, 0] > 0]
    if not len(boxes):
        return label_ids[:0], np.empty((0, len(NUCLEUS_COLUMNS)))
    max_side_um = (boxes[:, 2::2] - boxes[:, 1::2]).max() * mpp
    if max_side_um > _MAX_NUCLEUS_SIDE_UM:
        raise ValueError(
            f"a label spans {max_side_um:,.0f} µm, and the limit is {_MAX_NUCLEUS_SIDE_UM} µm. "
            "Give each nucleus a unique label, or pass a boolean mask"
        )

    shape_features = measure_shapes(padded_labels, boxes, mpp)
    radial_features = measure_radial_features(padded_grey, padded_labels, boxes, mpp)
    texture_features = measure_textures(padded_grey, padded_labels, boxes, mpp)
    size_um = (rgb.shape[1] * mpp, rgb.shape[0] * mpp)
    voronoi_areas = compute_voronoi_areas(shape_features[:, :2] * mpp, size_um)
    columns = [shape_features, radial_features, texture_features, voronoi_areas]
    return label_ids[boxes[:, 0]], np.column_stack(columns)


def _validate_arguments(rgb: PixelArray, labels: np.ndarray, mpp: float) -> None:
    if labels.shape != rgb.shape[:2] or labels.dtype.kind not in "iub" or labels.min() < 0:
        raise ValueError(
            f"labels must be non-negative integers, shaped {rgb.shape[:2]} like the image, not "
            f"{labels.dtype} {labels.shape}"
        )
    if not 0.05 <= mpp <= 4:
        raise ValueError(f"mpp must be from 0.05 to 4 µm/px, not {mpp}")


def _compact_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a table of label IDs, and an image of indices into it that are at most its size."""
    if labels.dtype == bool:
        labels = cv2.connectedComponents(labels.astype(np.uint8), connectivity=4)[1]
    max_label = int(labels.max())
    if max_label <= labels.size:
        return np.arange(max_label + 1), labels
    label_ids = np.union1d(labels, np.zeros(1, labels.dtype))
    return label_ids, np.searchsorted(label_ids, labels)


def _pad_image(image: np.ndarray, border_type: int) -> np.ndarray:
    """Add the 1 px border that lets the kernels read neighbours without bounds checks."""
    return cv2.copyMakeBorder(image, 1, 1, 1, 1, border_type)
