"""Locate a model's files, in a local directory or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from molpath_platform.encoders.presets import NO_PRESET, PRESETS, find_preset_name
from molpath_platform.errors import ConfigError

_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pth")
# (local_files_only, weights pattern). The cache needs no network, and one format is enough.
_DOWNLOAD_ATTEMPTS = ((True, "*.safetensors"), (False, "*.safetensors"), (False, "*.bin"))


@dataclass(frozen=True)
class Weights:
    """Identify the files of a pretrained model.

    Attributes:
        name: A preset name, timm name or hub id, optionally followed by `@revision`.
        directory: The directory of a local model, or None for a hub model.
        revision: The pinned hub commit, which overrides a revision in `name`.
        preset: A key of `PRESETS` or `NO_PRESET`, which overrides the preset that `name` selects.
    """

    name: str
    directory: Path | None = None
    revision: str | None = None
    preset: str | None = None

    @property
    def preset_name(self) -> str | None:
        """Return the key in `PRESETS` that applies to the model, if any."""
        return None if self.preset == NO_PRESET else self.preset or find_preset_name(self.name)

    def fetch_directory(self) -> Path:
        """Return the directory that contains the files, downloading them if necessary.

        Raises:
            ConfigError: The download failed, or the config or the weights file is missing.
        """
        if self.directory is None:
            return _download_model(self.name, self.revision)
        if not _is_model_directory(self.directory):
            raise ConfigError(
                f"encoder: {self.directory} must contain config.json and model.safetensors, "
                "as timm and transformers save them."
            )
        return self.directory


def list_model_files(directory: Path) -> list[Path]:
    """Return the config and weights files in `directory`, sorted by name."""
    return sorted(path for path in directory.iterdir() if path.suffix in _MODEL_SUFFIXES)


def _is_model_directory(directory: Path) -> bool:
    has_config = (directory / "config.json").is_file()
    return has_config and any(path.suffix != ".json" for path in list_model_files(directory))


def _download_model(name: str, pinned_revision: str | None) -> Path:
    import huggingface_hub as hub

    repo_id, _, requested_revision = name.removeprefix("hf-hub:").partition("@")
    if "/" not in repo_id:
        preset_key = find_preset_name(repo_id)
        repo_id = PRESETS[preset_key].hub_id if preset_key else f"timm/{repo_id}"
    reason = "the repository has no config.json or no weights"
    for local_files_only, weights_pattern in _DOWNLOAD_ATTEMPTS:
        try:
            snapshot_path = hub.snapshot_download(
                repo_id,
                revision=pinned_revision or requested_revision or None,
                allow_patterns=["*.json", weights_pattern],
                local_files_only=local_files_only,
            )
        except Exception as error:  # The hub client also raises its HTTP library's errors.
            if local_files_only:
                continue
            reason = str(error).strip().splitlines()[0]
            break
        directory = Path(snapshot_path)
        if _is_model_directory(directory):
            return directory
    preset_name = find_preset_name(repo_id)
    preset_advice = f" and `encoder_preset: {preset_name}`" if preset_name else ""
    raise ConfigError(
        f"encoder: could not download {repo_id} from Hugging Face ({reason}). Check the name. If "
        f"the model is gated, accept its terms at https://huggingface.co/{repo_id} and run `hf "
        f"auth login`. Without internet, run `hf download {repo_id} --local-dir DIR` elsewhere, "
        f"and set `encoder: DIR`{preset_advice}."
    )
