"""Validation of the arguments of API calls."""

import os
from collections.abc import Collection, Iterable
from numbers import Integral
from pathlib import Path

from molpath_platform.errors import ConfigError, format_suggestion

type PathArgument = str | os.PathLike[str]
type Names = str | Iterable[str]
"""One name, or several."""


class ParameterError(ConfigError):
    """Report an invalid argument. The CLI replaces `parameter` by the name of its flag.

    Args:
        parameter: The name of the parameter.
        problem: The cause and the fix.
    """

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(parameter, problem)
        self.parameter = parameter
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.parameter}: {self.problem}"


def parse_path(parameter: str, path: PathArgument) -> Path:
    """Convert `path`, the argument for `parameter`, to a Path, and expand `~`."""
    if not isinstance(path, str | os.PathLike):
        raise ParameterError(parameter, f"expected a path, but got {path!r}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser rejects `~name.svs`.


def parse_names(names: Names | None) -> list[str]:
    """Convert `names` to a list. A string is one name, and None is no name."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def require_name(parameter: str, name: str, valid_names: Collection[str], noun: str) -> None:
    """Raise ParameterError, with the nearest valid names, unless `name` is in `valid_names`.

    Args:
        parameter: The parameter that received `name`.
        name: The argument.
        valid_names: The accepted values.
        noun: What a valid name identifies, such as "study with slides".
    """
    if not isinstance(name, str):
        raise ParameterError(parameter, f"expected a string, but got {name!r}.")
    if name not in valid_names:
        raise ParameterError(
            parameter, f"there is no {noun} named {name!r}. {format_suggestion(name, valid_names)}"
        )


def require_count(parameter: str, count: int | None) -> None:
    """Raise ParameterError unless `count`, the argument for `parameter`, is None or positive."""
    if count is not None and not (isinstance(count, Integral) and count > 0):
        raise ParameterError(parameter, f"expected a positive integer, but got {count!r}.")
