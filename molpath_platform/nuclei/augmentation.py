"""Augmented training crops: affine warps, copy-paste of nuclei, and stain and scanner variation."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg

from molpath_platform.nuclei.columns import NETWORK_MPP
from molpath_platform.slides.levels import OPTICAL_DENSITY, PixelArray

CROP_PX = 96
_SUPERSAMPLED_PX = 2 * CROP_PX
# Rows are the RGB optical densities of haematoxylin, eosin and the residual.
_STAIN_MATRIX = np.array([[0.65, 0.70, 0.29], [0.15, 0.92, 0.36], [0.30, -0.45, 0.84]], np.float32)
_UNMIXING_MATRIX = np.linalg.inv(_STAIN_MATRIX)
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


@dataclass(frozen=True)
class TrainingExample:
    """An image with its ground-truth label image.

    Attributes:
        rgb: uint8 image of shape (height, width, 3).
        labels: Label image of shape (height, width). 0 is background.
        mpp: Pixel size in microns.
        weight: Relative probability of sampling a crop from this image.
    """

    rgb: PixelArray
    labels: np.ndarray
    mpp: float
    weight: float = 1.0


def sample_batch(
    examples: Sequence[TrainingExample], batch_size: int, rng: np.random.Generator
) -> tuple[PixelArray, np.ndarray]:
    """Sample a batch of augmented crops at NETWORK_MPP.

    Args:
        examples: Images to crop, sampled in proportion to their `weight`.
        batch_size: Number of crops.
        rng: Source of all random draws.

    Returns:
        Tiles of shape (batch_size, CROP_PX, CROP_PX, 3), and targets of shape
        (batch_size, 2, CROP_PX, CROP_PX): each pixel's foreground fraction and normalised depth.
    """
    weights = np.array([example.weight for example in examples])
    tiles = []
    targets = []
    for index in rng.choice(len(examples), batch_size, p=weights / weights.sum()):
        zoom = np.exp(rng.uniform(np.log(0.68), np.log(1.35)))
        rgb, labels = _sample_crop(examples[index], zoom, rng)
        paste_count = rng.choice(4, p=[0.6, 0.15, 0.15, 0.1])
        for _ in range(paste_count):
            source_rgb, source_labels = _sample_crop(examples[index], zoom, rng)
            _paste_nuclei(rgb, labels, source_rgb, source_labels, rng)
        density = _augment_stain(rgb, labels, rng)
        tiles.append(_simulate_scanner(density, rng))
        targets.append(_downsample_crop(_compute_targets(labels)))
    return np.array(tiles), np.array(targets).transpose(0, 3, 1, 2)


def _downsample_crop(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (CROP_PX, CROP_PX), interpolation=cv2.INTER_AREA)


def _sample_rotation(rng: np.random.Generator) -> np.ndarray:
    return cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]


def _sample_crop(
    example: TrainingExample, zoom: float, rng: np.random.Generator
) -> tuple[PixelArray, np.ndarray]:
    """Return a random affine crop at twice the network's resolution, with consecutive labels."""
    stretch = np.exp(rng.normal(0, 0.13))
    scale = NETWORK_MPP / 2 / example.mpp / zoom
    outer_rotation = _sample_rotation(rng)
    stretch_and_flip = np.diag([stretch, rng.choice([-1, 1]) / stretch])
    inner_rotation = _sample_rotation(rng)
    linear = scale * outer_rotation @ stretch_and_flip @ inner_rotation
    size_px = np.array(example.labels.shape[::-1])
    margin_px = np.minimum(0.5 * _SUPERSAMPLED_PX * scale, size_px / 2)
    centre = rng.uniform(margin_px, size_px - margin_px)
    affine = np.c_[linear, centre - linear.sum(axis=1) * _SUPERSAMPLED_PX / 2]
    rgb = _warp_image(example.rgb, affine, cv2.INTER_LINEAR)
    labels = _warp_image(example.labels, affine, cv2.INTER_NEAREST)
    is_present = np.bincount(labels.ravel()) > 0
    is_present[0] = True
    return rgb, (is_present.cumsum() - 1).astype(np.uint16)[labels]


def _warp_image(image: np.ndarray, affine: np.ndarray, interpolation: int) -> np.ndarray:
    return cv2.warpAffine(
        image,
        affine,
        (_SUPERSAMPLED_PX, _SUPERSAMPLED_PX),
        flags=interpolation | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )


