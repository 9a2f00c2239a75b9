"""Compute tile embeddings with a timm model, a transformers model or a plugin."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from molpath_platform.encoders.loading import LoadedModel, load_model
from molpath_platform.encoders.plugin import EncoderPlugin
from molpath_platform.encoders.weights import Weights
from molpath_platform.streaming.feeder import get_feeder
from molpath_platform.streaming.network import Network

# A CPU is fastest when the activations of a batch fit in its cache.
_CPU_BATCH_PX = 8 * 224**2
_GPU_BATCH_PX = 256 * 224**2
_PROBE_PX = 224
_MAX_PROBE_ERROR = 0.004
"""Relative to the norm. The documented tolerance, on any tile, is 0.01."""


class _PluginModel:
    """A plugin's network, whose exceptions and invalid outputs become errors that name it."""

    resize_px = None

    def __init__(self, plugin: EncoderPlugin) -> None:
        model = plugin.load_model()
        self.mean = model.mean
        self.std = model.std
        self.input_px = model.input_px
        self._network = model.network
        self._plugin = plugin
        self._feature_count_by_side_px: dict[int, int] = {}

    def move_to_device(self, device: torch.device) -> None:
        self._network.to(device)

    def compute_embeddings(self, images: Tensor) -> Tensor:
        batch_shape = tuple(images.shape)
        try:
            # Channels-last would break networks that call `Tensor.view`.
            output = self._network(images.contiguous())
        except torch.OutOfMemoryError, MemoryError:
            raise
        except Exception as error:  # A user's network can raise anything.
            raise self._plugin.build_error(
                f"failed on a batch of shape {batch_shape} with {type(error).__name__}: {error}"
            ) from error
        if not isinstance(output, Tensor):
            raise self._plugin.build_error(
                f"returned {type(output).__name__} for a batch. It must return a tensor of shape "
                "(n, features)"
            )
        feature_count: int | str = "features"
        if output.ndim == 2 and output.shape[1]:
            side_px = batch_shape[-1]
            feature_count = self._feature_count_by_side_px.setdefault(side_px, output.shape[1])
        if tuple(output.shape) != (len(images), feature_count):
            raise self._plugin.build_error(
                f"returned shape {tuple(output.shape)} for a batch of shape {batch_shape}. It "
                f"must return shape ({len(images)}, {feature_count})"
            )
        return output.float()


class Encoder:
    """Embed tiles with a pretrained image model.

    Args:
        weights: The model's files, or its plugin.
        device: The torch device to run on.
        uses_float16: Whether to compute in float16. By default, only CUDA does.

    Attributes:
        network: The encoder, with the resizing and scaling of its input, for a `DeviceFeeder`.
        has_float16_weights: False if float16 is not used, or is used only through autocast.

    Raises:
        ConfigError: `weights` is unavailable, is not a timm or transformers image model, or is
            a plugin that cannot be loaded.
    """

    def __init__(
        self,
        weights: Weights | EncoderPlugin,
        device: str = "cpu",
        *,
        uses_float16: bool | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.has_float16_weights = False
        self._weights = weights
        self._model = self._load_model()
        self._mean = _scale_to_pixel_range(self._model.mean, self.device)
        self._std = _scale_to_pixel_range(self._model.std, self.device)
        self.network = Network(
            self._embed_in_float32,
            _CPU_BATCH_PX if self.device.type == "cpu" else _GPU_BATCH_PX,
            self._model.input_px,
        )
        if self.device.type == "cuda" if uses_float16 is None else uses_float16:
            self._convert_weights()
            self.network.forward = self._embed_in_float16
            self.network.forward_float32 = self._embed_in_float32
            self.network.is_compilable = isinstance(weights, Weights)

    def embed(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the (n, features) embeddings of `tiles`, of shape (n, size, size, 3).

        Each out-of-memory error halves the batch size, for later calls too.
        """
        return get_feeder(str(self.device)).submit_chunk(self.network, tiles).result()

    def _load_model(self) -> LoadedModel | _PluginModel:
        weights = self._weights
        model = _PluginModel(weights) if isinstance(weights, EncoderPlugin) else load_model(weights)
        model.move_to_device(self.device)
        return model

    @cached_property
    def _float32_model(self) -> LoadedModel | _PluginModel:
        """Return the model in float32. Converted weights are loaded again, at an overflow."""
        return self._load_model() if self.has_float16_weights else self._model

    def _convert_weights(self) -> None:
        """Convert the weights to float16, if the embeddings of a fixed image then stay close."""
        model = self._model
        if isinstance(model, _PluginModel):  # Its code may create float32 tensors.
            return
        size_px = model.input_px or _PROBE_PX
        noise = np.random.default_rng(0).integers(256, size=(size_px // 8, size_px // 8, 3))
        tile = cv2.resize(noise.astype(np.uint8), (size_px, size_px))
        with torch.no_grad(), suppress(RuntimeError):  # A layer may lack a float16 kernel.
            images = self._prepare_images(torch.from_numpy(tile[None]).to(self.device))
            expected = model.compute_embeddings(images)
            model.network.half()
            error = model.compute_embeddings(images.half()).float() - expected
            self.has_float16_weights = bool(error.norm() <= _MAX_PROBE_ERROR * expected.norm())
        if not self.has_float16_weights:
            self._model = self._load_model()

    def _embed_in_float32(self, pixels: Tensor) -> Tensor:
        return self._float32_model.compute_embeddings(self._prepare_images(pixels))

    def _embed_in_float16(self, pixels: Tensor) -> Tensor:
        images = self._prepare_images(pixels)
        if self.has_float16_weights:
            return self._model.compute_embeddings(images.half()).float()
        with torch.autocast(self.device.type, torch.float16):
            return self._model.compute_embeddings(images).float()

    def _prepare_images(self, pixels: Tensor) -> Tensor:
        """Resize, crop and scale uint8 (n, h, w, 3) `pixels` to float32 (n, 3, h, w)."""
        input_px = self._model.input_px or pixels.shape[2]
        resize_px = self._model.resize_px or input_px
        if isinstance(self._model, _PluginModel) and input_px == pixels.shape[2]:
            # A plugin takes contiguous channels. Reordering bytes is faster than reordering floats.
            images = pixels.permute(0, 3, 1, 2).contiguous().float()
            return images.sub_(self._mean.view(3, 1, 1)).div_(self._std.view(3, 1, 1))
        images = pixels.float()
        if resize_px != images.shape[2]:
            resized = nn.functional.interpolate(
                images.permute(0, 3, 1, 2), resize_px, mode="bicubic", antialias=True
            )
            images = resized.clamp_(0, 255).permute(0, 2, 3, 1)
        if resize_px != input_px:
            start = (resize_px - input_px) // 2
            images = images[:, start : start + input_px, start : start + input_px]
        # A CPU vectorises over whole rows, but not over three channels.
        width = images.shape[2]
        rows = images.flatten(2).sub_(self._mean.repeat(width)).div_(self._std.repeat(width))
        return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)


def _scale_to_pixel_range(channel_values: Sequence[float], device: torch.device) -> Tensor:
    return 255 * torch.tensor(channel_values, dtype=torch.float32, device=device)
