"""Load and validate `molpath.yaml`, reporting all validation errors together."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from molpath_platform.config.checks import check_config, format_validation_errors
from molpath_platform.config.cohorts import MOLECULAR_KEYS
from molpath_platform.config.manifest import apply_manifest, is_export_path, read_manifest
from molpath_platform.config.schema import Config
from molpath_platform.errors import ConfigError, prefix_errors
from molpath_platform.paths import CONFIG_NAME

_MAX_CONFIG_BYTES = 1_000_000
_MAX_LOOKALIKE_COUNT = 10
# Characters from web pages and word processors that look like a space, nothing, `:` or `,`.
_LOOKALIKE_PATTERN = re.compile(
    "[\u00a0\u00ad\u2000-\u200f\u202a-\u202f\u205f\u2060\u3000\ufeff\uff0c\uff1a]"
)


class _TextLoader(yaml.SafeLoader):
    """Load scalars as strings for the schema to convert, which preserves `007` and `no`."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        initial: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
        for initial, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key.value}` appears twice", key.start_mark
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(root: Path) -> Config:
    """Read the config in the directory `root`, and check the references between its sections.

    This loads no method. `load_project` also checks the methods and applies their defaults.

    Raises:
        ConfigError: The file is missing, malformed or invalid.
    """
    config = read_config(root)
    if problems := list(check_config(config)):
        raise build_config_error(root, problems)
    return config


def read_config(root: Path) -> Config:
    """Parse `molpath.yaml`, and apply the settings of exported models.

    Args:
        root: The project directory.

    Raises:
        ConfigError: The file is missing, malformed or invalid.
    """
    path = root / CONFIG_NAME
    if not path.is_file():
        raise ConfigError(f"No {CONFIG_NAME} in {root}. Run `molpath init`, or pass --project.")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} exceeds {_MAX_CONFIG_BYTES:,} bytes. Keep data in tables.")
    content = path.read_bytes()
    try:
        config = Config.model_validate(
            yaml.load(content, _TextLoader) or {}, context={"root": root}
        )
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if lookalikes := _find_lookalikes(content, last_line=line):
            raise build_config_error(root, lookalikes) from None
        raise ConfigError(
            f"{path}, line {line}: {error.problem}. Indent with spaces, and quote "
            "values that contain `:`, `#` or `*`."
        ) from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        problems = [*_find_lookalikes(content), *format_validation_errors(error)]
        raise build_config_error(root, problems) from None
    for name, study in config.studies.items():
        if study.model and is_export_path(root, study.model):
            with prefix_errors(f"{path}: studies.{name}.model", ConfigError):
                manifest = read_manifest((root / Path(study.model).expanduser()).absolute())
            config = apply_manifest(config, name, manifest)
    return config


def build_config_error(root: Path, problems: list[str]) -> ConfigError:
    """Return an error that lists the messages `problems` for the config file in `root`."""
    return ConfigError("\n  ".join([f"{root / CONFIG_NAME}:", *problems]))


def check_input_paths(config: Config) -> Iterator[str]:
    """Yield an error message for each input path of `config` that does not exist.

    This is separate from `load_config`, so that a temporarily unmounted disk cannot crash the UI.
    """
    for key, path in iterate_input_paths(config):
        is_directory = key.endswith((".slides", ".features", ".annotations", "_tiles", "_labels"))
        kind = "directory" if is_directory else "file"
        exists = path.is_dir() if is_directory else path.is_file()
        if key.rpartition(".")[2] in MOLECULAR_KEYS:
            kind = "file or directory"
            exists = path.is_file() or path.is_dir()
        if not exists:
            advice = _describe_lookalike(str(path)) or f"Paths are relative to {CONFIG_NAME}."
            yield f"{key}: there is no {kind} {path}. {advice}"


def iterate_input_paths(config: Config) -> Iterator[tuple[str, Path]]:
    """Yield the dotted key and the path of every input file or directory in `config`."""
    sections: dict[str, Any] = {
        "": config,
        "tiles.": config.tiles,
        "nuclei.": config.nuclei,
        "nuclei.tiles.": config.nuclei.tiles,
    }
    sections |= {f"cohorts.{name}.": cohort for name, cohort in config.cohorts.items()}
    sections |= {f"studies.{name}.tiles.": study.tiles for name, study in config.studies.items()}
    for name, cohort in config.cohorts.items():
        if cohort.pam50:
            sections[f"cohorts.{name}.pam50."] = cohort.pam50
    for prefix, section in sections.items():
        for key, value in section:
            values = value if isinstance(value, tuple) else (value,)
            yield from ((prefix + key, path) for path in values if isinstance(path, Path))


def _find_lookalikes(content: bytes, last_line: int | None = None) -> list[str]:
    """Name the first characters of the config that look like YAML syntax, except in comments."""
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()[:last_line]
    messages = [
        f"line {line_number}: {description}"
        for line_number, line in enumerate(lines, 1)
        if (description := _describe_lookalike(re.sub(r"(^|[ \t])#.*", "", line)))
    ]
    return messages[:_MAX_LOOKALIKE_COUNT]


def _describe_lookalike(text: str) -> str | None:
    match = _LOOKALIKE_PATTERN.search(text)
    if match is None:
        return None
    name = unicodedata.name(match[0]).lower()
    return (
        f"Character {match.start() + 1} is a {name} (U+{ord(match[0]):04X}), which text from a web "
        "page often has. Delete it, or type a plain one."
    )
