"""User-facing errors, which are printed without a traceback, and message formatting."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_DISK_FULL_MESSAGES = (
    "No space left",
    "disk is full",
    "File too large",
    "Disk quota",
    "disk I/O error",
)


class MolPathError(Exception):
    """Report an error that the user can fix. The process exits with `exit_status`."""

    exit_status = 1


class ConfigError(MolPathError):
    """Report an invalid setting in `molpath.yaml` or on the command line."""

    exit_status = 2


class InputError(MolPathError):
    """Report a malformed or ambiguous input file."""


class SlideFailureCode(StrEnum):
    """Classify why a slide is set aside, so that callers need not parse the message."""

    INACCESSIBLE = "inaccessible"
    """The operating system cannot open the file: it is missing, or permission is denied."""
    UNREADABLE = "unreadable"
    """The file is corrupt or truncated, or its pixels cannot be decoded."""
    UNSUPPORTED_FORMAT = "unsupported_format"
    """No reader supports the file format or the pixel type."""
    NOT_BRIGHTFIELD = "not_brightfield"
    """The image is greyscale, multichannel or dark-field."""
    NOT_HE = "not_he"
    """The slide is immunohistochemistry, or its glass is strongly coloured."""
    MPP_MISSING = "mpp_missing"
    """Neither the file nor the configuration specifies the mpp."""
    MPP_IMPLAUSIBLE = "mpp_implausible"
    """The configured mpp contradicts the slide's objective power."""
    TOO_COARSE = "too_coarse"
    """The slide's resolution is too low for the requested tiles."""
    TOO_LARGE = "too_large"
    """The pixel, tile or feature count exceeds its limit."""
    NO_TISSUE = "no_tissue"
    """No tile passed quality control."""
    GATE = "gate"
    """No tile passed a gate, or a gate has no model for the slide."""
    DUPLICATE = "duplicate"
    """The file has the same content as another slide."""
    AMBIGUOUS_ID = "ambiguous_id"
    """Files with different content have the same slide id."""
    COPYING = "copying"
    """The file is still being written."""
    CHANGED = "changed"
    """The file was modified or deleted during the run."""
    WORKER_CRASHED = "worker_crashed"
    """The worker process crashed in every attempt."""
    OUT_OF_MEMORY = "out_of_memory"
    """Processing raised `MemoryError`."""
    BAD_FEATURES = "bad_features"
    """The feature file is malformed, or the features are not finite."""
    FEATURES_MISMATCH = "features_mismatch"
    """The feature count, the encoder or the tile size differs from the rest of the cohort."""
    FEATURES_MISSING = "features_missing"
    """The cohort's `features` directory has no file for the slide."""
    FEATURES_MISALIGNED = "features_misaligned"
    """The coordinates in the feature file do not fit the slide that it is linked to."""
    ANNOTATIONS_MISSING = "annotations_missing"
    """Regions are requested, but the slide has no annotation file."""
    BAD_ANNOTATIONS = "bad_annotations"
    """The annotation file is malformed."""
    NUCLEUS_LABELS_MISSING = "nucleus_labels_missing"
    """The cohort's `nucleus_labels` directory has no label image for the slide."""
    BAD_NUCLEUS_LABELS = "bad_nucleus_labels"
    """The nucleus label image is malformed, or its nuclei cannot be measured."""
    NO_NUCLEI = "no_nuclei"
    """No nucleus was found in the tissue."""
    EXCLUDED = "excluded"
    """The configuration excludes the slide, for example through `where`."""
    REVIEWED = "reviewed"
    """A reviewer excluded the slide."""
    OTHER = "other"
    """No other code applies."""


@dataclass(frozen=True)
class SlideFailure:
    """Describe why a slide is set aside."""

    code: SlideFailureCode
    message: str
    """The cause and the fix, for the user."""
    is_transient: bool = False
    """Whether the cause is outside the slide, so that the failure is not cached."""

    def to_columns(self) -> dict[str, str]:
        """Return the `reason` and `reason_code` of a table row or a cache entry."""
        return {"reason": self.message, "reason_code": self.code.value}


class SlideError(MolPathError):
    """Report that one slide is unusable. It is set aside, and the run continues.

    Args:
        message: The cause and the fix, for the user.
        code: The failure category, for callers.
    """

    def __init__(self, message: str, code: SlideFailureCode = SlideFailureCode.OTHER) -> None:
        super().__init__(message)
        self.code = code

    @property
    def failure(self) -> SlideFailure:
        """Return the failure to record. It is transient if the cause is an error of the OS."""
        is_os_error = bool(getattr(self.__cause__, "errno", None))
        return SlideFailure(self.code, str(self), is_transient=is_os_error)


class StudyError(MolPathError):
    """Report that the data is insufficient for a study or an analysis."""


class DamagedFileError(MolPathError):
    """Report that a stored file is missing or does not match its digest.

    Args:
        path: The file.
        advice: The fix, as a sentence for the user.
    """

    def __init__(self, path: Path, advice: str = "Run `molpath run` to rebuild it.") -> None:
        super().__init__(path, advice)

    def __str__(self) -> str:
        return "{} is missing or damaged. {}".format(*self.args)


@contextmanager
def prefix_errors(prefix: str, error_type: type[MolPathError]) -> Iterator[None]:
    """Re-raise errors with a prefix on the message. A SlideError keeps its code.

    Args:
        prefix: The error's location, such as a path or a config key.
        error_type: The exception class to catch and raise.
    """
    try:
        yield
    except error_type as error:
        prefixed_error = error_type(f"{prefix}: {error}")
        if isinstance(error, SlideError) and isinstance(prefixed_error, SlideError):
            prefixed_error.code = error.code
        raise prefixed_error from None


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` of `items` with commas, and append the count of the remainder."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Format a sentence with the `valid_names` closest to `name`, or all if none is close."""
    from difflib import get_close_matches

    names_by_key = {valid_name.casefold(): valid_name for valid_name in valid_names}
    if not names_by_key:
        return "There are none."
    matches = get_close_matches(name.casefold(), names_by_key, n=3)
    if matches:
        return f"Did you mean {' or '.join(repr(names_by_key[key]) for key in matches)}?"
    return f"Choose from: {format_list(names_by_key.values(), 20)}."


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error` reports a full or read-only disk."""
    if getattr(error, "errno", None) in _DISK_FULL_ERRNOS:
        return True
    # DuckDB, Arrow and SQLite wrap the OSError in exceptions without an errno.
    message = str(error)
    return any(phrase in message for phrase in _DISK_FULL_MESSAGES)
