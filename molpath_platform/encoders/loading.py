"""Build a timm or transformers network from its files, and check that its weights are complete."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from molpath_platform.encoders.presets import PRESETS, Pooling, Preset
from molpath_platform.encoders.settings import (
    build_loading_error,
    is_timm_config,
    read_model_config,
    resolve_settings,
)
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import format_list

type _Forward = Callable[[Tensor], Tensor]

# The tensors of task heads and of pretraining, and constant buffers. No embedding depends on them.
_UNUSED_TENSOR_PATTERN = re.compile(
    r"^(\w*(head|classifier|decoder)\w*|fc|last_linear|classif|AuxLogits|logit_(scale|bias))(\.|$)"
    r"|(^|\.)pooler\."
    r"|(mask_token|position_ids|num_batches_tracked|relative_position_index|attn_mask)$"
)
_TIMM_KEYS_PATTERN = re.compile(r"(Missing|Unexpected) keys \((.*)\)")


@dataclass(frozen=True)
class LoadedModel:
    """Hold a network, and its input format as in `EncoderSettings`."""

    network: nn.Module
    compute_embeddings: _Forward
    mean: Sequence[float]
    std: Sequence[float]
    input_px: int | None
    resize_px: int | None

    def move_to_device(self, device: torch.device) -> None:
        """Move the network to `device`, in the channels-last layout."""
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_model(weights: Weights) -> LoadedModel:
    """Load `weights` on the CPU, in evaluation mode. No code of the model's own is run.

    Raises:
        ConfigError: The files are unavailable, or do not match the network that they describe.
    """
    directory = weights.fetch_directory()
    settings = resolve_settings(weights, directory)
    is_timm = is_timm_config(read_model_config(directory))
    load_network = _load_timm_network if is_timm else _load_transformers_network
    try:
        network, forward = load_network(
            directory, PRESETS.get(settings.preset or ""), settings.pooling
        )
    except Exception as error:  # The libraries raise many exception types for invalid files.
        raise build_loading_error(weights, error) from error
    return LoadedModel(
        network, forward, settings.mean, settings.std, settings.input_px, settings.resize_px
    )


def _load_timm_network(
    directory: Path, preset: Preset | None, pooling: Pooling
) -> tuple[nn.Module, _Forward]:
    import timm

    arguments: dict[str, Any] = {"num_classes": 0}
    if preset is not None:
        arguments |= preset.timm_arguments | {"global_pool": ""}
        if preset.uses_swiglu:
            arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    # When timm drops a classifier, it tolerates all mismatched tensors, and only logs their names.
    with _capture_log_records("timm") as records:
        network = timm.create_model(f"local-dir:{directory}", pretrained=True, **arguments).eval()
    matches = filter(None, (_TIMM_KEYS_PATTERN.match(record.getMessage()) for record in records))
    names = {match[1]: match[2].split(", ") for match in matches}
    _check_tensor_names(names.get("Missing", ()), names.get("Unexpected", ()))
    prefix_token_count = getattr(network, "num_prefix_tokens", 1)
    fused_network = _fuse_batch_norm(network)

    def compute_embeddings(images: Tensor) -> Tensor:
        output = fused_network(images)
        return output if output.ndim == 2 else _pool_tokens(output, prefix_token_count, pooling)

    return fused_network, compute_embeddings


def _load_transformers_network(
    directory: Path, preset: Preset | None, pooling: Pooling
) -> tuple[nn.Module, _Forward]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = read_model_config(directory)
    class_name = "AutoModel"
    if preset is not None and preset.transformers_class:
        class_name = preset.transformers_class
    elif pooling == "projection" and "vision_config" not in config:
        (class_name,) = config["architectures"]
    network, loading_info = getattr(transformers, class_name).from_pretrained(
        directory, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    _check_tensor_names(loading_info["missing_keys"], loading_info["unexpected_keys"])
    network.eval()
    if "vision_config" in config:
        if not hasattr(network, "get_image_features") or not hasattr(network, "text_model"):
            raise ValueError(f"{type(network).__name__} has no pooled image embedding")
        del network.text_model
        return network, lambda images: network.get_image_features(images).pooler_output
    if network.main_input_name != "pixel_values":
        raise ValueError(f"its input is {network.main_input_name}, not pixel_values")
    prefix_token_count = 1 + getattr(network.config, "num_register_tokens", 0)

    def compute_embeddings(images: Tensor) -> Tensor:
        output = network(images)
        if pooling == "projection":
            return output.image_embeds
        if pooling == "pooler" or output.last_hidden_state.ndim == 4:
            return output.pooler_output.flatten(1)
        if pooling == "mean":
            return output.last_hidden_state.mean(1)
        return _pool_tokens(output.last_hidden_state, prefix_token_count, pooling)

    return network, compute_embeddings


def _check_tensor_names(missing_names: Iterable[str], unexpected_names: Iterable[str]) -> None:
    """Raise `ValueError` if the network lacks weights, or would ignore some of the backbone's."""
    problems = (
        (missing_names, "the weights file has no tensor"),
        (unexpected_names, "the network in config.json would ignore the tensor"),
    )
    for names, problem in problems:
        if backbone_names := [name for name in names if not _UNUSED_TENSOR_PATTERN.search(name)]:
            raise ValueError(f"{problem} {format_list(sorted(backbone_names), 3)}")


@contextmanager
def _capture_log_records(logger_name: str) -> Iterator[list[logging.LogRecord]]:
    """Yield the list that receives a logger's records. They are not printed."""
    logger = logging.getLogger(logger_name)
    handler = BufferingHandler(capacity=10_000)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
        logger.setLevel(logging.ERROR)


def _pool_tokens(tokens: Tensor, prefix_token_count: int, pooling: Pooling) -> Tensor:
    if pooling == "class_and_mean":
        return torch.cat([tokens[:, 0], tokens[:, prefix_token_count:].mean(dim=1)], dim=1)
    return tokens[:, 0].clone()  # A view would keep every token in memory.


def _fuse_batch_norm(network: nn.Module) -> nn.Module:
    from torch.fx.experimental.optimization import fuse

    if any(type(module) is nn.BatchNorm2d for module in network.modules()):
        with suppress(Exception):  # A network that cannot be traced runs unfused.
            return fuse(network)
    return network
