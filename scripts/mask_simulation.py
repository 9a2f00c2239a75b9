"""Simulate other stains, ink, dirt and cameras on crops of the mask network's training images."""

from collections.abc import Sequence
from operator import itemgetter

import cv2
import numpy as np
import simplejpeg

from scripts.mask_sources import GLASS_BIT, PEN_BIT, STAIN_BIT, Source

CROP_PX = 80
_SOURCE_BASIS = np.array([[0.60, 0.75, 0.29], [0.12, 0.90, 0.42], [0.05, -0.40, 0.90]])
"""Haematoxylin, eosin and the residual, in optical density."""
_HAEMATOXYLINS = np.array(
    [[0.72, 0.66, 0.20], [0.60, 0.75, 0.29], [0.46, 0.85, 0.25], [0.56, 0.70, 0.44]]
)
_EOSINS = np.array([[0.05, 0.80, 0.60], [0.12, 0.90, 0.42], [0.03, 0.98, 0.18], [0.25, 0.85, 0.45]])
_DAB = np.array([0.30, 0.56, 0.77])
_BLOOD = np.array([[0.22, 1.0, 0.75], [0.3, 1.0, 0.8], [0.22, 0.85, 1.0]])
_INKS = {
    "black": np.array([[1, 1, 1], [0.72, 1, 0.78], [0.95, 1, 0.8], [0.85, 0.92, 1]]),
    "blue": np.array([[1, 0.45, 0.08], [1, 0.75, 0.15], [1, 0.95, 0.2], [1, 0.6, 0.3]]),
    "green": np.array([[1, 0.2, 0.3], [1, 0.35, 0.7], [0.8, 0.2, 1], [1, 0.55, 0.6]]),
    "red": np.array([[0.05, 1, 0.62], [0.07, 1, 0.9], [0.12, 1, 0.72], [0.03, 0.9, 1]]),
}
"""The optical densities of the inks of each colour, which are mixed at random."""
_INK_PROBABILITIES = (0.32, 0.16, 0.14, 0.38)
_SHAPE = (CROP_PX, CROP_PX)


def simulate_thumbnail_crop(sources: Sequence[Source], rng: np.random.Generator) -> Source:
    """Return a crop of one of `sources`, preferring real ink and tissue to glass."""
    centre_label = rng.choice([PEN_BIT, STAIN_BIT, GLASS_BIT], p=[0.25, 0.65, 0.1])
    # Dark and bloody tissue is rare and resembles ink, so some crops are the densest of many.
    seeks_density = centre_label == STAIN_BIT and rng.random() < 0.35
    channel = rng.choice([0, 2])
    candidates = []
    for index in rng.integers(len(sources), size=rng.choice([1, 6, 30]) if seeks_density else 1):
        points = rng.integers(sources[index].labels.shape, size=(60, 2))
        scores = (sources[index].labels[*points.T] == centre_label).astype(float)
        if seeks_density:
            scores *= sources[index].density[*points.T, channel]
        candidates.append((np.sort(scores)[-3:].sum(), index, points[scores.argmax()]))
    _, index, point = max(candidates, key=itemgetter(0))
    centre = point + rng.uniform(-20, 20, 2)
    return _crop_source(sources[index], centre, _sample_log_uniform(rng, 0.5, 1.4), rng)


def simulate_field_crop(sources: Sequence[Source], rng: np.random.Generator) -> Source:
    """Return a crop of one of `sources` at 1 to 8 µm/px, with an edge cut into some crops."""
    source = sources[rng.integers(len(sources))]
    centre = rng.uniform((0, 0), source.labels.shape)
    crop = _crop_source(source, centre, rng.choice([0.5, 1, 1.5, 2, 2, 2, 2.5, 4]), rng)
    if rng.random() < 0.3:
        # An image of one tile is mirrored to fill the network's view.
        indices = _reflect_indices(np.arange(CROP_PX), int(rng.integers(14, 45)))
        mirrored = np.ix_(indices, indices)
        crop = Source(crop.density[mirrored], crop.labels[mirrored])
    elif rng.random() < 0.55:
        is_tissue = _sample_noise(rng, rng.integers(2, 7)) > rng.normal(0, 0.6)
        alpha = cv2.GaussianBlur(is_tissue.astype(np.float32), (0, 0), 0.5)
        crop.density[:] *= alpha[..., None]
        crop.labels[alpha < 0.9] |= GLASS_BIT
        crop.labels[alpha < 0.02] = GLASS_BIT
    return crop


