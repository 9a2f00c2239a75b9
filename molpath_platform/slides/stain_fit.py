"""Fit one stain normalisation per slide, from an even sample of its tissue."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from molpath_platform.errors import ConfigError
from molpath_platform.slides.colour_rules import find_tissue_by_colour
from molpath_platform.slides.grid import sample_windows
from molpath_platform.slides.levels import OPTICAL_DENSITY, WHITE, PixelArray, composite_on_white
from molpath_platform.slides.masks import MASK_MPP, read_masks
from molpath_platform.slides.overview import read_overview
from molpath_platform.slides.slide import Slide
from molpath_platform.slides.stain import StainFit
from molpath_platform.slides.white_point import Colour, balance_white, estimate_white_point

# The conventional haematoxylin and eosin vectors and concentrations of Macenko's method.
_STANDARD_VECTORS = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
_STANDARD_CONCENTRATIONS = np.array([1.9705, 1.0308])
# The statistics of a well-stained section in OpenCV's 8-bit Lab.
_STANDARD_LAB_MEAN = np.array([160.0, 156.0, 116.0])
_STANDARD_LAB_STD = np.array([45.0, 10.0, 7.0])
_OVERVIEW_SIDE_PX = 1024
_MIN_PIXEL_COUNT = 100
_TARGET_PIXEL_COUNT = 50_000
_MAX_REFERENCE_PIXEL_COUNT = 25_000_000
_MIN_ANGLE_DEGREES = 4
_MAX_GAIN = 5
_MIN_STAINED_DENSITY = 0.05
_STANDARD_GREEN_DENSITY = 0.8


def fit_stain_to_slide(
    slide: Slide, slide_mpp: float, method: str, reference: Path | None, white_balance: bool = True
) -> StainFit:
    """Fit a stain normalisation to a sample of a slide's tissue.

    Args:
        slide: The open slide.
        slide_mpp: The resolution of level 0 in µm/px.
        method: "macenko", "reinhard" or "vahadane".
        reference: An image with the target staining. None selects the standard target.
        white_balance: Whether to map the slide's glass to white first.
    """
    windows, white_point = sample_tissue(slide, slide_mpp, white_balance)
    return fit_stain_to_pixels(windows, method, reference, white_point)


def sample_tissue(
    slide: Slide, slide_mpp: float, white_balance: bool
) -> tuple[PixelArray, Colour | None]:
    """Read the pixels that a slide's stain normalisation is fitted to.

    Args:
        slide: The open slide.
        slide_mpp: The resolution of level 0 in µm/px.
        white_balance: Whether the fit is white-balanced.

    Returns:
        The result of `sample_windows`, and the white point if `white_balance` is set.
    """
    if white_balance:
        overview, masks = read_masks(slide, slide_mpp, _OVERVIEW_SIDE_PX)
        return sample_windows(slide, slide_mpp, overview, masks.stained), masks.white_point
    overview = read_overview(slide, MASK_MPP / slide_mpp, _OVERVIEW_SIDE_PX)
    return sample_windows(slide, slide_mpp, overview, find_tissue_by_colour(overview.rgb)), None


def fit_stain_to_pixels(
    rgb: PixelArray, method: str, reference: Path | None = None, white_point: Colour | None = None
) -> StainFit:
    """Fit a stain normalisation to pixels.

    Args:
        rgb: RGB pixels, (..., 3).
        method: "macenko", "reinhard" or "vahadane".
        reference: An image with the target staining. None selects the standard target.
        white_point: The colour of glass in `rgb`. If it is set, `reference` is balanced too.

    Returns:
        The fit. If the pixels do not support one, the identity transform with a `note`.

    Raises:
        ConfigError: `method` is unknown or not installed, or `reference` is unusable.
    """
    pixels = _subsample_pixels(rgb)
    target_pixels = None
    if reference:
        mtime_ns = reference.stat().st_mtime_ns
        target_pixels = _load_reference_pixels(reference, mtime_ns, white_point is not None)
    if white_point is None:
        return _fit_transform(pixels, method, target_pixels, reference, is_balanced=False)
    pixels = balance_white(pixels, white_point)
    fit = _fit_transform(pixels, method, target_pixels, reference, is_balanced=True)
    return replace(fit, white_point=white_point.tolist())


def _fit_transform(
    pixels: PixelArray,
    method: str,
    target_pixels: PixelArray | None,
    reference: Path | None,
    is_balanced: bool,
) -> StainFit:
    if method == "reinhard":
        return _fit_reinhard(pixels, target_pixels)
    if method not in ("macenko", "vahadane"):
        raise ConfigError(f"Unknown stain {method!r}. Use macenko, reinhard, vahadane or none.")

    target_vectors = _STANDARD_VECTORS
    target_concentrations = _STANDARD_CONCENTRATIONS
    if target_pixels is not None:
        reference_vectors = estimate_stain_vectors(target_pixels, method, is_balanced)
        if reference_vectors is None:
            raise ConfigError(
                f"{reference}: a stain reference must contain both haematoxylin and eosin."
            )
        target_vectors = reference_vectors
        target_concentrations = _compute_max_concentrations(target_pixels, reference_vectors)
    vectors = estimate_stain_vectors(pixels, method, is_balanced)
    if vectors is None:
        note = "Two stains could not be told apart, so the colours were left as they are."
        return StainFit(method, np.eye(3).tolist(), note=note)
    concentrations = _compute_max_concentrations(pixels, vectors)
    gain = np.clip(target_concentrations / concentrations, 1 / _MAX_GAIN, _MAX_GAIN)
    transform = target_vectors.T * gain @ np.linalg.pinv(vectors.T)
    haematoxylin, eosin = vectors.tolist()
    return StainFit(method, transform.tolist(), haematoxylin, eosin, concentrations.tolist())


def estimate_stain_vectors(
    pixels: PixelArray, method: str, is_balanced: bool = False
) -> NDArray[np.float64] | None:
    """Estimate the haematoxylin and eosin vectors in optical density.

    Args:
        pixels: RGB pixels, (pixels, 3).
        method: "macenko" or "vahadane".
        is_balanced: Whether `pixels` are white-balanced, so that their density can be scaled.

    Returns:
        Unit vectors, (2, 3), haematoxylin first, or None if two stains are not separable.
    """
    if is_balanced and method == "vahadane":
        pixels = _standardize_density(pixels)
    stained_pixels = _select_stained_pixels(pixels)
    if len(stained_pixels) < _MIN_PIXEL_COUNT or not np.ptp(stained_pixels, axis=0).any():
        return None
    if method == "vahadane":
        vectors = _estimate_vahadane_vectors(stained_pixels)
    else:
        vectors = _estimate_macenko_vectors(stained_pixels)
    # The negated comparison also rejects NaN.
    if not vectors[0] @ vectors[1] < np.cos(np.radians(_MIN_ANGLE_DEGREES)):
        return None
    return vectors[np.argsort(-vectors[:, 0])]


def _estimate_macenko_vectors(pixels: PixelArray) -> NDArray[np.float64]:
    density = OPTICAL_DENSITY[pixels]
    plane_basis = np.linalg.eigh(np.cov(density.T)).eigenvectors[:, 1:]
    projected = density @ plane_basis
    angles = np.arctan2(projected[:, 1], projected[:, 0])
    # Angles are measured from the mean colour, so that their range does not wrap around at ±π.
    mean_x, mean_y = projected.mean(axis=0)
    mean_angle = np.arctan2(mean_y, mean_x)
    relative_angles = (angles - mean_angle + np.pi) % (2 * np.pi) - np.pi
    extreme_angles = mean_angle + np.percentile(relative_angles, [1, 99])
    return np.stack([np.cos(extreme_angles), np.sin(extreme_angles)], axis=1) @ plane_basis.T


def _estimate_vahadane_vectors(pixels: PixelArray) -> NDArray[np.float64]:
    try:
        import spams
        from staintools import VahadaneStainExtractor
    except ImportError as error:
        raise ConfigError(
            f"`stain: vahadane` needs staintools ({error}). In the MolPath directory, run: "
            'pip install ".[vahadane]"'
        ) from None
    # staintools runs SPAMS for one second from a random dictionary, which is not deterministic.
    # Patch in a fixed initial dictionary and iteration count.
    initial_dictionary = np.asfortranarray(_STANDARD_VECTORS.T)
    train_dictionary = spams.trainDL
    sample = pixels[None, :: len(pixels) // 5000 + 1].copy()
    spams.trainDL = partial(
        train_dictionary, D=initial_dictionary, iter=40, batch=True, numThreads=1
    )
    try:
        return VahadaneStainExtractor.get_stain_matrix(sample, luminosity_threshold=1.01)
    finally:
        spams.trainDL = train_dictionary


def _standardize_density(pixels: PixelArray) -> PixelArray:
    """Scale optical density to a fixed mean, because Vahadane's sparsity penalty is absolute."""
    density = OPTICAL_DENSITY[pixels]
    stained_green = density[density[:, 1] > _MIN_STAINED_DENSITY, 1]
    if not len(stained_green):
        return pixels
    gain = _STANDARD_GREEN_DENSITY / stained_green.mean()
    return np.rint(WHITE * np.exp(-gain * density)).astype(np.uint8)