def _paste_nuclei(
    rgb: PixelArray,
    labels: np.ndarray,
    source_rgb: PixelArray,
    source_labels: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Paste the source crop's nuclei behind those of `rgb` and `labels`, in place.

    Annotated data sets contain few touching nuclei, and this adds more.
    """
    areas = np.bincount(source_labels.ravel())
    occluded_areas = np.bincount(source_labels[labels > 0], minlength=len(areas))
    is_selected = occluded_areas < rng.uniform(0.05, 0.25) * areas
    is_selected[0] = False
    paste_mask = is_selected[source_labels] & (labels == 0)
    dilated_mask = cv2.dilate(paste_mask.view(np.uint8), _CROSS_KERNEL)
    alpha = cv2.GaussianBlur(dilated_mask.astype(np.float32), (5, 5), 0)
    alpha[labels > 0] *= 0.3
    rgb[:] = cv2.blendLinear(source_rgb, rgb, alpha, 1 - alpha)
    labels[paste_mask] = source_labels[paste_mask] + labels.max()


def _compute_targets(labels: np.ndarray) -> np.ndarray:
    """Stack the foreground mask and the distance transform, normalised per nucleus."""
    is_uniform = cv2.erode(labels, _CROSS_KERNEL) == cv2.dilate(labels, _CROSS_KERNEL)
    is_interior = is_uniform & (labels > 0)
    depth = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L2, 5)
    depth = depth.clip(max=_SUPERSAMPLED_PX)
    max_depths = np.ones(labels.max() + 1, np.float32)
    interior_indices = np.flatnonzero(is_interior)
    np.maximum.at(max_depths, labels.ravel()[interior_indices], depth.ravel()[interior_indices])
    return np.dstack([labels > 0, depth / max_depths[labels]])


def _sample_smooth_noise(grid_size: int, rng: np.random.Generator) -> np.ndarray:
    grid = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(grid, (CROP_PX, CROP_PX), interpolation=cv2.INTER_CUBIC)


def _augment_stain(rgb: PixelArray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the optical density of the downsampled crop, with perturbed stains."""
    density = cv2.LUT(_downsample_crop(rgb), OPTICAL_DENSITY) - 0.06
    concentrations = cv2.transform(density, _UNMIXING_MATRIX.T)
    if rng.random() < 0.5:  # Add haematoxylin to the cytoplasm, in proportion to eosin.
        uptake = rng.uniform(0, 0.7) * concentrations[..., 1].clip(0)
        concentrations[..., 0] += uptake * (1 + 0.4 * _sample_smooth_noise(5, rng))
    if rng.random() < 0.5:  # Vary the haematoxylin concentration between nuclei.
        nucleus_gains = np.exp(rng.normal(0.1, 0.22, labels.max() + 1)).astype(np.float32)
        nucleus_gains[0] = 1
        gain_map = _downsample_crop(nucleus_gains[labels])
        concentrations[..., 0] *= cv2.GaussianBlur(gain_map, (3, 3), 0)
    stain_gains = np.exp(rng.normal([0, 0.05, -0.7], [0.25, 0.35, 0.5]) + rng.uniform(-0.4, 1))
    stain_matrix = (_STAIN_MATRIX + rng.normal(0, 0.08, (3, 3))) * stain_gains[:, None]
    thickness = 1 + 0.08 * _sample_smooth_noise(3, rng)
    density = cv2.transform(concentrations, stain_matrix.T) * thickness[..., None]
    gamma = float(np.exp(rng.normal(0.03, 0.17)))
    return cv2.pow(cv2.max(density, 0.0) / 0.6, gamma) * 0.6


def _simulate_scanner(density: np.ndarray, rng: np.random.Generator) -> PixelArray:
    """Convert optical density to RGB with random flare, white point, focus, noise and JPEG loss."""
    flare = rng.uniform(0, 0.12)  # Flare reduces contrast in the darkest pixels.
    white_point = (rng.uniform(222, 255) + rng.normal(0, 3, 3)).astype(np.float32)
    intensity = (flare + (1 - flare) * cv2.exp(-density)) * white_point

    blurred = cv2.GaussianBlur(intensity, (0, 0), rng.uniform(0.5, 1.2))
    sharpness = rng.choice([0, 0.5, 1, 1, 1.5, 2.2])
    intensity = blurred + (intensity - blurred) * sharpness
    intensity += rng.uniform(0, 4) * rng.standard_normal((CROP_PX, CROP_PX, 1), np.float32)
    tile = intensity.clip(0, 255).astype(np.uint8)
    if rng.random() < 0.4:
        quality = int(rng.integers(35, 95))
        subsampling = str(rng.choice(["444", "420"]))
        tile = simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(tile, quality, "RGB", subsampling))
    return tile