def render_example(
    crop: Source, shows_cells: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Restain and mark `crop` in place, and return its RGB image and its label bits.

    Args:
        crop: The crop.
        shows_cells: Whether its resolution is fine enough to tell very dark tissue from ink.
        rng: The source of all random draws.
    """
    if shows_cells and rng.random() < 0.2:
        crop.density[:] *= rng.uniform(1.3, 2.4) * rng.uniform(0.9, 1.1, 3)
        crop.labels[crop.labels == GLASS_BIT] |= STAIN_BIT
        return _simulate_scanner(crop.density + rng.uniform(0, 0.1), 0.01, rng), crop.labels
    has_real_ink = (crop.labels == PEN_BIT).mean() > 0.01
    if has_real_ink:
        crop.density[:] *= rng.uniform(0.75, 1.25) * rng.uniform(0.92, 1.08, 3)
    else:
        if rng.random() < 0.65:
            _randomize_stain(crop, rng)
        if rng.random() < 0.06:
            _add_blood(crop, rng)
        if rng.random() < 0.12:
            crop.density[:] = cv2.GaussianBlur(crop.density, (0, 0), rng.uniform(0.5, 1.2))
    has_glass = (crop.labels == GLASS_BIT).mean() > 0.05
    has_ink = has_real_ink or rng.random() < 0.48
    if not has_ink and not has_glass and rng.random() < 0.6:
        _add_unknown_illuminant(crop, rng)
    if has_glass and rng.random() < 0.4:
        _add_dirt(crop, rng)
    if has_ink and not has_real_ink:
        for _ in range(1 + (rng.random() < 0.15)):
            _add_ink(crop, rng)
    return _simulate_scanner(crop.density, 0.12, rng), crop.labels


def _crop_source(
    source: Source, centre: np.ndarray, step: float, rng: np.random.Generator
) -> Source:
    """Crop around the (row, column) `centre`, with `step` source pixels per output pixel."""
    side_px = round(CROP_PX * step)
    rows, columns = (
        _reflect_indices(np.arange(side_px) + round(position - side_px / 2), length)
        for position, length in zip(centre, source.labels.shape, strict=True)
    )
    interpolation = cv2.INTER_AREA if step > 1 else cv2.INTER_LINEAR
    transmittance = np.exp(-source.density.take(rows, 0).take(columns, 1))
    density = -np.log(cv2.resize(transmittance, _SHAPE, interpolation=interpolation))
    labels = source.labels.take(rows, 0).take(columns, 1)
    labels = cv2.resize(labels, _SHAPE, interpolation=cv2.INTER_NEAREST_EXACT)
    labels[(labels == GLASS_BIT) & (density[..., 1] > 0.05)] |= STAIN_BIT
    turn_count = rng.integers(4)
    return Source(np.rot90(density, turn_count).copy(), np.rot90(labels, turn_count).copy())


def _reflect_indices(indices: np.ndarray, length: int) -> np.ndarray:
    indices = indices % (2 * length)
    return np.minimum(indices, 2 * length - 1 - indices)


def _randomize_stain(crop: Source, rng: np.random.Generator) -> None:
    haematoxylin = _mix_colours(_HAEMATOXYLINS, rng) * _sample_log_uniform(rng, 0.6, 1.5)
    eosin = _mix_colours(_EOSINS, rng) * _sample_log_uniform(rng, 0.3, 2.0)
    if rng.random() < 0.03:
        # Immunohistochemistry is tissue too. A later check names it as the reason for rejection.
        eosin = _DAB * rng.uniform(0.1, 1.2)
    basis = np.array([haematoxylin, eosin, _SOURCE_BASIS[2] * rng.uniform(0.3, 1.1)])
    density = cv2.transform(crop.density, (np.linalg.inv(_SOURCE_BASIS) @ basis).T)
    is_stain = crop.labels == STAIN_BIT
    if is_stain.any():
        green = max(density[is_stain, 1].mean(), 1e-3)
        density *= np.clip(green * _sample_log_uniform(rng, 0.35, 2.2), 0.1, 2.1) / green
    if rng.random() < 0.15:
        density = -np.log1p((np.exp(-density) - 1).clip(-1, 0) * rng.uniform(0.3, 0.9))
    crop.density[:] = density.clip(-0.02)
    crop.labels[is_stain & (density[..., 1] < 0.035)] |= GLASS_BIT
    crop.labels[(crop.labels == GLASS_BIT) & (density[..., 1] > 0.04)] |= STAIN_BIT


def _add_blood(crop: Source, rng: np.random.Generator) -> None:
    """Add pools of blood, which differ from red ink by their grain and their ragged edges."""
    field = _sample_noise(rng, rng.integers(3, 9)) + 0.3 * _sample_noise(rng, 30)
    is_blood = (field > rng.uniform(-1.5, 1)) & (_sample_noise(rng, 45) < rng.uniform(1.4, 2.6))
    grain = 1 + rng.uniform(0.05, 0.2) * _sample_noise(rng, 70) + 0.06 * _sample_noise(rng, 20)
    blood = grain.clip(0.2)[..., None] * _mix_colours(_BLOOD, rng) * rng.uniform(0.8, 2.0)
    crop.density[is_blood] = blood[is_blood]
    crop.labels[is_blood] = STAIN_BIT


def _add_unknown_illuminant(crop: Source, rng: np.random.Generator) -> None:
    """Simulate the error of the white point in an image that shows no glass."""
    if rng.random() < 0.4:
        brightest = np.quantile(crop.density[::3, ::3], 0.01, axis=(0, 1))
        crop.density[:] -= np.minimum(brightest, brightest.min() + 0.1 * rng.random()).clip(0, 0.5)
    else:
        crop.density[:] += rng.uniform(0, 0.4) + rng.normal(0, 0.05, 3)
    crop.labels[crop.labels == GLASS_BIT] |= STAIN_BIT


def _add_dirt(crop: Source, rng: np.random.Generator) -> None:
    """Add grey shading, as of a bubble or mountant, and thin lines and specks."""
    edge = _sample_noise(rng, rng.integers(2, 5)) * _sample_log_uniform(rng, 1, 40)
    shade = edge.clip(0, 1) * rng.uniform(0.02, 0.2)
    specks = np.zeros(_SHAPE, np.float32)
    for point in rng.integers(CROP_PX, size=(rng.integers(8), 2)).tolist():
        cv2.circle(specks, point, int(rng.integers(2)), rng.uniform(0.1, 1), -1)
    if rng.random() < 0.4:
        specks += _draw_stroke(1, rng) * rng.uniform(0.1, 0.6)
    elif rng.random() < 0.5:
        rim = cv2.morphologyEx((edge > 0).astype(np.float32), cv2.MORPH_GRADIENT, np.ones((2, 2)))
        specks += rim * rng.uniform(0.1, 0.9)
    specks = cv2.GaussianBlur(specks, (0, 0), 0.6)
    colour = rng.uniform((0.9, 0.94, 0.8), (1.08, 1.06, 1.2))
    crop.density[:] += (shade + specks)[..., None] * colour
    crop.labels[specks > 0.25] |= PEN_BIT


def _add_ink(crop: Source, rng: np.random.Generator) -> None:
    """Add a stroke. It is on the coverslip, so it is out of focus and filters the tissue below."""
    colour_name = rng.choice(list(_INKS), p=_INK_PROBABILITIES)
    is_like_tissue = colour_name in ("black", "red")
    width_px = round(_sample_log_uniform(rng, 5, 100))
    stroke = _draw_stroke(width_px, rng)
    if rng.random() < 0.2:
        stroke *= _sample_noise(rng, rng.integers(5, 16)) > -0.3
    alpha = cv2.GaussianBlur(stroke, (0, 0), min(0.5 + width_px * rng.uniform(0, 0.2), 7))
    streaks = _sample_noise(rng, 3, rng.integers(3, 16))
    thickness = alpha * np.exp(rng.uniform(0, 0.35) * streaks)
    if rng.random() < 0.3:
        thickness += 2 * rng.random() * alpha * (1 - alpha)
    if width_px < 40 and rng.random() < 0.3:
        # A dry marker leaves fine streaks with sharp edges.
        streaks = _sample_noise(rng, *rng.permutation([rng.integers(20, 50), rng.integers(4, 12)]))
        alpha = cv2.GaussianBlur(stroke, (0, 0), 1)
        thickness = alpha * (rng.uniform(0.4, 1) + 0.5 * streaks).clip(0, 1.2)
    strength = _sample_log_uniform(rng, 0.45 if is_like_tissue else 0.35, 3.5)
    ink = (strength * thickness)[..., None] * _mix_colours(_INKS[colour_name], rng)
    if rng.random() < 0.3:
        scattered = cv2.GaussianBlur(crop.density, (0, 0), 2)
        crop.density[:] += alpha[..., None] * (scattered - crop.density) * rng.random()
    crop.density[:] += ink
    is_ink = (alpha > 0.3) & (strength * thickness > 0.25) | (strength * thickness > 0.8)
    is_hidden = is_like_tissue and is_ink.mean() > 0.8 and strength < 1.5
    is_undecided = (crop.labels & STAIN_BIT > 0) & is_hidden
    crop.labels[strength * thickness > 0.06] |= PEN_BIT
    crop.labels[is_ink & ~is_undecided] = PEN_BIT


def _draw_stroke(width_px: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a quadratic Bézier curve through the crop, or sometimes a dot."""
    middle = rng.uniform(0, CROP_PX, 2)
    angle = rng.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(angle), np.sin(angle)])
    start, end = middle + np.outer([-1, 1] * rng.uniform(10, 120, 2), direction)
    position = np.linspace(0, 1, 12)[:, None]
    control = middle + rng.normal(0, 15, 2)
    points = (1 - position) ** 2 * start + 2 * position * (1 - position) * control
    points += position**2 * end
    if width_px > 8 and rng.random() < 0.12:
        points = np.array([middle, middle + 1])
    stroke = np.zeros(_SHAPE, np.uint8)
    cv2.polylines(stroke, [points.astype(np.int32)], False, 1, width_px)
    return stroke.astype(np.float32)


