"""Names, order and descriptions of the per-nucleus measurement columns."""

import re
from pathlib import Path

NETWORK_MPP = 0.5
STRIDE_PX = 8
"""The sides of the segmentation network's input must be multiples of this value."""
BUNDLED_WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
RING_NUMBERS = (1, 2, 3, 4)
TEXTURE_ANGLES_DEGREES = (0, 45, 90, 135)
VORONOI_RADIUS_UM = 20.0
BACKGROUND_RADIUS_UM = 2.0
TEXTURE_OFFSET_UM = 1.0
CONTOUR_SIGMA_UM = 1.0

RADIAL_FEATURES = {
    "intensity_share": "The share of its intensity",
    "relative_intensity": "The mean intensity over that of the whole nucleus,",
    "wedge_cv": "The coefficient of variation of eight wedges' intensities",
}
HARALICK_FEATURES = (
    "angular_second_moment",
    "contrast",
    "correlation",
    "variance",
    "inverse_difference_moment",
    "sum_average",
    "sum_variance",
    "sum_entropy",
    "entropy",
    "difference_variance",
    "difference_entropy",
    "information_1",
    "information_2",
)
NUCLEUS_COLUMNS = {
    "x": "The centroid, in level-0 pixels from the left edge.",
    "y": "The centroid, in level-0 pixels from the top edge.",
    "area_um2": "The area.",
    "major_axis_um": "The long axis of the ellipse with the same moments.",
    "minor_axis_um": "Its short axis.",
    "aspect_ratio": "The long axis over the short.",
    "eccentricity": "That ellipse's: 0 for a circle, near 1 for a line.",
    "orientation_degrees": "The long axis's angle, anticlockwise from horizontal, within 90.",
    "compactness": "The mean squared distance from the centroid, over a disc's of this area.",
    "extent": "The share of its bounding box that it fills.",
    "perimeter_um": "By Crofton's formula, in four directions.",
    "form_factor": "4 pi times the area over the squared perimeter: 1 for a circle.",
    "euler_number": "Pieces less holes.",
    "solidity": "The share of its convex hull that it fills.",
    "max_feret_um": "The greatest caliper width.",
    "min_feret_um": "The least caliper width.",
    "bending_energy_per_um2": "The mean squared curvature of the smoothed outline.",
    "curvature_std_per_um": "The standard deviation of that curvature.",
    "curvature_max_per_um": "Its greatest size.",
    "max_radius_um": "The greatest distance of its pixels from the background.",
    "mean_radius_um": "Their mean distance from it.",
    "median_radius_um": "Their median distance from it.",
    **{
        f"{name}_ring{ring}": f"{description} in ring {ring} of 4, counted from the centre."
        for name, description in RADIAL_FEATURES.items()
        for ring in RING_NUMBERS
    },
    "intensity_mean": "The mean grey level, from 0 for black to 1 for white.",
    "intensity_std": "Its standard deviation.",
    "gradient_mean_per_um": "The mean size of the grey level's gradient.",
    "gradient_std_per_um": "Its standard deviation.",
    "background_mean": "The mean grey level within 2 µm, outside any nucleus.",
    "background_std": "Its standard deviation.",
    **{
        f"{name}_{angle}": f"Haralick's {name.replace('_', ' ')} at {angle} degrees and 1 µm."
        for name in HARALICK_FEATURES
        for angle in TEXTURE_ANGLES_DEGREES
    },
    "voronoi_area_um2": "The area within 20 µm that is nearer to it than to any other nucleus.",
}
"""The description of each column, in the order of the measurement array."""
MORPHOMETRIC_COLUMNS = (
    "area_um2",
    "voronoi_area_um2",
    "aspect_ratio",
    "major_axis_um",
    "minor_axis_um",
    "orientation_degrees",
    "bending_energy_per_um2",
    "curvature_std_per_um",
    "curvature_max_per_um",
    "intensity_mean",
    "intensity_std",
    "background_mean",
    "background_std",
    "gradient_mean_per_um",
    "gradient_std_per_um",
)
"""The 15 input features of the morphometric subtypes method."""
SHAPE_COLUMNS = (
    "area_um2",
    "compactness",
    "eccentricity",
    "extent",
    "form_factor",
    "major_axis_um",
    "max_feret_um",
    "max_radius_um",
    "mean_radius_um",
    "median_radius_um",
    "min_feret_um",
    "minor_axis_um",
    "perimeter_um",
    "solidity",
)
"""CellProfiler's 18 shape features, excluding x, y, the orientation and the Euler number."""


def get_column_indices(*names: str) -> list[int]:
    """Return the index of each column name in the measurement array."""
    return [list(NUCLEUS_COLUMNS).index(name) for name in names]


def format_feature_names(text: str) -> str:
    """Rewrite the column names in `text` for readers: `gradient_std_per_um` as "gradient SD"."""
    without_units = re.sub(r"(_per)?_(um2?|degrees)\b", "", text)
    return without_units.replace("_std", "_SD").replace("_", " ")