def _select_stained_pixels(pixels: PixelArray) -> PixelArray:
    if not len(pixels):
        return pixels
    lightness = _convert_to_lab(pixels)[:, 0]
    # The conventional threshold is 80% lightness. It is raised to at most 95% for a faint slide.
    threshold = np.clip(np.quantile(lightness, 0.25) + 1, 0.8 * 255, 0.95 * 255)
    return pixels[(lightness < threshold) & (pixels.max(axis=1) > 6)]


def _compute_max_concentrations(
    pixels: PixelArray, vectors: NDArray[np.float64]
) -> NDArray[np.float64]:
    concentrations = OPTICAL_DENSITY[pixels] @ np.linalg.pinv(vectors)
    return np.maximum(np.percentile(concentrations, 99, axis=0), 1e-3)


def _fit_reinhard(pixels: PixelArray, target_pixels: PixelArray | None) -> StainFit:
    if len(pixels) < _MIN_PIXEL_COUNT:
        note = "No tissue was found, so the colours were left as they are."
        return StainFit("reinhard", [[1.0, 0.0]] * 3, note=note)
    target_mean = _STANDARD_LAB_MEAN
    target_std = _STANDARD_LAB_STD
    if target_pixels is not None:
        target_lab = _convert_to_lab(target_pixels)
        target_mean = target_lab.mean(axis=0)
        target_std = target_lab.std(axis=0)
    source_lab = _convert_to_lab(pixels)
    gain = np.minimum(target_std / np.maximum(source_lab.std(axis=0), 1e-3), _MAX_GAIN)
    offset = target_mean - gain * source_lab.mean(axis=0)
    return StainFit("reinhard", np.stack([gain, offset], axis=1).tolist())


