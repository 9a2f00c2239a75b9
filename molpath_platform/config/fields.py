"""The base model and the field types that every section of `molpath.yaml` shares."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from molpath_platform.errors import format_suggestion


def _resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("root", Path()) / path.expanduser()


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,62}", name):
        raise ValueError("a name may have up to 63 letters, digits, `_` and `-`. Rename it.")
    return name


def _validate_unique(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if len({str(value).casefold() for value in values}) < len(values):
        raise ValueError("lists a value twice. Remove the duplicate.")
    return values


ConfigPath = Annotated[Path, AfterValidator(_resolve_config_path)]
Name = Annotated[str, AfterValidator(_validate_name)]
type OneOrMany[T] = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(_validate_unique),
]
Mpp = Annotated[float, Field(ge=0.05, le=32)]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, and treats null values as unset."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        messages = [
            f"unknown key `{key}`. {format_suggestion(key, valid_keys)}"
            for key in values
            if key not in valid_keys
        ]
        if messages:
            raise ValueError(" ".join(messages))
        return {key: value for key, value in values.items() if value is not None}
