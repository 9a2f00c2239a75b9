"""Identify an encoder and a slide's stain across processes, without importing torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from molpath_platform.encoders.plugin import EncoderPlugin
from molpath_platform.encoders.weights import Weights
from molpath_platform.streaming.network import Network

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class EncoderSpec:
    """Implement `NetworkSpec` for an encoder. A new `weights_version` loads it again."""

    weights: Weights | EncoderPlugin
    weights_version: str

    def load_network(self, device: str) -> Network:
        """Load the encoder on the torch device `device`."""
        from molpath_platform.encoders.pretrained import Encoder

        return Encoder(self.weights, device).network


@dataclass(frozen=True, eq=False)
class StainTransform:
    """Normalise uint8 tiles (n, height, width, 3) on their device, as `StainFit` does on a CPU."""

    factor_tables: NDArray[np.float32]
    """The value of `StainFit.factor_tables`."""

    def __call__(self, tiles: Tensor) -> Tensor:
        import torch
        from torch.nn.functional import embedding

        from molpath_platform.encoders.tensors import copy_to_device

        tables = copy_to_device(torch.tensor(self.factor_tables), tiles.device)
        product = embedding(tiles[..., 0].int(), tables[0])
        for channel in (1, 2):
            product *= embedding(tiles[..., channel].int(), tables[channel])
        return product.add_(0.5).clamp_(max=255).to(torch.uint8)
