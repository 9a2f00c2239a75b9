"""Tile classifiers: a backbone and a head, serialized as NumPy arrays."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from molpath_platform.devices import get_default_device
from molpath_platform.encoders.tensors import copy_to_device
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import ConfigError
from molpath_platform.streaming.feeder import get_feeder
from molpath_platform.streaming.network import Network

type Arrays = dict[str, np.ndarray]
type HeadType = Literal["linear", "dense"]

SMALL_CNN = "small_cnn"
SPEC_KEY = "blueprint"
_CPU_BATCH_PX = 8 * 224**2
_GPU_BATCH_PX = 128 * 224**2


@dataclass(frozen=True)
class ClassifierSpec:
    """Describe how to rebuild a classifier. The fields are stored as JSON with its weights.

    Attributes:
        architecture: A timm architecture, or `small_cnn`.
        head: `linear` is global pooling and one layer; `dense` has two hidden layers.
        n_outputs: Number of logits.
        input_px: Side of an input tile.
        arguments: Keyword arguments of `timm.create_model`.
        mean: Channel means for input normalization, on a scale from 0 to 1.
        std: Channel standard deviations, on the same scale.
    """

    architecture: str
    head: HeadType
    n_outputs: int
    input_px: int
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


class TileClassifier(nn.Module):
    """Classify tiles with a convolutional backbone and a head.

    Args:
        spec: The architecture and its input format.
        backbone: An existing backbone. By default, one is built with random weights.

    Raises:
        ConfigError: The backbone is not convolutional, or does not accept `spec.input_px`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ClassifierSpec, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.backbone: Any = backbone or _build_backbone(spec.architecture, **spec.arguments)
        if hasattr(self.backbone, "pre_logits"):  # VGG's dense layers: 120 M unused parameters.
            self.backbone.pre_logits = nn.Identity()
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            buffer = 255 * torch.tensor(values).view(1, 3, 1, 1)
            self.register_buffer(name, buffer, persistent=False)
        self.head = _build_head(spec, self._compute_sample_features())

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the feature maps of `images`, (n, 3, size, size) floats from 0 to 255."""
        images = (images - self.mean) / self.std
        return getattr(self.backbone, "forward_features", self.backbone)(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.extract_features(images))

    def to_arrays(self) -> Arrays:
        """Return a copy of the state dict and the encoded spec, for `deserialize_classifier`."""
        arrays = {
            name: tensor.detach().cpu().contiguous().numpy().copy()
            for name, tensor in self.state_dict().items()
        }
        arrays[SPEC_KEY] = np.frombuffer(json.dumps(asdict(self.spec)).encode(), np.uint8)
        return arrays

    def move_to_device(self, device: str | None = None) -> Self:
        """Move the classifier to `device`, or to the default device, and return it."""
        return self.to(device or get_default_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]

    def build_network(self) -> Network:
        """Switch to evaluation mode, and return a `Network` of float32 logits for a feeder."""
        self.eval()
        device = self.mean.device

        def forward_float32(pixels: Tensor) -> Tensor:
            return self(convert_tensor_to_images(pixels))

        def forward(pixels: Tensor) -> Tensor:
            with autocast_float16(device):
                return forward_float32(pixels).float()

        return Network(
            forward,
            _CPU_BATCH_PX if device.type == "cpu" else _GPU_BATCH_PX,
            forward_float32=forward_float32 if device.type == "cuda" else None,
        )

    def compute_logits(self, tiles: np.ndarray) -> np.ndarray:
        """Return the float32 (n, n_outputs) logits of `tiles`, uint8 (n, size, size, 3)."""
        feeder = get_feeder(str(self.mean.device))
        return feeder.submit_chunk(self.build_network(), tiles).result()

    def compute_grad_cam(self, tile: np.ndarray, output_index: int) -> np.ndarray:
        """Compute the Grad-CAM heatmap of one logit, relative to the mean logit.

        Args:
            tile: uint8 (size, size, 3) pixels.
            output_index: Index of the logit to explain.

        Returns:
            (size, size) values from 0 to 1.
        """
        self.eval()
        with torch.no_grad():
            features = self.extract_features(convert_to_images(tile[None], self.mean.device))
        logits = self.head(features.requires_grad_())[0]
        (gradient,) = torch.autograd.grad(logits[output_index] - logits.mean(), features)
        channel_weights = gradient.mean(dim=(2, 3), keepdim=True)
        heatmap = (channel_weights * features.detach()).sum(1, keepdim=True)
        heatmap = nn.functional.interpolate(heatmap.relu(), tile.shape[:2], mode="bilinear")
        return (heatmap / (heatmap.max() + 1e-12))[0, 0].cpu().numpy()

    @torch.no_grad()
    def _compute_sample_features(self) -> Tensor:
        """Return the feature maps of one blank tile, whose shape sizes the head."""
        spec = self.spec
        self.eval()
        try:
            features = self.extract_features(torch.zeros(1, 3, spec.input_px, spec.input_px))
        except (RuntimeError, AssertionError) as error:
            raise ConfigError(
                f"{spec.architecture} does not accept an `input_px` of {spec.input_px}: {error}"
            ) from None
        if features.ndim != 4:
            raise ConfigError(
                f"`architecture` must be a convolutional network, and {spec.architecture} is not."
            )
        return features


def build_classifier(
    architecture: str,
    head: HeadType,
    output_count: int,
    input_px: int,
    *,
    weights: Weights | None = None,
    base_arrays: Arrays | None = None,
) -> TileClassifier:
    """Build a classifier with a newly initialized head, on the CPU.

    Args:
        architecture: A timm architecture or `small_cnn`, for a backbone with random weights.
        head: The type of head.
        output_count: Number of logits.
        input_px: Side of an input tile.
        weights: A pretrained timm backbone. Takes precedence over `architecture`.
        base_arrays: A serialized classifier whose backbone is reused. Takes precedence over
            `weights`.
    """
    if base_arrays is not None:
        base_model = deserialize_classifier(base_arrays)
        spec = replace(base_model.spec, head=head, n_outputs=output_count, input_px=input_px)
        return TileClassifier(spec, base_model.backbone)
    if weights is None:
        return TileClassifier(ClassifierSpec(architecture, head, output_count, input_px))
    directory = weights.fetch_directory()
    config = json.loads((directory / "config.json").read_bytes())
    if "architecture" not in config:
        raise ConfigError(f"`architecture`: {weights.name} is not a timm model.")
    backbone: Any = _build_backbone(f"local-dir:{directory}", pretrained=True)
    spec = ClassifierSpec(
        config["architecture"],
        head,
        output_count,
        input_px,
        arguments=config.get("model_args", {}),
        mean=tuple(backbone.pretrained_cfg["mean"]),
        std=tuple(backbone.pretrained_cfg["std"]),
    )
    return TileClassifier(spec, backbone)


def deserialize_classifier(arrays: Arrays) -> TileClassifier:
    """Rebuild a classifier on the CPU from the result of `TileClassifier.to_arrays`."""
    network = TileClassifier(ClassifierSpec(**json.loads(arrays[SPEC_KEY].tobytes())))
    state = {
        name: torch.tensor(arrays[name]).view_as(tensor)
        for name, tensor in network.state_dict().items()
    }
    network.load_state_dict(state)
    return network


def convert_tensor_to_images(pixels: Tensor) -> Tensor:
    """Convert uint8 (n, h, w, 3) `pixels` to channels-last (n, 3, h, w) floats."""
    return pixels.permute(0, 3, 1, 2).float()


def convert_to_images(tiles: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 (n, h, w, 3) `tiles` to channels-last (n, 3, h, w) floats on `device`."""
    pixels = torch.from_numpy(np.require(tiles, requirements=["C", "W"]))
    return convert_tensor_to_images(copy_to_device(pixels, device))


