"""A pathologist's reviews of slides, and their files in the project's `reviews/` directory.

Each review is a file of its own, so that concurrent writers and merges of two copies lose none.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from molpath_platform.errors import InputError
from molpath_platform.files import write_bytes
from molpath_platform.paths import REVIEWS_NAME

type ReviewAction = Literal["exclude_slide", "exclude_region", "keep_region", "flag_label"]
type Polygon = tuple[tuple[float, float], ...]
"""The (x, y) vertices of an outline, in level-0 pixels."""

REVIEW_SUFFIX = ".review.json"
UNDONE_NAME = "undone"
MAX_VERTEX_COUNT = 20_000
MAX_TEXT_CHARS = 2_000

_Text = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_CHARS)
]


class Review(BaseModel):
    """One decision about a slide, or about the label of its patient."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    format_version: Literal[1] = 1
    review_id: str = Field(pattern=r"^[\w-]{1,64}$")
    cohort: str
    slide_id: str
    action: ReviewAction
    reason: _Text
    reviewer: _Text
    reviewed_at: AwareDatetime
    patient_id: str | None = None
    fingerprint: str | None = None
    """The slide's `fingerprint` at the time, by which a renamed or replaced file is recognised."""
    prediction_seen: bool = False
    """Whether any study had published a prediction for the patient at the time."""
    labels: dict[str, str | None] = Field(default_factory=dict)
    """The flagged labels at the time, keyed by `study/target`."""
    polygon: Polygon | None = Field(default=None, min_length=3, max_length=MAX_VERTEX_COUNT)
    undone_at: AwareDatetime | None = None

    @property
    def is_region(self) -> bool:
        """Return whether the review selects or excludes the tiles in `polygon`."""
        return self.action in ("exclude_region", "keep_region")

    @model_validator(mode="after")
    def _validate_polygon(self) -> Self:
        if self.is_region != (self.polygon is not None):
            raise ValueError("exclude_region and keep_region need a polygon, and no other action")
        return self


def read_reviews(root: Path, *, undone: bool = False) -> dict[Path, Review]:
    """Read the reviews in force, or the `undone` ones, of the project at `root`, oldest first.

    Raises:
        InputError: A file is not a valid review.
    """
    directory = root / REVIEWS_NAME / UNDONE_NAME if undone else root / REVIEWS_NAME
    review_by_path = {}
    # The pattern omits hidden files, such as the `._*` metadata that macOS writes beside a file.
    for path in directory.glob(f"[!.]*{REVIEW_SUFFIX}"):
        try:
            review_by_path[path] = Review.model_validate_json(path.read_text("utf-8-sig"))
        except FileNotFoundError:
            continue  # Another process undid the review.
        except (ValidationError, UnicodeError) as error:
            problem = describe_problem(error) if isinstance(error, ValidationError) else error
            raise InputError(
                f"{path.relative_to(root)} is not a valid review ({problem}). Correct or delete it."
            ) from None
    return dict(sorted(review_by_path.items(), key=lambda item: (item[1].reviewed_at, item[0])))


def describe_problem(error: ValidationError) -> str:
    """Return the field and the message of the first problem in `error`."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{problem['loc'][0]}: {message}" if problem["loc"] else message


def write_review(root: Path, review: Review) -> None:
    """Write `review` to its file in the project at `root`."""
    directory = root / REVIEWS_NAME / UNDONE_NAME if review.undone_at else root / REVIEWS_NAME
    content = review.model_dump_json(indent=1, exclude_none=True) + "\n"
    write_bytes(directory / f"{review.review_id}{REVIEW_SUFFIX}", content.encode())


def archive_reviews(root: Path, review_items: Iterable[tuple[Path, Review]]) -> None:
    """Undo each (path, review) of `review_items`, by moving it to `reviews/undone/`."""
    for path, review in review_items:
        write_review(root, review.model_copy(update={"undone_at": datetime.now(UTC)}))
        path.unlink(missing_ok=True)
