"""The types through which a method explains its tile scores and its calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class TileLayers:
    """The names and meanings of a method's columns in `tile_predictions`."""

    aggregation: str = ""
    """A sentence on how the tile scores give the patient's score. Empty if it is not known."""
    scorer_name: str | None = None
    """The member of an ensemble that scores tiles, such as "CNN". None if it is the whole model."""
    attention_name: str = "attention"
    """The caption of the `attention` column, in lower case."""
    attention_description: str = "Each tile's weight in the patient's score."
    attention_kind: Literal["weight", "mask"] = "weight"
    """For a `mask`, only the tiles with a positive value count, and magnitudes are not shown."""


class ScoredRegion(NamedTuple):
    """A square of a slide that the deciding stage scored."""

    slide_id: str
    x: int
    """The left edge in level-0 pixels."""
    y: int
    """The top edge in level-0 pixels."""
    side_um: float
    scores: Sequence[float] | None
    """The stage's probability of each class. None if it was not stored."""


@dataclass(frozen=True)
class Decision:
    """The stage of a multi-stage method that gave one patient's call."""

    stage: str
    """The stage's display name, such as "forest"."""
    reason: str
    """A clause in lower case on why this stage decided."""
    uses_tile_scores: bool = True
    """If False, the tile scores did not give the call, and must not be shown as its evidence."""
    regions: Sequence[ScoredRegion] = ()
    """The evidence for a call that does not use the tile scores."""
