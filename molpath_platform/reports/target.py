"""The interface through which a method builds its own sections of a study's report."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl

from molpath_platform.config.display import Display
from molpath_platform.reports.content import CaptionedImage, ReportFigure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TargetReport(Protocol):
    """The results of one target and variant, as `Method.build_report_sections` receives them.

    Example:
        def build_report_sections(self, report):
            weights = report.read_fit_table("weights")
            figure, (axes,) = create_panels(1)
            axes.bar(weights["feature"], weights["weight"])
            yield Section(
                f"Weights: {report.title}",
                tables=[build_table_from_frame(weights)],
                figures=report.save_figures({"Weights": figure}),
            )
    """

    title: str
    """The display name of the target and its variant."""
    classes: Sequence[str]
    """The class or cluster names. Empty for a numeric or survival target."""
    class_titles: Mapping[str, str]
    """The display name of each of `classes`, in their order."""
    variant: str | None
    """The variant's name, or None for the main model."""
    model_version: str
    options: Any
    """The instance of `Method.Options` that the model was fitted with."""
    has_slides: bool
    """Whether the study reads slides. False if it uses precomputed features."""
    display: Display
    """The user's display names."""

    def read_fit_table(self, table_name: str) -> pl.DataFrame:
        """Read the final model's rows of one of `Method.tables`. An imported model has none."""
        ...

    def read_prediction_table(self, table_name: str, **column_values: object) -> pl.DataFrame:
        """Read the target's rows of a prediction table, for all of the study's cohorts.

        Args:
            table_name: One of `Method.patient_tables`, or `patient_predictions`,
                `patient_scores`, `slide_predictions` or `tile_predictions`.
            column_values: Equality filters, by column name, such as `slide_id`.
        """
        ...

    def read_metrics(self) -> pl.DataFrame:
        """Read the target's rows of the `metrics` table."""
        ...

    def save_figures(
        self, figures: Mapping[str, Figure], previews: Collection[str] = ()
    ) -> dict[str, ReportFigure]:
        """Title `figures` with the target's name, to be saved as SVG files beside the report.

        For a figure with source data, put a `ReportFigure` in `Section.figures` instead.

        Args:
            figures: The figures by caption. A caption must be unique within the target.
            previews: The captions of the figures that the Dagster UI also shows.

        Returns:
            The figures by caption, for `Section.figures`.
        """
        ...

    def render_slide_map(
        self, cohort: str, slide_id: str, squares: pl.DataFrame, side_um: float | None = None
    ) -> list[CaptionedImage]:
        """Render a slide with squares coloured by class, a legend and a scale bar.

        Args:
            cohort: The slide's cohort.
            slide_id: The slide.
            squares: The top-left corners `x` and `y` in level-0 pixels, and `class_index`.
            side_um: The side of the squares. The default is the side of the study's tiles.

        Returns:
            The slide id and one JPEG, or nothing if the slide is unreadable.
        """
        ...

    def render_tiles(
        self,
        locations: pl.DataFrame,
        *,
        side_um: float | None = None,
        is_centred: bool = False,
        size_px: int = 160,
    ) -> list[CaptionedImage]:
        """Render a square of a slide for each row of `locations`.

        Args:
            locations: The columns `slide_id`, and `x` and `y` in level-0 pixels.
            side_um: The side of the square. The default is the side of the study's tiles.
            is_centred: Whether (x, y) is the square's centre instead of its top-left corner.
            size_px: The side of each JPEG.

        Returns:
            The slide id and JPEG of each row whose slide is readable, for `Section.galleries`.
        """
        ...
