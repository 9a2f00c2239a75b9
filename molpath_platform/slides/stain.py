"""A slide's fitted stain normalisation, and how it is applied."""

from dataclasses import dataclass
from functools import cached_property, reduce

import cv2
import numpy as np
from numpy.typing import NDArray

from molpath_platform.slides.levels import OPTICAL_DENSITY, WHITE, PixelArray
from molpath_platform.slides.stain_kernel import apply_factor_tables
from molpath_platform.slides.white_point import balance_white

_REINHARD_WEIGHTS = np.interp(np.arange(256), (220, 246), (1, 0)).astype(np.float32)
"""The weight of Reinhard's transform, by the lowest channel of a white-balanced pixel."""


@dataclass(frozen=True)
class StainFit:
    """Hold the parameters of a fitted stain normalisation.

    Attributes:
        method: "macenko", "reinhard" or "vahadane".
        transform: For Reinhard, a (gain, offset) per Lab channel. Otherwise, a 3 by 3 matrix that
            maps optical density to normalised optical density.
        haematoxylin: The slide's haematoxylin unit vector in optical density.
        eosin: The slide's eosin unit vector in optical density.
        max_concentrations: The 99th percentile of each stain's concentration.
        note: The reason why `transform` is the identity, if the fit failed.
        white_point: The RGB colour that is mapped to white before `transform`, or None.
    """

    method: str
    transform: list[list[float]]
    haematoxylin: list[float] | None = None
    eosin: list[float] | None = None
    max_concentrations: list[float] | None = None
    note: str | None = None
    white_point: list[float] | None = None

    def apply_in_place(self, tile: PixelArray) -> None:
        """Normalise an image in place.

        Args:
            tile: A C-contiguous RGB image, (height, width, 3).
        """
        if self.factor_tables is not None:
            apply_factor_tables(tile.reshape(-1), self._padded_tables)
        elif self.white_point is None:
            tile[:] = self._transform_lab(tile)
        else:
            # Reinhard's offsets would colour the glass, so the transform fades out towards white.
            balanced = cv2.LUT(tile, self._balanced_levels[None])
            weight = cv2.LUT(reduce(cv2.min, cv2.split(balanced)), _REINHARD_WEIGHTS)
            tile[:] = cv2.blendLinear(self._transform_lab(balanced), balanced, weight, 1 - weight)

    @property
    def factor_tables(self) -> NDArray[np.float32] | None:
        """Return the factors of the output, by (input channel, input value, output channel).

        Reinhard's transform is not such a product, and has None.
        """
        return None if self.method == "reinhard" else self._lookup_tables

    def _transform_lab(self, rgb: PixelArray) -> PixelArray:
        lab = cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB), self._lookup_tables)
        return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)

    @cached_property
    def _balanced_levels(self) -> PixelArray:
        """Return the white-balanced value of each level of each channel, (256, 3)."""
        levels = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 3, axis=1)
        return balance_white(levels, np.array(self.white_point or [WHITE] * 3))

    @cached_property
    def _padded_tables(self) -> NDArray[np.float32]:
        return np.pad(self._lookup_tables, ((0, 0), (0, 0), (0, 1))).ravel()

    @cached_property
    def _lookup_tables(self) -> np.ndarray:
        transform = np.array(self.transform)
        if self.method == "reinhard":
            values = np.arange(256)[:, None] * transform[:, 0] + transform[:, 1]
            return np.rint(values).clip(0, WHITE).astype(np.uint8)[None]
        # The map is linear in optical density, so in intensity it is a product of one factor per
        # input channel: tables[input channel, input value, output channel].
        exponent = -OPTICAL_DENSITY[self._balanced_levels.T][..., None] * transform.T[:, None, :]
        tables = np.exp(exponent.clip(-25, 25)) * WHITE ** (1 / 3)
        return np.ascontiguousarray(tables, np.float32)
