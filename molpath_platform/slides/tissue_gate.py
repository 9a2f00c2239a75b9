"""The built-in tissue gate, which scores tiles by their masks and focus, without training."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from molpath_platform.slides.focus import MIN_SHARPNESS
from molpath_platform.slides.patches import BLUR, KEPT

_PARAMETER_NAME = "focus_logistic"
_FOCUS_SLOPE = 8.0


def serialize_tissue_gate() -> bytes:
    """Return the gate's model file: the midpoint and slope of a logistic function of sharpness."""
    return safetensors.numpy.save({_PARAMETER_NAME: np.array([MIN_SHARPNESS, _FOCUS_SLOPE])})


def is_builtin_gate(model_path: Path) -> bool:
    """Return whether the gate file `model_path` is from `serialize_tissue_gate`."""
    with safetensors.safe_open(model_path, "numpy") as file:
        return file.keys() == [_PARAMETER_NAME]


def compute_tissue_probabilities(
    model_path: Path, reason: NDArray[np.int8], tissue: np.ndarray, sharpness: np.ndarray
) -> NDArray[np.float32]:
    """Compute each tile's tissue fraction, multiplied by the probability that it is in focus.

    Args:
        model_path: The gate's file.
        reason: Each tile's quality control result. A tile that was not read scores 0.
        tissue: The fraction of each tile that is tissue.
        sharpness: The sharpness of each tile.
    """
    midpoint, slope = safetensors.numpy.load_file(model_path)[_PARAMETER_NAME]
    focus_probability = (1 + np.tanh(slope * (sharpness - midpoint) / 2)) / 2
    return np.where(np.isin(reason, (KEPT, BLUR)), tissue * focus_probability, 0).astype(np.float32)
