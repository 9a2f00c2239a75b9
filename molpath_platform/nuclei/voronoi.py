"""Areas of the Voronoi cells of nucleus centroids."""

import math

import numpy as np
from scipy.spatial import KDTree

from molpath_platform.nuclei.columns import VORONOI_RADIUS_UM
from molpath_platform.nuclei.kernels import Float64Array, jit_kernel

_DISC_VERTEX_COUNT = 24
_MAX_NEIGHBOURS = 32


def compute_voronoi_areas(points_um: Float64Array, size_um: tuple[float, float]) -> Float64Array:
    """Compute the area in µm² of each point's cell, clipped to the image and VORONOI_RADIUS_UM.

    Args:
        points_um: (x, y) in microns, of shape (point_count, 2).
        size_um: (width, height) of the image in microns.
    """
    _, neighbour_indices = KDTree(points_um).query(
        points_um, _MAX_NEIGHBOURS + 1, distance_upper_bound=2 * VORONOI_RADIUS_UM
    )
    angles = np.linspace(0, 2 * math.pi, _DISC_VERTEX_COUNT, endpoint=False)
    disc = VORONOI_RADIUS_UM * np.array([np.cos(angles), np.sin(angles)])
    return _compute_cell_areas(points_um, neighbour_indices, disc, *size_um)


@jit_kernel
def _compute_cell_areas(
    points: Float64Array,
    neighbour_indices: np.ndarray,
    disc: Float64Array,
    width: float,
    height: float,
) -> Float64Array:
    """Clip `disc` around each point by its neighbours' bisectors and the image's edges."""
    areas = np.zeros(len(points))
    # Two vertex buffers, swapped after each clip. Coordinates are relative to the point.
    polygon, buffer = np.empty((2, 2, _DISC_VERTEX_COUNT + _MAX_NEIGHBOURS + 6))
    for index in range(len(points)):
        x = points[index, 0]
        y = points[index, 1]
        vertex_count = _DISC_VERTEX_COUNT
        for vertex in range(_DISC_VERTEX_COUNT):
            polygon[0, vertex] = disc[0, vertex]
            polygon[1, vertex] = disc[1, vertex]
        for neighbour in neighbour_indices[index]:
            # KDTree.query returns len(points) for a missing neighbour.
            if neighbour != index and neighbour < len(points):
                dx = points[neighbour, 0] - x
                dy = points[neighbour, 1] - y
                limit = (dx * dx + dy * dy) / 2
                vertex_count = _clip_polygon(polygon, vertex_count, dx, dy, limit, buffer)
                polygon, buffer = buffer, polygon
        for dx, dy, limit in (
            (-1.0, 0.0, x),
            (1.0, 0.0, width - x),
            (0.0, -1.0, y),
            (0.0, 1.0, height - y),
        ):
            vertex_count = _clip_polygon(polygon, vertex_count, dx, dy, limit, buffer)
            polygon, buffer = buffer, polygon
        for vertex in range(vertex_count):  # Shoelace formula.
            previous = vertex - 1 if vertex else vertex_count - 1
            areas[index] += (
                polygon[0, previous] * polygon[1, vertex]
                - polygon[0, vertex] * polygon[1, previous]
            ) / 2
    return areas


@jit_kernel
def _clip_polygon(
    polygon: Float64Array, vertex_count: int, dx: float, dy: float, limit: float, out: Float64Array
) -> int:
    """Write the part of a convex polygon where (x, y) · (dx, dy) <= `limit` to `out`.

    Returns:
        The number of vertices in `out`.
    """
    output_count = 0
    previous_x = polygon[0, vertex_count - 1]
    previous_y = polygon[1, vertex_count - 1]
    previous_distance = previous_x * dx + previous_y * dy - limit
    for vertex in range(vertex_count):
        x = polygon[0, vertex]
        y = polygon[1, vertex]
        signed_distance = x * dx + y * dy - limit
        if (previous_distance > 0) != (signed_distance > 0):
            fraction = previous_distance / (previous_distance - signed_distance)
            out[0, output_count] = previous_x + fraction * (x - previous_x)
            out[1, output_count] = previous_y + fraction * (y - previous_y)
            output_count += 1
        if signed_distance <= 0:
            out[0, output_count] = x
            out[1, output_count] = y
            output_count += 1
        previous_x = x
        previous_y = y
        previous_distance = signed_distance
    return output_count
