"""Read the slides of a study, and render their heat maps and tiles."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from molpath_platform.assets.input_specs import FeatureFileSpec, InputSpec
from molpath_platform.assets.inputs.scored_slides import ScoredSlide, load_scored_slides
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import SlideError
from molpath_platform.methods.registry import METHODS
from molpath_platform.reports.content import CaptionedImage
from molpath_platform.reports.figures import heat_maps, slide_images
from molpath_platform.slides.slide import Slide
from molpath_platform.studies.fitted_model import load_fitted_model
from molpath_platform.studies.model_store import StoredModel, TargetModel
from molpath_platform.tasks.pixels import read_pixels
from molpath_platform.warehouse.schema import Row


@dataclass
class GalleryBuilder:
    """Render images from the slides of a study."""

    context: StepContext
    study_name: str
    model: StoredModel
    input_spec: InputSpec | FeatureFileSpec

    def __post_init__(self) -> None:
        self.slides: dict[tuple[str, str], ScoredSlide] = {
            (cohort, slide_id): scored_slide
            for cohort in self.context.project.config.studies[self.study_name].cohorts
            for slide_id, scored_slide in load_scored_slides(
                self.context, cohort, self.input_spec.key, self.model.contract
            ).items()
        }
        """The slides that can be drawn, by cohort and slide id."""

    def render_tiles(
        self, locations: pl.DataFrame, side_um: float | None, is_centred: bool, size_px: int
    ) -> list[CaptionedImage]:
        """Render a square for each row of `locations`, as `TargetReport.render_tiles` describes."""
        slides_by_id = {slide_id: slide for (_, slide_id), slide in reversed(self.slides.items())}
        images = []
        for slide_id, x, y in locations.select("slide_id", "x", "y").iter_rows():
            if slide_id not in slides_by_id:
                continue
            slide_file, extent_px = slides_by_id[slide_id]
            if side_um:
                extent_px = round(side_um / slide_file.mpp)
            offset_px = extent_px / 2 if is_centred else 0
            left = round(x - offset_px)
            top = round(y - offset_px)
            with suppress(SlideError), Slide(slide_file.path) as slide:
                image = slide_images.render_tile(slide, left, top, extent_px, size_px)
                images.append((slide_id, image))
        return images

    def render_class_map(
        self,
        cohort: str,
        slide_id: str,
        squares: pl.DataFrame,
        class_titles: Sequence[str],
        side_um: float | None,
    ) -> list[CaptionedImage]:
        """Render a slide's squares by class, as `TargetReport.render_slide_map` describes."""
        if (cohort, slide_id) not in self.slides:
            return []
        slide_file, extent_px = self.slides[cohort, slide_id]
        layer = heat_maps.HeatMapLayer(
            slide_id,
            squares.select("x", "y").to_numpy(),
            round(side_um / slide_file.mpp) if side_um else extent_px,
            slide_images.map_classes_to_colours(squares["class_index"].to_numpy()),
            {title: index for index, title in enumerate(class_titles)},
        )
        with suppress(SlideError), Slide(slide_file.path) as slide:
            return [(slide_id, heat_maps.render_heat_maps(slide, slide_file.mpp, [layer])[1])]
        return []

    def render_saliency_map(
        self, target: TargetModel, row: Row, corner: Sequence[int], output_index: int
    ) -> bytes:
        """Render the method's saliency map over one tile.

        Args:
            target: The model's target.
            row: The slide's row of `slide_predictions`.
            corner: The tile's top-left (x, y) in level-0 pixels.
            output_index: The class.
        """
        stores = self.context.read_table(
            format_step_id(self.input_spec.key, row["cohort"]),
            "tile_stores",
            slide_id=row["slide_id"],
        )
        source = json.loads(stores["source"][0])
        path = self.slides[row["cohort"], row["slide_id"]].slide.path
        (batch,) = read_pixels(
            path,
            np.array([corner]),
            source["extent_px"],
            stores["input_px"][0],
            source["stain"],
            "apply_icc" in source,
        )
        arrays = load_fitted_model(self.model, target, row["fold"]).method
        pixels = batch.pixels[0]
        saliency = METHODS[self.model.method].compute_saliency(arrays, pixels, output_index)
        return slide_images.render_tile_overlay(pixels, saliency)
