"""The input and output types of a MIL head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from molpath_platform.methods.base import IndexArray
from molpath_platform.methods.common.spill import concatenate_rows
from molpath_platform.methods.mil.tiles import TileBag


@dataclass(frozen=True)
class HeadOutput:
    """The output of a head. At least one of `bags` and `tiles` is set."""

    bags: Tensor | None = None
    """Shape (bags, outputs). None selects the mean of `tiles`, weighted by the attention."""
    tiles: Tensor | None = None
    """Shape (tiles, outputs)."""
    attention: Tensor | None = None
    """Attention logits, shape (tiles,). A softmax over each bag converts them to weights."""


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Convert `values` to a tensor on `device`, without waiting for queued CUDA kernels."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


class TileGroups:
    """A partition of a batch's tiles, which converts between the packed and padded layouts.

    The indices are computed on the host, so no operation synchronises with the device.

    Args:
        group_index: The group of each tile, shape (tiles,), numbered from 0 without gaps.
        device: The device of the tensors to convert.
    """

    def __init__(self, group_index: IndexArray, device: torch.device) -> None:
        sizes = np.bincount(group_index)
        mask = np.arange(sizes.max()) < sizes[:, None]
        padded_index = np.empty(len(group_index), np.int64)
        padded_index[np.argsort(group_index, kind="stable")] = np.flatnonzero(mask)
        self._padded_index = copy_to_device(padded_index, device)
        self.mask = copy_to_device(mask, device)
        """Shape (groups, max tiles). True for a tile and false for padding."""

    def pad(self, values: Tensor, fill_value: float = 0) -> Tensor:
        """Convert `values` from (tiles, ...) to (groups, max tiles, ...), with `fill_value`."""
        padded = values.new_full((self.mask.numel(), *values.shape[1:]), fill_value)
        return padded.index_copy_(0, self._padded_index, values).unflatten(0, self.mask.shape)

    def pack(self, padded: Tensor) -> Tensor:
        """Convert `padded` from (groups, max tiles, ...) to (tiles, ...)."""
        return padded.flatten(0, 1).index_select(0, self._padded_index)

    def average(self, values: Tensor, attention: Tensor | None = None) -> Tensor:
        """Average `values`, shape (tiles, channels), over each group.

        Args:
            values: The values to average. The result has shape (groups, channels).
            attention: The logits of the weights, shape (tiles,). None gives equal weights.
        """
        if attention is None:
            attention = values.new_zeros(len(values))
        weights = self.pad(attention, -torch.inf).softmax(dim=1)
        return (weights[..., None] * self.pad(values)).sum(dim=1)


class TileBatch:
    """The input of a head: the tiles of several bags, packed along the first axis.

    Every attribute except `features` is computed on first use.

    Args:
        bags: The tiles of each bag.
        feature_mean: Subtracted from the embeddings, shape (features,). It sets the device.
        feature_std: The divisor of the centred embeddings, shape (features,).
    """

    def __init__(self, bags: Sequence[TileBag], feature_mean: Tensor, feature_std: Tensor) -> None:
        self._device = feature_mean.device
        self._slides = [slide for bag in bags for slide in bag]
        self._slide_counts = [len(bag) for bag in bags]
        tile_counts = [len(slide) for slide in self._slides]
        self._slide_index = np.arange(len(tile_counts)).repeat(tile_counts)
        features = concatenate_rows([slide.features for slide in self._slides])
        self.features = copy_to_device(features, self._device).sub_(feature_mean).div_(feature_std)
        """Standardised embeddings, shape (tiles, features)."""

    @cached_property
    def bags(self) -> TileGroups:
        """The tiles grouped by bag."""
        bag_index_by_slide = np.arange(len(self._slide_counts)).repeat(self._slide_counts)
        return TileGroups(bag_index_by_slide[self._slide_index], self._device)

    @cached_property
    def windows(self) -> TileGroups:
        """The tiles grouped by window. A window never contains tiles of two slides."""
        window_index = np.concatenate([slide.window_index for slide in self._slides])
        keys = self._slide_index * (window_index.max() + 1) + window_index
        return TileGroups(np.unique(keys, return_inverse=True)[1], self._device)

    @cached_property
    def slide_index(self) -> Tensor:
        """The index of each tile's slide among all slides of the batch, shape (tiles,)."""
        return copy_to_device(self._slide_index, self._device)

    @cached_property
    def positions(self) -> Tensor:
        """Coordinates in units of the slide's tile spacing, shape (tiles, 2). Zero if unknown."""
        return self._positions_or_nan.nan_to_num()

    @cached_property
    def has_position(self) -> Tensor:
        """Whether each tile's slide has coordinates, shape (tiles,)."""
        return self._positions_or_nan[:, 0].isfinite()

    @cached_property
    def _positions_or_nan(self) -> Tensor:
        positions = np.concatenate([slide.positions for slide in self._slides])
        return copy_to_device(positions, self._device)
