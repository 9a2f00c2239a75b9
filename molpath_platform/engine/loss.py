"""Distinguish the removal of a few inputs from data loss, such as an unmounted disk."""

from collections.abc import Collection

from molpath_platform.errors import InputError, format_list

_ALWAYS_ALLOWED_COUNT = 3
_MAX_LOST_FRACTION = 0.2
_MAX_LOST_COUNT = 50


def get_allowed_loss(total_count: int) -> float:
    """Return how many of `total_count` inputs may disappear without a confirmation."""
    return max(_ALWAYS_ALLOWED_COUNT, min(_MAX_LOST_FRACTION * total_count, _MAX_LOST_COUNT))


def check_loss(lost_ids: Collection[str], previous_count: int, description: str) -> None:
    """Raise InputError if the loss is total, or larger than `get_allowed_loss`.

    Args:
        lost_ids: The inputs that the last run had and this one lacks.
        previous_count: How many the last run had.
        description: What they are and what happened, as in "slides are missing".
    """
    is_total = len(lost_ids) == previous_count > 0
    if is_total or len(lost_ids) > get_allowed_loss(previous_count):
        raise InputError(
            f"{len(lost_ids):,} of {previous_count:,} {description} since the last run: "
            f"{format_list(sorted(lost_ids), 4)}. The last results are kept. Check that disks are "
            "mounted and files are complete. If the change is intended, run "
            "`molpath run --accept-loss`."
        )
