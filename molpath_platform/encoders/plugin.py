"""Encoders that users supply: the protocol, and how a plugin is found, loaded and versioned."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from molpath_platform.encoders.presets import PRESETS
from molpath_platform.errors import ConfigError
from molpath_platform.files import compute_digest, compute_file_digest
from molpath_platform.plugins import ENCODER_GROUP, Plugin, find_plugin

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class EncoderModel:
    """Describe a plugin's network and its input.

    Attributes:
        network: Maps a float batch (n, 3, height, width) to embeddings (n, features).
        mean: Channel means that are subtracted from the batch, on a scale from 0 to 1.
        std: Channel standard deviations by which it is then divided, on the same scale.
        input_px: The side to which tiles are resized, or None to keep their size.
        files: The files that the plugin reads, such as its weights. A change to one makes the
            embeddings stale. A relative path is relative to the project directory.
    """

    network: nn.Module
    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    input_px: int | None = None
    files: Sequence[Path | str] = ()

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError(
                f"mean and std must have 3 values each, and std must be positive, but mean is "
                f"{self.mean} and std is {self.std}"
            )
        if self.input_px is not None and self.input_px < 1:
            raise ValueError(f"input_px must be positive, not {self.input_px}")
        if isinstance(self.files, str | Path):
            raise TypeError(f"files must be a list of paths, not the single path {self.files}")


class EncoderFactory(Protocol):
    """Declare the function that `encoder:` names."""

    def __call__(self) -> nn.Module | EncoderModel:
        """Build the encoder on the CPU. A bare module receives pixels on a scale from 0 to 1."""


@dataclass(frozen=True)
class EncoderPlugin:
    """Refer to an `EncoderFactory`. Only `load_model` imports it, or torch."""

    plugin: Plugin
    project_directory: Path
    version: str | None = None
    """If set, the result of `compute_version` that a loaded model must have."""

    @property
    def name(self) -> str:
        """Return `module:name`."""
        return self.plugin.reference

    def load_model(self) -> EncoderModel:
        """Import and call the factory, and return its model in evaluation mode.

        Raises:
            ConfigError: The factory fails or returns another type, a declared file is missing, or
                the model does not have `version`.
        """
        from torch import nn

        factory: EncoderFactory = self.plugin.load_object()
        try:
            result = factory()
        except Exception as error:  # A user's function can raise anything.
            raise self.build_error(f"raised {type(error).__name__}: {error}") from error
        model = result if isinstance(result, EncoderModel) else EncoderModel(result)
        if not isinstance(model.network, nn.Module):
            raise self.build_error(
                f"returned {type(model.network).__name__}. It must return a torch.nn.Module, or "
                "an EncoderModel of one"
            )
        for path in self.list_files(model):
            if not path.is_file():
                raise self.build_error(f"declares {path} in `files`, but there is no such file")
        if self.version is not None and self.compute_version(model) != self.version:
            raise self.build_error(
                "differs from the version that was recorded. It must build the same weights in "
                "every call, and list the files that it reads in `EncoderModel.files`. If it was "
                "edited during the run, run again"
            )
        model.network.eval()
        return model

    def list_files(self, model: EncoderModel) -> list[Path]:
        """Return the absolute paths of the files that `model` declares."""
        return [self.project_directory / Path(path).expanduser() for path in model.files]

    def compute_version(self, model: EncoderModel) -> str:
        """Hash the plugin's name and source, and the state dict, input and files of `model`."""
        return compute_digest(
            self.name,
            self.plugin.compute_source_digest(),
            _compute_state_digest(model.network),
            [float(value) for value in (*model.mean, *model.std)],
            model.input_px,
            [compute_file_digest(path) for path in self.list_files(model)],
        )

    def build_error(self, problem: str) -> ConfigError:
        """Build the error that fails a step. `problem` continues "the plugin NAME"."""
        return ConfigError(f"encoder: the plugin {self.name} {problem.removesuffix('.')}.")


def find_encoder_plugin(name: str, project_directory: Path) -> EncoderPlugin | None:
    """Return the plugin that a value of `encoder` names, or None if it names a pretrained model.

    Args:
        name: `module:name`, the name of an entry point, or the name of a model.
        project_directory: The directory of `molpath.yaml`.
    """
    if "/" in name or name in PRESETS:  # This also avoids scanning the installed packages.
        return None
    plugin = find_plugin(name, ENCODER_GROUP, project_directory)
    return EncoderPlugin(plugin, project_directory) if plugin else None


def _compute_state_digest(network: nn.Module) -> str:
    import torch

    state_hash = hashlib.sha256()
    for name, value in network.state_dict().items():
        if isinstance(value, torch.Tensor):
            tensor = value.dequantize() if value.is_quantized else value.to_dense()
            state_hash.update(name.encode())
            state_hash.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state_hash.hexdigest()
