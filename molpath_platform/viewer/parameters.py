"""The parameters of the API's routes: the query string of a GET, or the JSON body of a POST."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from molpath_platform.slides.scenes import MAX_SIDE_PX

type Coordinate = Annotated[int, Field(ge=-MAX_SIDE_PX, le=MAX_SIDE_PX)]


class Parameters(BaseModel):
    """Select a study and a target. An absent or empty name selects the first."""

    study: str = ""
    target: str = ""


class SlideParameters(Parameters):
    """Select a slide by its id. No route accepts a path."""

    cohort: str
    slide: str


class ImageParameters(SlideParameters):
    """Select an image of a slide."""

    v: str = ""
    """The slide's `image_version`, without which the browser must not cache the image."""


class ThumbnailParameters(ImageParameters):
    """Select the length of a thumbnail's longer side."""

    size: int = Field(256, ge=16, le=1024)


class TileParameters(ImageParameters):
    """Select a tile of the Deep Zoom pyramid."""

    level: int
    column: int
    row: int
    stain: Literal["", "normalized"] = ""


class CropParameters(ImageParameters):
    """Select a square in level-0 pixels, and the side of its image."""

    x: Coordinate
    y: Coordinate
    extent: int = Field(ge=1, le=MAX_SIDE_PX)
    size: int = Field(224, ge=16, le=512)


class NucleusParameters(SlideParameters):
    """Select at most `limit` nuclei of a box in level-0 pixels."""

    left: float = -math.inf
    top: float = -math.inf
    right: float = math.inf
    bottom: float = math.inf
    limit: int = Field(20_000, ge=1, le=100_000)


class SimilarityParameters(SlideParameters):
    """Select a tile by its row in the slide's embeddings, or by a level-0 point inside it."""

    tile: int | None = Field(None, ge=0, lt=2**31)
    x: float = math.nan
    y: float = math.nan
    count: int = Field(12, ge=1, le=100)

    @model_validator(mode="after")
    def require_location(self) -> Self:
        """Check that a tile is selected."""
        if self.tile is None and not math.isfinite(self.x + self.y):
            raise ValueError("pass `tile`, or both `x` and `y`")
        return self


class ReviewFilter(BaseModel):
    """Select the reviews of a cohort or a slide. By default, select all."""

    cohort: str = ""
    slide: str = ""


class NewReview(BaseModel):
    """Hold the arguments of `add_review`."""

    cohort: str
    slide_id: str
    action: str
    reason: str
    reviewer: str | None = None
    polygon: list[tuple[float, float]] | None = None


class ReviewId(BaseModel):
    """Select one review."""

    id: str