def _simulate_scanner(
    density: np.ndarray, max_flare: float, rng: np.random.Generator
) -> np.ndarray:
    """Convert `density` to 8 bits, with a camera's flare, saturation, noise and compression."""
    residual_cast = rng.uniform(-0.01, 0.04) + rng.normal(0, 0.006, 3)
    flare = _sample_log_uniform(rng, 0.001, max_flare)
    rgb = 255 * (flare + (1 - flare) * np.exp(-density - residual_cast.astype(np.float32)))
    if rng.random() < 0.4:
        saturation = rng.uniform(0.6, 1.45)
        rgb = cv2.transform(rgb, saturation * np.eye(3) + (1 - saturation) / 3)
    rgb += rng.uniform(0, 1.5) * rng.standard_normal((*_SHAPE, 1), np.float32)
    rgb = (rgb + 0.5).clip(0, 255).astype(np.uint8, order="C")
    if rng.random() < 0.25:
        encoded = simplejpeg.encode_jpeg(rgb, int(rng.integers(70, 95)), colorsubsampling="420")
        return simplejpeg.decode_jpeg(encoded)
    return rgb


def _mix_colours(colours: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.dirichlet(np.full(len(colours), 0.4)) @ colours).astype(np.float32)


def _sample_noise(
    rng: np.random.Generator, row_count: int, column_count: int | None = None
) -> np.ndarray:
    """Interpolate a grid of standard normal values to the crop's size."""
    grid = rng.standard_normal((row_count, column_count or row_count), np.float32)
    return cv2.resize(grid, _SHAPE, interpolation=cv2.INTER_CUBIC)


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
