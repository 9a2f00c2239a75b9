"""The text output of `molpath predict`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from molpath_platform.api.prediction_result import SlidePrediction

_Z_95 = 1.96


def print_prediction(row: SlidePrediction) -> None:
    """Print the prediction in `row` and its details, or the reason that there is none."""
    if row.reason:
        print(f"{row.slide}: no prediction. {row.reason}")
        return
    title = row.target or "subtype"
    if row.variant:
        title += f" ({row.variant})"
    number = f"risk {row.risk:.3f}" if row.risk is not None else f"{row.value or 0:.4g}"
    print(f"{row.slide}: {title} = {row.predicted or number}")
    for label, text in _iterate_detail_lines(row):
        print(f"  {label:15} {text}")


def _iterate_detail_lines(row: SlidePrediction) -> Iterator[tuple[str, str]]:
    if row.scores:
        scores = (f"{name} {score:.3f}" for name, score in row.scores.items())
        yield "probabilities", ", ".join(scores)
        if row.predicted and row.scores[row.predicted] < max(row.scores.values()):
            yield "note", "the model's threshold or rule decides, not the highest probability"
    if row.prediction_set:
        suffix = " (unsure)" if len(row.prediction_set) > 1 else ""
        yield "prediction set", ", ".join(row.prediction_set) + suffix
    details = dict(row.details)
    if details.keys() >= {"stage", "why"}:  # These released keys share a line.
        yield "decided by", f"{details.pop('stage')}: {details.pop('why')}"
    for name, value in details.items():
        yield name, f"{value:.4g}" if isinstance(value, float) else str(value)
    if row.share_read is not None and row.standard_error is not None and row.share_read < 1:
        text = (
            f"{row.n_tiles:,} tiles, {row.share_read:.1%} of the tissue; standard error "
            f"{row.standard_error:.4f}, so every tile would give within "
            f"±{_Z_95 * row.standard_error:.3f} 95% of the time"
        )
        yield "sample", text
    if row.split == "cv":
        yield "note", "a training slide, so scored by the fold model that never saw it"
    if row.split == "seen":
        yield "warning", "the model was trained on this slide, so the prediction is biased"
    if row.unfamiliar:
        yield "warning", "it is unlike the training slides"
