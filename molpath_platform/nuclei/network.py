"""A small U-Net that predicts nucleus foreground and each pixel's depth within its nucleus."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from molpath_platform.errors import ConfigError
from molpath_platform.files import write_bytes
from molpath_platform.networks.classifier import autocast_float16, convert_tensor_to_images
from molpath_platform.streaming.network import Network

# A CPU takes one window at a time, which keeps its activations in the cache.
_CPU_BATCH_PX = 1
_GPU_BATCH_PX = 8 * 600**2
_FORMAT_METADATA = {"format": "molpath-nuclei", "format_version": "1"}


class NucleusNet(nn.Module):
    """A three-level U-Net for images at NETWORK_MPP.

    No layer runs at full resolution, where convolutions with few channels are memory-bound on a
    CPU. A pixel shuffle restores the input resolution.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_build_block(3, 32, 4, 2), _build_block(32, 32))
        self.middle = nn.Sequential(
            _build_block(32, 64, 3, 2), _build_block(64, 64), _build_block(64, 64)
        )
        self.coarse = nn.Sequential(
            _build_block(64, 96, 3, 2), _build_block(96, 96), _build_block(96, 64, 1)
        )
        self.middle_up = nn.Sequential(_build_block(64, 64), _build_block(64, 32, 1))
        self.fine_up = _build_block(32, 32)
        self.head = nn.Conv2d(32, 2 * 4, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Predict the foreground logit and the normalised depth, from 0 to 1, of each pixel.

        Args:
            images: Floats from 0 to 255, of shape (n, 3, height, width). Both sides must be
                multiples of STRIDE_PX.

        Returns:
            A tensor of shape (n, 2, height, width).
        """
        # The logarithm preserves contrast in densely stained regions.
        fine = self.fine(torch.log(images + 24) * 2 - 10)
        middle = self.middle(fine)
        middle = self.middle_up(_upsample_features(self.coarse(middle)).add_(middle))
        fine = self.fine_up(_upsample_features(middle).add_(fine))
        return functional.pixel_shuffle(self.head(fine), 2)


def _build_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    padding = (kernel_size - 1) // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _upsample_features(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2)


def save_network(network: NucleusNet, path: Path, credit: str = "") -> None:
    """Write the weights of `network` to a safetensors file.

    Args:
        network: The network to save.
        path: Output file.
        credit: Attribution of the training data, stored in the file's metadata.
    """
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_bytes(path, save(tensors, _FORMAT_METADATA | {"credit": credit}))


def load_network(path: Path) -> NucleusNet:
    """Load a trainable network on the CPU.

    Args:
        path: A file written by `save_network`.

    Raises:
        ConfigError: The file is unreadable or has another format or format version.
    """
    network = NucleusNet()
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if not _FORMAT_METADATA.items() <= metadata.items():
                raise SafetensorError("the file is for another network or a newer MolPath version")
            tensor_names = file.keys()
            network.load_state_dict({name: file.get_tensor(name) for name in tensor_names})
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{path} does not contain nucleus weights from `molpath tune-nuclei` ({error})."
        ) from None
    return network


def load_inference_network(path: Path, device: str) -> Network:
    """Load a network for inference, with batch normalisation fused into convolutions.

    Args:
        path: A file written by `save_network`.
        device: The torch device to load onto. On CUDA, the outputs are float16.
    """
    network = load_network(path).eval().requires_grad_(False)
    for block in list(network.modules()):
        if isinstance(block, nn.Sequential) and isinstance(block[-1], nn.ReLU):
            block[0] = fuse_conv_bn_eval(block[0], block[1])  # type: ignore[type-var, arg-type]
            block[1] = nn.Identity()
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def predict_maps(pixels: Tensor) -> Tensor:
        with autocast_float16(pixels.device):
            return network(convert_tensor_to_images(pixels)).contiguous()

    return Network(predict_maps, _CPU_BATCH_PX if device == "cpu" else _GPU_BATCH_PX)
