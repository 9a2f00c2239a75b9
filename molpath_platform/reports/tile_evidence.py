"""How a patient's call is stated, and how tile scores are coloured so that they agree with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from molpath_platform.reports.figures.heat_maps import ColourBar, build_diverging_bar
from molpath_platform.reports.figures.plotting import shorten_text
from molpath_platform.reports.figures.slide_images import map_values_to_colours
from molpath_platform.reports.formatting import format_number, format_probability

_MAX_END_LABEL_WIDTH_IN = 0.9


@dataclass(frozen=True)
class EvidenceScale:
    """The scale on which one patient's call is explained."""

    statement: str
    """The call, and the number that it rests on."""
    quantity: str
    """What is coloured, such as "probability of mutant"."""
    output_index: int
    """The column of the scores that is coloured."""
    anchors: tuple[float, float, float]
    """The values at the left end, the middle and the right end of `bar`."""
    bar: ColourBar
    direction: int
    """1 if values above the middle support the call, and otherwise -1."""

    def map_to_colours(self, values: np.ndarray) -> np.ndarray:
        """Return the (n, 3) colours of `values`."""
        return self.bar.map_positions(np.interp(values, self.anchors, (0, 0.5, 1)))


def build_class_scale(
    patient: Mapping[str, Any], classes: Sequence[str], titles: Sequence[str], positive_index: int
) -> EvidenceScale:
    """Build the scale of a `patient` row, for `classes` with the display names `titles`.

    With two classes, the probability of the class `positive_index` is coloured, and the colours
    change side at the threshold that made the call. A scale with a fixed middle would show a slide
    as wholly positive whose patient is called negative.
    """
    called_index = classes.index(patient["predicted"])
    call = f"Called {titles[called_index]}"
    if len(classes) > 2:
        bar = ColourBar(map_values_to_colours(np.linspace(0, 1, 256)), ("0", "0.5", "1"))
        statement = (
            f"{call}, with a probability of {format_probability(patient['scores'][called_index])}."
        )
        quantity = f"probability of {titles[called_index]}"
        return EvidenceScale(statement, quantity, called_index, (0, 0.5, 1), bar, 1)
    index = positive_index
    quantity = f"probability of {titles[index]}"
    score, threshold = patient["scores"][index], patient["thresholds"][index]
    direction = 1 if called_index == index else -1
    # A method may call by its own rule, such as a vote, to which the threshold does not apply.
    if threshold is not None and 0 < threshold < 1 and direction * (score - threshold) >= 0:
        decimal_count = next(
            (count for count in (2, 3, 4) if round(score, count) != round(threshold, count)), 5
        )
        score_text = (
            format_probability(score) if decimal_count == 2 else f"{score:.{decimal_count}f}"
        )
        side = "at" if score == threshold else "above" if direction > 0 else "below"
        statement = (
            f"{call}: the {quantity} is {score_text}, {side} the threshold of "
            f"{threshold:.{decimal_count}f}."
        )
        middle_label = f"threshold {threshold:.2g}"
    else:
        statement = (
            f"{call} by the method's own rule. The {quantity} is {format_probability(score)}."
        )
        threshold = 0.5
        middle_label = "0.5"
    low, high = (
        shorten_text(titles[class_index], _MAX_END_LABEL_WIDTH_IN)
        for class_index in (1 - index, index)
    )
    bar = build_diverging_bar((f"0: {low}", middle_label, f"1: {high}"))
    return EvidenceScale(statement, quantity, index, (0, threshold, 1), bar, direction)


def build_number_scale(value: float, cohort_values: np.ndarray, quantity: str) -> EvidenceScale:
    """Build a scale that all slides share, around the median of the patients' `cohort_values`.

    Args:
        value: The patient's prediction.
        cohort_values: The predictions of all patients.
        quantity: Their name, such as "risk".
    """
    median = float(np.median(cohort_values))
    radius = float(np.abs(cohort_values - median).max()) or 1
    anchors = (median - radius, median, median + radius)
    low, middle, high = map(format_number, anchors)
    bar = build_diverging_bar((f"≤ {low}", f"median {middle}", f"≥ {high}"))
    statement = (
        f"The predicted {quantity} is {format_number(value)}, and the patients' median {middle}."
    )
    return EvidenceScale(
        statement, f"predicted {quantity}", 0, anchors, bar, 1 if value > median else -1
    )
