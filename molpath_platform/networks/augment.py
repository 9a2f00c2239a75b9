"""Random augmentation of a batch of tiles, applied on the batch's device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from molpath_platform.encoders.tensors import copy_to_device


@dataclass(frozen=True)
class Augmentation:
    """Apply random flips, and the transforms that the attributes enable.

    Random values are drawn on the CPU, so a seed gives the same transforms on every device.

    Attributes:
        quarter_turns: Whether to rotate by a random multiple of 90 degrees.
        rotation_degrees: Maximum additional rotation.
        zoom: Maximum relative change of scale along each axis.
        shift: Maximum translation, as a fraction of the tile size.
        shear_degrees: Maximum shear.
        stain: Maximum log of a factor on the optical density. Each channel gets an additional
            factor with half that range.
    """

    quarter_turns: bool = False
    rotation_degrees: float = 0
    zoom: float = 0
    shift: float = 0
    shear_degrees: float = 0
    stain: float = 0

    def __call__(self, images: Tensor) -> Tensor:
        """Return an augmented copy of `images`, (n, 3, size, size) floats from 0 to 255."""
        image_count = len(images)
        affine = copy_to_device(self._sample_affine_matrices(image_count), images.device)
        grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
        needs_interpolation = self.rotation_degrees or self.zoom or self.shift or self.shear_degrees
        mode = "bilinear" if needs_interpolation else "nearest"
        images = functional.grid_sample(images, grid, mode, "border", align_corners=False)
        if self.stain:
            shared_log_factor = _sample_uniform(self.stain, image_count, 1, 1, 1)
            channel_log_factor = _sample_uniform(self.stain / 2, image_count, 3, 1, 1)
            exponent = (shared_log_factor + channel_log_factor).exp()
            images = 255 * (images / 255) ** copy_to_device(exponent, images.device)
        return images.contiguous(memory_format=torch.channels_last)

    def _sample_affine_matrices(self, count: int) -> Tensor:
        angle = torch.deg2rad(_sample_uniform(self.rotation_degrees, count))
        # Drawn even when unused, so that later draws do not depend on `quarter_turns`.
        quarter_turn_counts = torch.randint(4, (count,))
        if self.quarter_turns:
            angle += quarter_turn_counts * (torch.pi / 2)
        sheared_angle = angle + torch.deg2rad(_sample_uniform(self.shear_degrees, count))
        entries = [angle.cos(), -sheared_angle.sin(), angle.sin(), sheared_angle.cos()]
        scale = 1 + _sample_uniform(self.zoom, count, 1, 2)
        flip_sign = _sample_uniform(1, count, 1, 2).sign()
        linear = torch.stack(entries, dim=1).view(-1, 2, 2) * scale * flip_sign
        translation = _sample_uniform(2 * self.shift, count, 2, 1)
        return torch.cat([linear, translation], dim=2)


def _sample_uniform(limit: float, *shape: int) -> Tensor:
    """Return values of `shape`, uniform from `-limit` to `limit`."""
    return (2 * torch.rand(*shape) - 1) * limit
