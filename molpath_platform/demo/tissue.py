"""Render simulated H&E tissue: stroma, glandular or solid tumour nests, and lymphocytes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

from molpath_platform.slides.levels import PixelArray

BACKGROUND_INTENSITY = 243
_INK_TRANSMITTANCES = ((0.1, 0.62, 0.5), (0.12, 0.3, 0.8))  # Green and blue, as RGB.


@dataclass(frozen=True)
class Morphology:
    """Parameters of simulated tissue.

    Attributes:
        atypia: From 0 (small, uniform nuclei in glands) to 1 (large, variable nuclei in sheets).
        lymphocyte_density: Relative density of lymphocytes, from 0 to 1.
        tumour_density: Density of candidate tumour nests, in units of 260 per mm².
        tumour_span: Left and right bounds of the tumour, as fractions of the image width.
        has_vacuoles: Draw vacuoles in tumour cells, the phenotype of the simulated mutation.
        cleft_fraction: Fraction of nests that are surrounded by an unstained cleft.
        capsule_fraction: Fraction of nests that are surrounded by dense collagen.
        nest_spacing_um: Additional minimum distance between nests.
        elongation: Multiplies the major axis and divides the minor axis of tumour nuclei.
        chromatin_scale_um: Length scale of the noise in haematoxylin.
    """

    atypia: float = 0.5
    lymphocyte_density: float = 0.3
    tumour_density: float = 0.6
    tumour_span: tuple[float, float] = (0.0, 1.0)
    has_vacuoles: bool = False
    cleft_fraction: float = 0
    capsule_fraction: float = 0
    nest_spacing_um: float = 0
    elongation: float = 1
    chromatin_scale_um: float = 1.3


@dataclass(frozen=True)
class Stain:
    """The RGB optical density vectors of the two stains, and a multiplier for both."""

    haematoxylin: tuple[float, float, float] = (0.62, 0.74, 0.30)
    eosin: tuple[float, float, float] = (0.12, 0.90, 0.36)
    strength: float = 1.0


class _Nest(NamedTuple):
    """An elliptical tumour nest. `centre` is in pixels, and `rotation` in radians."""

    centre: np.ndarray
    radius_um: float
    axis_ratio: float
    rotation: float


class _Canvas:
    """Haematoxylin and eosin concentrations as uint8, where 100 is an optical density of 1."""

    def __init__(
        self,
        size_px: tuple[int, int],
        mpp: float,
        rng: np.random.Generator,
        labels: np.ndarray | None,
    ) -> None:
        self.size_px = size_px
        self.mpp = mpp
        self.rng = rng
        self.labels = labels
        self.concentrations = np.zeros((size_px[1], size_px[0], 2), np.uint8)
        self._last_label = 0

    def sample_noise(self, scale_um: float) -> np.ndarray:
        """Return smooth Gaussian noise of shape (height, width), with length scale `scale_um`."""
        width, height = (max(2, round(side_px * self.mpp / scale_um)) for side_px in self.size_px)
        grid = self.rng.standard_normal((height, width), np.float32)
        return cv2.resize(grid, self.size_px, interpolation=cv2.INTER_CUBIC)

    def sample_points(self, density_per_mm2: float) -> np.ndarray:
        """Return uniformly distributed (x, y) pixel coordinates, of shape (point_count, 2)."""
        point_count = round(density_per_mm2 * self.size_px[0] * self.size_px[1] * self.mpp**2 / 1e6)
        return self.rng.random((point_count, 2)) * (np.array(self.size_px) - 1)

    def draw_ellipse(
        self,
        centre: np.ndarray,
        radii_um: tuple[float, float],
        angle_degrees: float,
        concentrations: tuple[float, float],
        kind: Literal["nucleus", "nucleolus", "other"] = "other",
    ) -> None:
        """Fill an ellipse with (haematoxylin, eosin) `concentrations`.

        In `labels`, a nucleus gets a new label, a nucleolus changes nothing, and any other kind
        becomes background.
        """
        axes_px = (2 * radii_um[0] / self.mpp, 2 * radii_um[1] / self.mpp)
        box = (tuple(centre), axes_px, angle_degrees)
        colour = (100 * concentrations[0], 100 * concentrations[1])
        cv2.ellipse(self.concentrations, box, colour, -1, cv2.LINE_AA)
        if self.labels is not None and kind != "nucleolus":
            self._last_label += 1
            cv2.ellipse(self.labels, box, self._last_label if kind == "nucleus" else 0, -1)


def draw_tissue(
    size_px: tuple[int, int],
    mpp: float,
    morphology: Morphology,
    stain: Stain,
    rng: np.random.Generator,
    *,
    has_edge: bool = True,
    labels: np.ndarray | None = None,
) -> PixelArray:
    """Render tissue as a uint8 image of shape (height, width, 3).

    Args:
        size_px: (width, height) of the image.
        mpp: Pixel size in microns.
        morphology: Parameters of the tissue.
        stain: Stain vectors and strength.
        rng: Source of all random draws.
        has_edge: Surround the tissue with background. If False, it fills the image.
        labels: Optional int32 array of shape (height, width), filled in place with a unique label
            for each nucleus.
    """
    canvas = _Canvas(size_px, mpp, rng, labels)
    _draw_stroma(canvas)
    _draw_tumour(canvas, morphology)
    _draw_lymphocytes(canvas, morphology)

    concentrations = cv2.GaussianBlur(canvas.concentrations.astype(np.float32), (0, 0), 0.25 / mpp)
    chromatin_noise = canvas.sample_noise(morphology.chromatin_scale_um)
    concentrations[..., 0] *= 1 + (0.1 + 0.12 * morphology.atypia) * chromatin_noise
    concentrations[..., 1] *= 1 + 0.1 * canvas.sample_noise(1.5) + 0.07 * canvas.sample_noise(15)
    if has_edge:
        y, x = np.ogrid[-1 : 1 : size_px[1] * 1j, -1 : 1 : size_px[0] * 1j]
        tissue_alpha = np.clip(60 * (0.72 - x**4 - y**4 + 0.09 * canvas.sample_noise(110)), 0, 1)
        concentrations *= tissue_alpha[..., None]
    stain_matrix = np.array([stain.haematoxylin, stain.eosin], np.float32) * (-stain.strength / 100)
    transmittance = np.exp(cv2.transform(concentrations.clip(0), stain_matrix.T))
    return (BACKGROUND_INTENSITY * transmittance).astype(np.uint8)


def add_pen(rgb: PixelArray, mpp: float, rng: np.random.Generator) -> None:
    """Draw a green or blue pen arc, 40 µm wide.

    Args:
        rgb: uint8 image, modified in place.
        mpp: Pixel size in microns.
        rng: Source of the arc's position and colour.
    """
    height, width = rgb.shape[:2]
    stroke = np.zeros((height, width), np.uint8)
    start_degrees = rng.uniform(0, 360)
    centre = (width // 2, height // 2)
    radii_px = (int(0.45 * width), int(0.45 * height))
    thickness_px = round(40 / mpp)
    cv2.ellipse(stroke, centre, radii_px, 0, start_degrees, start_degrees + 70, 255, thickness_px)
    alpha = cv2.GaussianBlur(stroke, (0, 0), 2 / mpp)[..., None] / 255
    ink_transmittance = np.array(_INK_TRANSMITTANCES[rng.integers(2)])
    rgb[:] = rgb * (1 - alpha * (1 - ink_transmittance))


def add_blur(rgb: PixelArray, mpp: float, rng: np.random.Generator) -> None:
    """Blur a vertical stripe of a third of the image's width, like an out-of-focus scan line.

    Args:
        rgb: uint8 image, modified in place.
        mpp: Pixel size in microns.
        rng: Source of the stripe's position.
    """
    width = rgb.shape[1]
    left = rng.integers(width // 2)
    stripe = np.s_[:, left : left + width // 3]
    rgb[stripe] = cv2.GaussianBlur(rgb[stripe], (0, 0), 2.5 / mpp)


def _draw_stroma(canvas: _Canvas) -> None:
    """Draw collagen fibres and fibroblast nuclei along a smooth orientation field."""
    rng = canvas.rng
    orientation_degrees = 60 * canvas.sample_noise(220)
    canvas.concentrations[:] = (6, 42)
    for point in canvas.sample_points(16_000):
        angle_degrees = orientation_degrees[int(point[1]), int(point[0])] + rng.normal(0, 9)
        radii_um = (rng.uniform(8, 26), rng.uniform(0.4, 1.3))
        canvas.draw_ellipse(point, radii_um, angle_degrees, (0.05, rng.uniform(0.05, 0.9)))
    for point in canvas.sample_points(700):
        angle_degrees = orientation_degrees[int(point[1]), int(point[0])]
        canvas.draw_ellipse(point, (rng.uniform(4, 8), 1.4), angle_degrees, (1.25, 0.25), "nucleus")


def _draw_lymphocytes(canvas: _Canvas, morphology: Morphology) -> None:
    rng = canvas.rng
    cluster_field = canvas.sample_noise(120)
    for point in canvas.sample_points(250 + 5000 * morphology.lymphocyte_density):
        if cluster_field[int(point[1]), int(point[0])] > rng.normal(0.5, 0.5):
            canvas.draw_ellipse(point, (rng.normal(2.7, 0.2), 2.5), 0, (1.75, 0.2), "nucleus")


def _draw_tumour(canvas: _Canvas, morphology: Morphology) -> None:
    for centre, radius_um in _sample_nest_positions(canvas, morphology):
        axis_ratio = canvas.rng.uniform(0.65, 1)
        rotation = canvas.rng.uniform(0, np.pi)
        _draw_nest(canvas, morphology, _Nest(centre, radius_um, axis_ratio, rotation))


def _sample_nest_positions(
    canvas: _Canvas, morphology: Morphology
) -> list[tuple[np.ndarray, float]]:
    """Return the (centre, radius_um) of separated nests in `tumour_span`, by rejection sampling."""
    left, right = np.multiply(morphology.tumour_span, canvas.size_px[0])
    accepted: list[tuple[np.ndarray, float]] = []
    for centre in canvas.sample_points(260 * morphology.tumour_density):
        radius_um = canvas.rng.uniform(26, 44) * (1 + 0.3 * morphology.atypia)
        if left <= centre[0] <= right and all(
            np.hypot(*(centre - other_centre)) * canvas.mpp
            > 0.9 * (radius_um + other_radius_um) + morphology.nest_spacing_um
            for other_centre, other_radius_um in accepted
        ):
            accepted.append((centre, radius_um))
    return accepted


def _draw_nest(canvas: _Canvas, morphology: Morphology, nest: _Nest) -> None:
    """Draw a solid nest with probability `atypia`, and otherwise a gland with a lumen."""
    rng = canvas.rng
    angle_degrees = np.degrees(nest.rotation)
    major_um = nest.radius_um
    minor_um = nest.radius_um * nest.axis_ratio
    for probability, width_um, concentrations in (
        (morphology.capsule_fraction, 13, (0.05, 1.2)),
        (morphology.cleft_fraction, 6, (0, 0)),
    ):
        if probability and rng.random() < probability:
            radii_um = (major_um + width_um, minor_um + width_um)
            canvas.draw_ellipse(nest.centre, radii_um, angle_degrees, concentrations)
    canvas.draw_ellipse(nest.centre, (major_um, minor_um), angle_degrees, (0.28, 0.5))
    is_solid = rng.random() < morphology.atypia
    if not is_solid:
        lumen_um = nest.radius_um - 15
        radii_um = (lumen_um, lumen_um * nest.axis_ratio)
        canvas.draw_ellipse(nest.centre, radii_um, angle_degrees, (0.01, 0.04))
    _draw_nest_cells(canvas, morphology, nest, is_solid=is_solid)


def _draw_nest_cells(
    canvas: _Canvas, morphology: Morphology, nest: _Nest, *, is_solid: bool
) -> None:
    """Draw cells on concentric rings. A gland has only the outer ring, with radial nuclei."""
    rng = canvas.rng
    median_radius_um = 2.9 + 1.7 * morphology.atypia
    jitter_um = 2.0 if is_solid else 0.5
    ring_radii_um = np.arange(nest.radius_um - 6, 0, -2.7 * median_radius_um)
    if not is_solid:
        ring_radii_um = ring_radii_um[:1]
    for ring_radius_um in ring_radii_um:
        cell_count = round(2.2 * ring_radius_um / median_radius_um)
        for angle in np.linspace(0, 2 * np.pi, cell_count, endpoint=False):
            # Points are complex numbers, x + iy.
            unit_point = np.cos(angle) + 1j * nest.axis_ratio * np.sin(angle)
            offset_um = ring_radius_um * unit_point * np.exp(1j * nest.rotation)
            offset_px = rng.normal((offset_um.real, offset_um.imag), jitter_um) / canvas.mpp
            radius_um = median_radius_um * rng.lognormal(0, 0.06 + 0.16 * morphology.atypia)
            angle_degrees = rng.uniform(0, 180) if is_solid else np.degrees(angle + nest.rotation)
            _draw_tumour_cell(canvas, morphology, nest.centre + offset_px, radius_um, angle_degrees)


def _draw_tumour_cell(
    canvas: _Canvas,
    morphology: Morphology,
    centre: np.ndarray,
    radius_um: float,
    angle_degrees: float,
) -> None:
    """Draw a nucleus, and at random a vacuole and a nucleolus."""
    rng = canvas.rng
    radii_um = (radius_um * 1.15 * morphology.elongation, radius_um * 0.85 / morphology.elongation)
    canvas.draw_ellipse(centre, radii_um, angle_degrees, (rng.uniform(0.85, 1.3), 0.25), "nucleus")
    if morphology.has_vacuoles and rng.random() < 0.7:
        canvas.draw_ellipse(centre + rng.normal(0, 3, 2) / canvas.mpp, (3.4, 3.4), 0, (0, 0))
    if rng.random() < morphology.atypia:
        canvas.draw_ellipse(centre, (0.9, 0.9), 0, (1.9, 0.5), "nucleolus")
