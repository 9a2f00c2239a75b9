"""The errors of the viewer's HTTP API. The page selects a state by the code."""

from enum import Enum

from molpath_platform.errors import MolPathError


class ErrorCode(Enum):
    """Pair the text of each code with its HTTP status."""

    BAD_REQUEST = ("bad_request", 400)
    FORBIDDEN = ("forbidden", 403)
    NOT_FOUND = ("not_found", 404)
    NEVER_RUN = ("never_run", 409)
    UNAVAILABLE = ("unavailable", 409)
    NO_IMAGE = ("no_image", 409)
    SLIDE_MISSING = ("slide_missing", 410)
    SLIDE_CHANGED = ("slide_changed", 409)
    UNREADABLE = ("unreadable", 422)
    DAMAGED = ("damaged", 409)
    RUN_IN_PROGRESS = ("run_in_progress", 409)
    INTERNAL = ("internal", 500)

    def __init__(self, text: str, http_status: int) -> None:
        self.text = text
        self.http_status = http_status


class ViewerError(MolPathError):
    """Report why a request cannot be answered.

    Args:
        code: The category.
        message: The cause and the fix, for the user.
    """

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    def to_json(self) -> dict[str, str]:
        """Return the `code` and the `message`."""
        return {"code": self.code.text, "message": str(self)}
