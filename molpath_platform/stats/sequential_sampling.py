"""The stopping rule for sequential sampling of a slide's tiles."""

import math

INITIAL_SAMPLE_SIZE = 128


def compute_standard_error(std: float, sample_size: int, population_size: float) -> float:
    """Compute the standard error of a mean under simple random sampling without replacement.

    This tends to be conservative for a spatially uniform sample of the tissue.

    Args:
        std: The standard deviation of one tile's contribution to the score.
        sample_size: The number of tiles read.
        population_size: The number of tiles on the slide, which may be an estimate.
    """
    return std * math.sqrt(max(1 / sample_size - 1 / population_size, 0))


def compute_next_sample_size(
    std: float, sample_size: int, population_size: float, tolerance: float
) -> int | None:
    """Compute the cumulative number of tiles to read before the next check.

    Args:
        std: The standard deviation of one tile's contribution to the score.
        sample_size: The number of tiles read.
        population_size: The number of tiles on the slide, which may be an estimate.
        tolerance: The maximum standard error.

    Returns:
        The next sample size, or None if the standard error is already within `tolerance`.
    """
    if compute_standard_error(std, sample_size, population_size) <= tolerance:
        return None
    required_size = 1 / ((tolerance / std) ** 2 + 1 / population_size)
    return math.ceil(max(1.15 * required_size, 1.3 * sample_size))