def _convert_to_lab(pixels: PixelArray) -> PixelArray:
    return cv2.cvtColor(pixels[None], cv2.COLOR_RGB2LAB)[0]


def _subsample_pixels(rgb: PixelArray) -> PixelArray:
    pixels = rgb.reshape(-1, 3)
    # An odd stride is at least 1, and avoids aliasing with a power-of-two image width.
    stride = (len(pixels) // _TARGET_PIXEL_COUNT) | 1
    return np.ascontiguousarray(pixels[::stride])


@lru_cache(maxsize=4)
def _load_reference_pixels(path: Path, mtime_ns: int, white_balance: bool) -> PixelArray:
    """Load and subsample a reference image. `mtime_ns` is only part of the cache key."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > _MAX_REFERENCE_PIXEL_COUNT:
                raise ConfigError(
                    f"{path}: a stain reference may have at most "
                    f"{_MAX_REFERENCE_PIXEL_COUNT / 1e6:.0f} megapixels. Crop it."
                )
            rgb = composite_on_white(image)
    except OSError:
        raise ConfigError(f"{path}: a stain reference must be a PNG, JPEG or TIFF image.") from None
    pixels = _subsample_pixels(rgb)
    return balance_white(pixels, estimate_white_point(rgb)) if white_balance else pixels
