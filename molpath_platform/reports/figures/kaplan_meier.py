"""Kaplan-Meier curves above their numbers at risk."""

import math
from collections.abc import Mapping

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from molpath_platform.config.display import Display
from molpath_platform.reports.figures.plotting import create_plot, shorten_text

_HEIGHT_IN = 2.4
_WIDTH_IN = 3.0
_GROUP_HEIGHT_IN = 0.32
_MAX_TICK_COUNT = 13
_MAX_BAND_COUNT = 6
_MIN_PATIENTS_TO_CUT = 100
_SHOWN_FRACTION = 0.95
_TIME_BIN_COUNT = 400


def select_time_ticks(curves: pl.DataFrame, display: Display) -> tuple[np.ndarray, float]:
    """Return the ticks and the end of the time axis for the rows `curves` of `survival_curves`.

    Unless `display` sets the end, a large cohort's axis omits the last 5% of the patients, where
    each event is a large step.
    """
    times = curves["time"].to_numpy().repeat((curves["events"] + curves["censored"]).to_numpy())
    fraction = _SHOWN_FRACTION if len(times) >= _MIN_PATIENTS_TO_CUT else 1
    max_time = display.max_time or float(np.quantile(times, fraction)) or 1
    step = display.time_step
    if step is None:
        step = float(np.diff(MaxNLocator(6, steps=(1, 2, 5, 10)).tick_values(0, max_time))[0])
    step *= math.ceil(max_time / step / _MAX_TICK_COUNT)
    if display.max_time is None:
        max_time = min(math.ceil(max_time / step) * step, float(times.max()) or 1)
    return step * np.arange(math.floor(max_time / step + 1e-9) + 1), max_time


def draw_kaplan_meier(
    curves: pl.DataFrame,
    group_titles: Mapping[str, str],
    colours: Mapping[str, str],
    ticks: np.ndarray,
    max_time: float,
    time_unit: str,
) -> Figure:
    """Draw each group's curve, and its number at risk at each tick.

    Args:
        curves: One analysis's rows of `survival_curves`, with times in `time_unit`.
        group_titles: The display name of each group, in display order.
        colours: The colour of each group.
        ticks: The ticks of the time axis.
        max_time: The end of that axis.
        time_unit: The unit, for the axis label.
    """
    width_in = max(_WIDTH_IN, 0.42 * len(ticks))
    figure, axes = create_plot(
        f"Time ({time_unit})",
        "Fraction without the event",
        width_in=width_in,
        height_in=_HEIGHT_IN,
        footer_in=0.22 + _GROUP_HEIGHT_IN * len(group_titles),
    )
    transform = axes.get_xaxis_transform()
    left = -0.56 * max_time / width_in
    y_in = -0.62
    axes.text(left, y_in / _HEIGHT_IN, "Number at risk", transform=transform, size=8, weight="bold")
    for group_name, title in group_titles.items():
        curve = curves.filter(group_name=group_name)
        colour = colours[group_name]
        _plot_curve(axes, curve, colour, max_time, has_band=len(group_titles) <= _MAX_BAND_COUNT)
        style = {"transform": transform, "color": colour, "size": 8}
        axes.text(left, (y_in - 0.17) / _HEIGHT_IN, shorten_text(title, width_in + 0.9), style)
        y_in -= _GROUP_HEIGHT_IN
        at_risk_counts = np.r_[curve["at_risk"], 0][np.searchsorted(curve["time"], ticks)]
        for tick, count in zip(ticks, at_risk_counts, strict=True):
            axes.text(tick, (y_in + 0.01) / _HEIGHT_IN, str(count), style, ha="center")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(0, max_time), ylim=(0, 1.02))
    return figure


def _plot_curve(
    axes: Axes, curve: pl.DataFrame, colour: str, max_time: float, *, has_band: bool
) -> None:
    # Times that fall within one pixel are merged, so the file's size is bounded.
    time_bin = (pl.col("time") * _TIME_BIN_COUNT / max_time).ceil()
    steps = curve.filter(time_bin.is_last_distinct())
    times = np.r_[0, steps["time"]]
    axes.step(times, np.r_[1, steps["survival"]], where="post", color=colour, linewidth=1.3)
    if has_band:
        low, high = (np.r_[1, steps[name]] for name in ("ci_low", "ci_high"))
        axes.fill_between(times, low, high, step="post", color=colour, alpha=0.1, linewidth=0)
    censored = curve.filter(pl.col("censored") > 0).filter(time_bin.is_last_distinct())
    axes.plot(censored["time"], censored["survival"], "|", color=colour, markersize=4, mew=0.6)
