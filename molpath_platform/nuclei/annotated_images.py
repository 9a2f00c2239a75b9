"""Read training examples from a directory of images and a directory of nucleus masks."""

from pathlib import Path

import numpy as np
from PIL import Image

from molpath_platform.errors import InputError, format_list
from molpath_platform.nuclei.augmentation import TrainingExample
from molpath_platform.nuclei.label_images import (
    IMAGE_SUFFIXES,
    LABEL_SUFFIXES,
    index_files_by_stem,
    read_labels,
)
from molpath_platform.slides.levels import composite_on_white

MAX_SIDE_PX = 8192


def read_examples(
    image_directory: Path, mask_directory: Path, mpp: float
) -> dict[str, TrainingExample]:
    """Read each image with the mask of the same file stem.

    Args:
        image_directory: Directory of PNG, TIFF or JPEG images.
        mask_directory: Directory of label images or binary masks, as PNG, TIFF or .npy.
        mpp: Pixel size of the images, in microns.

    Returns:
        The examples, keyed by file stem.

    Raises:
        InputError: There are no images, a mask is missing, or a file is invalid.
    """
    image_paths = index_files_by_stem(image_directory, IMAGE_SUFFIXES)
    mask_paths = index_files_by_stem(mask_directory, LABEL_SUFFIXES)
    if not image_paths:
        raise InputError(f"{image_directory} contains no PNG, TIFF or JPEG image.")
    if unmatched_stems := image_paths.keys() - mask_paths.keys():
        raise InputError(
            f"{mask_directory} contains no mask for {format_list(sorted(unmatched_stems))}. "
            "Each image "
            "needs a PNG, TIFF or .npy mask of the same name."
        )
    return {stem: _read_example(path, mask_paths[stem], mpp) for stem, path in image_paths.items()}


def _read_example(image_path: Path, mask_path: Path, mpp: float) -> TrainingExample:
    try:
        with Image.open(image_path) as image:
            if max(image.size) > MAX_SIDE_PX:
                raise InputError(
                    f"{image_path} is too large: {image.width} × {image.height} px, and the limit "
                    f"is {MAX_SIDE_PX:,} px per side. Split it into smaller images."
                )
            rgb = composite_on_white(image)
    except OSError as error:
        raise InputError(f"{image_path} is not a readable image ({error}).") from None
    labels = read_labels(mask_path)
    if labels.shape != rgb.shape[:2]:
        raise InputError(
            f"{mask_path} is {labels.shape[1]} × {labels.shape[0]} px, but its image is "
            f"{rgb.shape[1]} × {rgb.shape[0]}. Export both at the same size."
        )
    # Images with more nuclei give more training signal per crop, so they are sampled more often.
    weight = float(np.sqrt(labels.max() + 1))
    return TrainingExample(rgb, labels.astype(np.int32), mpp, weight)
