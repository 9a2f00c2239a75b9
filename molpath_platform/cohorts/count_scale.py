"""Recognise read counts that were published as log2(count + 1), as UCSC Xena's are."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from molpath_platform.errors import InputError

# No gene has 2**32 reads, and every real library has a gene with over 32.
_MAX_LOG_COUNT = 32
_SAMPLE_SIZE = 1_000_000
_MIN_EVIDENCE_COUNT = 50
# A tenth of arbitrary numbers are this close to an integer.
_INTEGER_TOLERANCE = 0.05
# RSEM's expected counts are integers for most genes, and other counts for all.
_MIN_INTEGER_FRACTION = 0.35
_ALL_INTEGER_FRACTION = 0.99


def restore_counts(path: Path, values: NDArray[np.float64]) -> bool:
    """Invert `values` in place if they are log2(count + 1), and return whether they were.

    Args:
        path: The file of `values`, for messages.
        values: A matrix that the config declares as counts, with NaN for missing values.

    Raises:
        InputError: The values are negative, or on another logarithmic or normalised scale.
    """
    advice = "Configure this file as `expression`."
    if np.nanmin(values, initial=0) < 0:
        raise InputError(f"{path}: counts cannot be negative. {advice}")
    maximum = np.nanmax(values, initial=0)
    if maximum > _MAX_LOG_COUNT:
        return False
    sample = values[:: 1 + values.size // _SAMPLE_SIZE]
    fractional_values = np.sort(sample[sample % 1 > 0])
    if not len(fractional_values):
        return False
    # The lowest values lose least to the rounding of the logarithm.
    lowest_values = fractional_values[: max(_MIN_EVIDENCE_COUNT, len(fractional_values) // 10)]
    counts = np.exp2(lowest_values) - 1
    is_integer = (np.abs(counts - counts.round()) < _INTEGER_TOLERANCE) & (counts > 1)
    has_evidence = len(counts) >= _MIN_EVIDENCE_COUNT
    if is_integer.mean() < (_MIN_INTEGER_FRACTION if has_evidence else 1):
        if not has_evidence:
            return False
        raise InputError(
            f"{path}: its values are fractional and at most {maximum:.3g}, so they are not read "
            f"counts, and they are not log2(count + 1) either. {advice}"
        )
    np.exp2(values, out=values)
    values -= 1
    if is_integer.mean() >= _ALL_INTEGER_FRACTION:
        values.round(out=values)
    return True
