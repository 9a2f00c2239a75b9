"""The roles of a model's patients, and the keys of its fitted models. Both are stored as text.

A cross-validated patient's role lists their fold in each repeat, such as `3` or `3/0/4`.
"""

from collections.abc import Iterable

FINAL = "final"
"""The key of the model fitted to all training patients. `format_model_key` gives the others."""

TEST = "test"
TRAIN = "train"
DISCOVERY = "discovery"
APPLIED = "applied"
"""The role of a patient who is not among a model's stored roles."""
SEEN = "seen"
"""The role of a patient who trained every fitted model. Only an export stores it."""

_FOLD_SEPARATOR = "/"
_REPEAT_SEPARATOR = "r"


def format_fold_role(folds: Iterable[int]) -> str:
    """Return the role of a patient who is held out in `folds`, which has one fold per repeat."""
    return _FOLD_SEPARATOR.join(map(str, folds))


def parse_fold_role(role: str) -> list[int]:
    """Return the fold of each repeat in `role`, or an empty list if it is not cross-validated."""
    return [int(fold) for fold in role.split(_FOLD_SEPARATOR) if fold.isdigit()]


def format_model_key(fold: int, repeat: int) -> str:
    """Return the key of the model that leaves out `fold`. In repeat 0, that is the fold index."""
    return f"{fold}{_REPEAT_SEPARATOR}{repeat}" if repeat else str(fold)


def parse_repeat(model_key: str) -> int:
    """Return the repeat of the model `model_key`. The final model belongs to repeat 0."""
    return int(model_key.partition(_REPEAT_SEPARATOR)[2] or 0)