def autocast_float16(device: torch.device) -> torch.autocast:
    """Return a context that autocasts to float16 if `device` is a CUDA device."""
    return torch.autocast("cuda", torch.float16, enabled=device.type == "cuda")


def _build_backbone(architecture: str, **arguments: Any) -> nn.Module:
    if architecture == SMALL_CNN:
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((3, 12), (12, 24), (24, 24)):
            convolution = nn.Conv2d(in_channels, out_channels, 5, padding=2, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers)
    import timm

    try:
        return timm.create_model(architecture, num_classes=0, **arguments)
    except RuntimeError as error:
        raise ConfigError(f"`architecture`: timm cannot build {architecture} ({error}).") from None


def _build_head(spec: ClassifierSpec, sample_features: Tensor) -> nn.Module:
    if spec.head == "linear":
        output_layer = nn.Linear(sample_features.shape[1], spec.n_outputs)
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), output_layer)
    feature_count = sample_features.numel()
    first_layer = nn.Linear(feature_count, 1024)
    second_layer = nn.Linear(1024, 256)
    for layer in (first_layer, second_layer):
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return nn.Sequential(
        nn.Flatten(),
        nn.BatchNorm1d(feature_count),
        first_layer,
        nn.ReLU(),
        second_layer,
        nn.ReLU(),
        nn.Linear(256, spec.n_outputs),
    )
