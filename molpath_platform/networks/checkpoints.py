"""Save and restore the state of tile classifier training, as one safetensors file."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from molpath_platform.files import write_bytes

type LearningCurve = list[dict[str, float]]


@dataclass
class TrainingState:
    """Hold everything that training carries from one epoch to the next.

    Attributes:
        network: The network being trained.
        optimizer: The optimizer of its parameters.
        scaler: The loss scaler, which is enabled only for float16 training.
        curve: The metrics of each completed epoch.
        best_tensors: The state dict of the best epoch, and its validation logits under `logits`.
    """

    network: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.GradScaler
    curve: LearningCurve = field(default_factory=list)
    best_tensors: dict[str, Tensor] = field(default_factory=dict)


def copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return detached, contiguous CPU copies of `tensors`."""
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }


def save_checkpoint(path: Path, state: TrainingState) -> None:
    """Write `state` to `path` atomically."""
    tensors = {f"now/{name}": tensor for name, tensor in state.network.state_dict().items()}
    for index, parameter_state in state.optimizer.state_dict()["state"].items():
        for name, value in parameter_state.items():
            tensors[f"{index}/{name}"] = torch.as_tensor(value)
    tensors = copy_to_cpu(tensors)
    tensors |= {f"best/{name}": tensor for name, tensor in state.best_tensors.items()}
    metadata = {"curve": json.dumps(state.curve), "scaler": json.dumps(state.scaler.state_dict())}
    metadata["checksum"] = _compute_checksum(tensors, metadata)
    write_bytes(path, save(tensors, metadata))


def restore_checkpoint(path: Path, state: TrainingState) -> None:
    """Load the checkpoint at `path` into `state`. It may have been written on another device.

    A damaged checkpoint leaves `state` unchanged, so that training starts again.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            keys = file.keys()
            tensors = {key: file.get_tensor(key).clone() for key in keys}
    except SafetensorError:
        return
    if metadata.pop("checksum", None) != _compute_checksum(tensors, metadata):
        return
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    state.curve = json.loads(metadata["curve"])
    state.best_tensors = groups.pop("best")
    state.network.load_state_dict(groups.pop("now"))
    _restore_optimizer(state.optimizer, {int(index): group for index, group in groups.items()})
    if scaler_state := json.loads(metadata["scaler"]):
        state.scaler.load_state_dict(scaler_state)


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    hasher = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.numpy().tobytes())
    return hasher.hexdigest()


def _restore_optimizer(
    optimizer: torch.optim.Optimizer, parameter_states: dict[int, dict[str, Tensor]]
) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter_state in parameter_states.items():
        for name, tensor in parameter_state.items():
            if tensor.ndim:
                # A fused optimizer requires its state to have the strides of the parameter.
                parameter_state[name] = torch.empty_like(parameters[index]).copy_(tensor)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": parameter_states})
