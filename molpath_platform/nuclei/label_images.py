"""Read and validate label images, binary masks and RGB arrays."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from molpath_platform.errors import InputError
from molpath_platform.slides.levels import composite_on_white
from molpath_platform.slides.readers.checks import MAX_UNTILED_PX

IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg")
LABEL_SUFFIXES = (".png", ".tif", ".tiff", ".npy")


def read_labels(path: Path) -> np.ndarray:
    """Read a label image or binary mask, and convert it with `convert_to_labels`.

    Args:
        path: A PNG, TIFF or .npy file.

    Raises:
        InputError: The file is unreadable, too large, or not a label image or mask.
    """
    try:
        if path.suffix.lower() == ".npy":
            image = np.load(path, allow_pickle=False)
        else:
            with Image.open(path) as file:
                if file.width * file.height > MAX_UNTILED_PX:
                    raise ValueError("it exceeds 120 megapixels; save it as a tiled TIFF or .npy")
                image = np.asarray(file)
        return convert_to_labels(image)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a label image or a mask ({error}).") from None


def convert_to_labels(image: np.ndarray) -> np.ndarray:
    """Convert an image to consecutive int32 labels, with 0 for background.

    Args:
        image: Array of shape (height, width), or (height, width, 3 or 4) with one colour per
            nucleus. If it has one non-zero value, each 4-connected component is a nucleus.

    Raises:
        ValueError: `image` has another shape, or negative or fractional values.
    """
    if image.ndim == 3 and image.shape[2] in (3, 4):
        colours = image[..., :3].astype(np.int32)
        image = colours @ np.array([1 << 16, 1 << 8, 1], np.int32)
    if image.ndim != 2 or image.min(initial=0) < 0 or (image % 1).any():
        raise ValueError("it must be a 2-D array of non-negative integers, with 0 for background")
    foreground_values = np.unique(image[image > 0])
    if len(foreground_values) <= 1:
        return cv2.connectedComponents((image > 0).view(np.uint8), connectivity=4)[1]
    return np.searchsorted(foreground_values, image, "right").astype(np.int32)


def index_files_by_stem(directory: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """Map the stem of each matching, non-hidden file to its path.

    Args:
        directory: Directory to search recursively.
        suffixes: Lower-case file suffixes to match.

    Raises:
        InputError: `directory` is not a directory.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    return {
        path.stem: path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in suffixes and not path.name.startswith(".")
    }


def convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Validate an image and return it as contiguous RGB, compositing any alpha over white.

    Args:
        image: uint8 array of shape (height, width, 3 or 4).

    Raises:
        ValueError: `image` has another dtype or shape, is empty, or exceeds MAX_UNTILED_PX.
    """
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (3, 4) or not image.size:
        raise ValueError(f"rgb must be uint8 (height, width, 3), not {image.dtype} {image.shape}")
    pixel_count = image.shape[0] * image.shape[1]
    if pixel_count > MAX_UNTILED_PX:
        raise ValueError(
            f"rgb is too large: {pixel_count:,} pixels, and the limit is {MAX_UNTILED_PX:,}. "
            "To process a whole slide, add it to a cohort."
        )
    if image.shape[2] == 4:
        return composite_on_white(Image.fromarray(image))
    return np.ascontiguousarray(image)
