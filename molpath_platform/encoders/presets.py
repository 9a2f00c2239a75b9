"""Settings of known encoders and architectures that their model files do not specify."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

type Rgb = tuple[float, float, float]
type Pooling = Literal["class", "class_and_mean", "mean", "projection", "pooler", "head"]
"""The class token; that and the mean patch token; the mean token or feature map; the projected
embedding of an image-text model; a transformers model's pooler; or a timm classifier's input."""

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
GPU_ENCODER = "kaiko-ai/midnight"
CPU_ENCODER = "timm/vit_small_patch16_224.dino"
NO_PRESET = "none"
_NON_COMMERCIAL_LICENCE = "CC BY-NC-ND 4.0 (gated)"


@dataclass(frozen=True)
class Preset:
    """Describe the construction, input format and pooling of a pathology encoder.

    Attributes:
        hub_id: The Hugging Face repository.
        licence: The licence of the weights.
        pooling: The class token alone, or concatenated with the mean patch token.
        mean: Channel means for input normalization, on a scale from 0 to 1.
        std: Channel standard deviations, on the same scale.
        input_px: Side of the network's input.
        resize_px: Side to which tiles are resized before a centre crop to `input_px`.
        uses_swiglu: Whether timm must build the MLP blocks as packed SwiGLU.
        timm_arguments: Keyword arguments of `timm.create_model`.
        transformers_class: The class of transformers that replaces the model's own code.
    """

    hub_id: str
    licence: str
    pooling: Pooling
    mean: Rgb = IMAGENET_MEAN
    std: Rgb = IMAGENET_STD
    input_px: int = 224
    resize_px: int | None = None
    uses_swiglu: bool = False
    timm_arguments: dict[str, Any] = field(default_factory=dict)
    transformers_class: str | None = None


_H_OPTIMUS = Preset(
    "bioptimus/H-optimus-0",
    "Apache-2.0 (gated)",
    "class",
    mean=(0.707223, 0.578729, 0.703617),
    std=(0.211883, 0.230117, 0.177517),
    timm_arguments={"init_values": 1e-5, "dynamic_img_size": False},
)
_HIBOU = Preset(
    "histai/hibou-b",
    "Apache-2.0 (gated)",
    "class",
    mean=(0.7068, 0.5755, 0.722),
    std=(0.195, 0.2316, 0.1816),
    transformers_class="Dinov2WithRegistersModel",
)
PRESETS = {
    "midnight": Preset(GPU_ENCODER, "MIT", "class_and_mean", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "h-optimus-0": _H_OPTIMUS,
    "h-optimus-1": replace(
        _H_OPTIMUS, hub_id="bioptimus/H-optimus-1", licence=_NON_COMMERCIAL_LICENCE
    ),
    "h0-mini": replace(
        _H_OPTIMUS,
        hub_id="bioptimus/H0-mini",
        licence=_NON_COMMERCIAL_LICENCE,
        uses_swiglu=True,
        timm_arguments={},
    ),
    "uni": Preset(
        "MahmoodLab/UNI",
        _NON_COMMERCIAL_LICENCE,
        "class",
        timm_arguments={"init_values": 1e-5, "dynamic_img_size": True},
    ),
    "uni2-h": Preset(
        "MahmoodLab/UNI2-h",
        _NON_COMMERCIAL_LICENCE,
        "class",
        uses_swiglu=True,
        timm_arguments={
            "img_size": 224,
            "patch_size": 14,
            "embed_dim": 1536,
            "depth": 24,
            "num_heads": 24,
            "mlp_ratio": 5.33334,
            "init_values": 1e-5,
            "reg_tokens": 8,
            "no_embed_class": True,
        },
    ),
    "virchow": Preset("paige-ai/Virchow", "Apache-2.0 (gated)", "class_and_mean", uses_swiglu=True),
    "virchow2": Preset(
        "paige-ai/Virchow2", _NON_COMMERCIAL_LICENCE, "class_and_mean", uses_swiglu=True
    ),
    "phikon-v2": Preset("owkin/phikon-v2", "Owkin non-commercial licence", "class"),
    "prov-gigapath": Preset(
        "prov-gigapath/prov-gigapath", "Research use only (gated)", "class", resize_px=256
    ),
    "hibou-b": _HIBOU,
    "hibou-l": replace(_HIBOU, hub_id="histai/hibou-L"),
}
UNTAGGED_PRESETS = frozenset({"midnight", "h-optimus-0", "uni2-h", "virchow2", "phikon-v2"})
"""The presets of release 0.1.0. A stored version without a tag was made with one, or with none."""


def find_preset_name(encoder: str) -> str | None:
    """Return the key in `PRESETS` that matches `encoder`: a name, hub id or directory path."""
    base_name = encoder.partition("@")[0].rstrip("/").rpartition("/")[2].lower()
    return base_name if base_name in PRESETS else None


_IMAGENET_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet101": "resnet101.a1h_in1k",
    "resnext50": "resnext50_32x4d.a1h_in1k",
    "vgg16": "vgg16.tv_in1k",
    "xception": "legacy_xception.tf_in1k",
    "inception_v3": "inception_v3.tv_in1k",
}


def resolve_timm_name(architecture: str) -> str:
    """Return timm's name for `architecture`, without a pretrained tag."""
    return _IMAGENET_MODELS.get(architecture, architecture).partition(".")[0]


def resolve_imagenet_weights(architecture: str) -> str:
    """Return the hub id of the ImageNet weights of `architecture`.

    An unlisted name is taken to be a hub id or a directory, and is returned unchanged.
    """
    if architecture in _IMAGENET_MODELS:
        return f"timm/{_IMAGENET_MODELS[architecture]}"
    return architecture
