"""The section that shows slides with their calls and heat maps, right calls beside wrong ones."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from molpath_platform.assets.studies.metrics import scan_study_table
from molpath_platform.assets.studies.report.galleries import GalleryBuilder
from molpath_platform.assets.studies.report.results import TargetResults
from molpath_platform.errors import SlideError
from molpath_platform.methods.explanations import Decision, TileLayers
from molpath_platform.paths import format_viewer_url
from molpath_platform.reports.content import CaptionedImage, Section, SlideCase
from molpath_platform.reports.figures import slide_images
from molpath_platform.reports.figures.heat_maps import ColourBar, HeatMapLayer, render_heat_maps
from molpath_platform.reports.formatting import format_count, format_number
from molpath_platform.reports.slide_cases import CasePatient, select_case_patients
from molpath_platform.reports.tile_evidence import (
    EvidenceScale,
    build_class_scale,
    build_number_scale,
)
from molpath_platform.slides.slide import Slide
from molpath_platform.warehouse.schema import Row

_PAIR_COUNT = 2
_SUPPORTING_TILE_COUNT = 3
_MAX_SALIENCY_MAP_COUNT = 4
_UNSCORED_COLOUR_INDEX = 3
_PATIENT_KEY = ("cohort", "patient_id")


class _Squares(NamedTuple):
    """The tiles or regions of one slide that are the evidence for its call."""

    noun: str
    xy: np.ndarray
    extent_px: int
    values: np.ndarray
    """NaN where the deciding stage stored no score."""


def build_slide_sections(results: TargetResults) -> Iterator[Section]:
    """Yield the slides of a supervised target's clearest right and wrong calls."""
    target = results.target
    galleries = results.study.galleries
    if (
        target.kind == "none"
        or target.variant.versus_rest
        or not galleries
        or not results.has_slide_cases
    ):
        return
    drawable = pl.DataFrame(list(galleries.slides), ["cohort", "slide_id"], orient="row")
    slides = results.read_prediction_table("slide_predictions").join(
        drawable, on=drawable.columns, how="semi"
    )
    patients = results.patients.filter(repeat=0).join(slides, on=_PATIENT_KEY, how="semi")
    pair_count = _PAIR_COUNT if len(results.study.targets) == 1 else 1
    selected = select_case_patients(
        patients, target.kind, target.classes, results.plotted_indices, pair_count
    )
    if not selected:
        return
    slides = slides.filter(
        pl.col("patient_id").is_in([case.row["patient_id"] for case in selected])
    )
    tiles = scan_study_table(results.study.context, results.study.name, "tile_predictions", target)
    tiles = tiles.filter(pl.col("slide_id").is_in(slides["slide_id"].to_list())).drop_nulls("x")
    layers = results.study.method.describe_tile_layers(results.options)
    builder = _CaseBuilder(results, galleries, layers, slides, tiles.collect())
    cases = []
    for index, patient in enumerate(selected):
        with suppress(SlideError):
            cases.append(builder.build_case(patient, has_saliency=index < _MAX_SALIENCY_MAP_COUNT))
    if cases:
        yield Section(
            f"Slides: {results.title}", _describe_cases(results, patients, layers), cases=cases
        )


def _describe_cases(results: TargetResults, patients: pl.DataFrame, layers: TileLayers) -> str:
    sentences = ["These are the most extreme cases, not typical ones."]
    labelled = patients.filter(pl.col("label").is_in(list(results.classes)))
    if len(labelled):
        wrong_count = int((labelled["label"] != labelled["predicted"]).sum())
        sentences = [
            f"Of {format_count(len(labelled), 'labelled patient')} with a slide, {wrong_count:,} "
            "had a wrong call. The most confident right and wrong calls of each true class are "
            "shown, and the list of patients has the rest."
        ]
    return " ".join([*sentences, layers.aggregation, "Grey tissue was not scored."])


@dataclass(frozen=True)
class _CaseBuilder:
    results: TargetResults
    galleries: GalleryBuilder
    layers: TileLayers
    slides: pl.DataFrame
    """The selected patients' rows of `slide_predictions`."""
    tiles: pl.DataFrame
    """Their rows of `tile_predictions`."""

    def build_case(self, case: CasePatient, *, has_saliency: bool) -> SlideCase:
        """Render the slide that most supports the call of the patient in `case`."""
        results = self.results
        patient = case.row
        scale = self._build_scale(patient)
        decision = self._explain_decision(patient)
        slides = self.slides.filter(cohort=patient["cohort"], patient_id=patient["patient_id"])
        row = self._select_slide(slides, scale, decision)
        slide_file, extent_px = self.galleries.slides[row["cohort"], row["slide_id"]]
        sentences = [scale.statement]
        if decision:
            sentences.append(f"Decided by the {decision.stage}: {decision.reason}.")
        if decision and not decision.uses_tile_scores:
            squares, layers = self._collect_regions(
                row["slide_id"], slide_file.mpp, scale, decision
            )
            has_saliency = False
        else:
            tiles = self.tiles.filter(cohort=row["cohort"], slide_id=row["slide_id"])
            if self.layers.attention_kind == "mask":
                # The other tiles do not count, so their colours could contradict the call.
                tiles = tiles.filter(pl.col("attention").fill_null(1) > 0)
            squares, layers = self._collect_tiles(tiles, extent_px, scale)
            sentences += self._describe_support(tiles, squares, scale, patient["predicted"])
        cohort_title = results.display.get_name(row["cohort"])
        slide_count = f", one of {len(slides)}" if len(slides) > 1 else ""
        sentences.append(f"Slide {row['slide_id']} ({cohort_title}{slide_count}).")
        with Slide(slide_file.path) as slide:
            images = render_heat_maps(slide, slide_file.mpp, layers)
            thumbnails = self._render_thumbnails(
                slide, row | {"predicted": patient["predicted"]}, squares, scale, has_saliency
            )
        url = format_viewer_url(
            study=results.study.name,
            target=results.target.name,
            cohort=row["cohort"],
            patient_id=row["patient_id"],
            slide_id=row["slide_id"],
        )
        captions = ["H&E", *(layer.caption for layer in layers)]
        images_with_captions = list(zip(captions, images, strict=True))
        return SlideCase(
            self._format_heading(case),
            " ".join(sentences),
            images_with_captions,
            case.status,
            url,
            thumbnails,
        )

    def _build_scale(self, patient: Row) -> EvidenceScale:
        results = self.results
        if results.classes:
            return build_class_scale(
                patient,
                results.classes,
                list(results.class_titles.values()),
                results.plotted_indices[0],
            )
        column = self._number_column
        quantity = "risk" if column == "risk" else results.title
        return build_number_scale(
            patient[column], results.patients[column].drop_nulls().to_numpy(), quantity
        )

    @property
    def _number_column(self) -> str:
        return "risk" if self.results.target.kind == "survival" else "value"

    def _select_scores(self, scale: EvidenceScale) -> pl.Expr:
        if self.results.classes:
            return pl.col("scores").list.get(scale.output_index)
        return pl.col(self._number_column)

    def _explain_decision(self, patient: Row) -> Decision | None:
        method = self.results.study.method
        rows = {
            name: self.results.read_prediction_table(
                name, cohort=patient["cohort"], patient_id=patient["patient_id"]
            ).to_dicts()
            for name, table in method.patient_tables.items()
            if "patient_id" in table.schema
        }
        return method.explain_decision(self.results.options, rows)

    def _select_slide(
        self, slides: pl.DataFrame, scale: EvidenceScale, decision: Decision | None
    ) -> Row:
        region_slide_ids = [region.slide_id for region in decision.regions] if decision else []
        support = scale.direction * self._select_scores(scale)
        has_regions = pl.col("slide_id").is_in(region_slide_ids)
        return slides.sort(~has_regions, -support, "slide_id", nulls_last=True).row(0, named=True)

    def _format_heading(self, case: CasePatient) -> str:
        patient = case.row
        titles = self.results.class_titles
        if titles:
            truth = f"{titles[patient['label']]}, " if patient["label"] in titles else ""
            outcome = f"{truth}called {titles[patient['predicted']]}"
        elif patient["time"] is not None:
            outcome = (
                f"{'event' if patient['event'] else 'censored'} at "
                f"{self.results.format_time(patient['cohort'], patient['time'])}"
            )
        elif patient["label"] is not None:
            outcome = f"true value {format_number(float(patient['label']))}"
        else:
            outcome = "no label"
        return f"{case.kind} · {patient['patient_id']}: {outcome}"

    def _collect_regions(
        self, slide_id: str, mpp: float, scale: EvidenceScale, decision: Decision
    ) -> tuple[_Squares, list[HeatMapLayer]]:
        regions = [region for region in decision.regions if region.slide_id == slide_id]
        xy = np.array([(region.x, region.y) for region in regions], int).reshape(-1, 2)
        values = np.array(
            [region.scores[scale.output_index] if region.scores else np.nan for region in regions]
        )
        squares = _Squares("region", xy, round(regions[0].side_um / mpp) if regions else 1, values)
        caption = f"The {decision.stage}'s regions"
        colours = scale.map_to_colours(values)
        layer = HeatMapLayer(
            f"{caption}: {scale.quantity}", xy, squares.extent_px, colours, scale.bar
        )
        if np.isnan(values).any():
            colours = slide_images.map_classes_to_colours(np.full(len(xy), _UNSCORED_COLOUR_INDEX))
            legend = {"used, but no score is stored": _UNSCORED_COLOUR_INDEX}
            layer = HeatMapLayer(caption, xy, squares.extent_px, colours, legend)
        return squares, [layer] if regions else []

    def _collect_tiles(
        self, tiles: pl.DataFrame, extent_px: int, scale: EvidenceScale
    ) -> tuple[_Squares, list[HeatMapLayer]]:
        scorer = f"{self.layers.scorer_name}: " if self.layers.scorer_name else ""
        has_attention = tiles["attention"].count() > 0
        is_masked = has_attention and self.layers.attention_kind == "mask"
        xy = tiles.select("x", "y").to_numpy()
        values = tiles.select(self._select_scores(scale)).to_series().to_numpy()
        squares = _Squares("tile", xy, extent_px, values)
        if tiles.is_empty():
            return squares, []
        scope = f", within the {self.layers.attention_name}" if is_masked else ""
        caption = f"{scorer}{scale.quantity}{scope}"
        layers = [HeatMapLayer(caption, xy, extent_px, scale.map_to_colours(values), scale.bar)]
        if self._has_own_tile_calls(tiles, scale):
            indices = (
                tiles["predicted"]
                .cast(pl.Enum(list(self.results.palette_titles)))
                .to_physical()
                .to_numpy()
            )
            legend = {
                title: index for index, title in enumerate(self.results.palette_titles.values())
            }
            colours = slide_images.map_classes_to_colours(indices)
            layers.append(HeatMapLayer(f"{scorer}tile calls", xy, extent_px, colours, legend))
        if has_attention and not is_masked:
            max_ratio, colours = slide_images.map_attention_to_colours(
                tiles["attention"].to_numpy()
            )
            labels = (f"1/{max_ratio:,.0f}", "slide's mean", f"{max_ratio:,.0f}×")
            bar = ColourBar(slide_images.map_values_to_colours(np.linspace(0, 1, 256)), labels)
            layers.append(HeatMapLayer(self.layers.attention_name, xy, extent_px, colours, bar))
        return squares, layers

    def _has_own_tile_calls(self, tiles: pl.DataFrame, scale: EvidenceScale) -> bool:
        """Return whether the calls of `tiles` cannot be read from the colours of their scores."""
        classes = self.results.classes
        if len(classes) != 2:
            return bool(classes)
        is_above = self._select_scores(scale) >= scale.anchors[1]
        is_called = pl.col("predicted") == classes[scale.output_index]
        return len(tiles.filter(is_above != is_called)) > 0

    def _describe_support(
        self, tiles: pl.DataFrame, squares: _Squares, scale: EvidenceScale, call: str | None
    ) -> Iterator[str]:
        """Yield the fraction of the tiles that agree with the call, and why a minority can win."""
        if not len(squares.values):
            return
        is_supporting = scale.direction * (squares.values - scale.anchors[1]) >= 0
        if self._has_own_tile_calls(tiles, scale):
            is_supporting = (tiles["predicted"] == call).to_numpy()
        fraction = is_supporting.mean()
        yield f"{fraction:.0%} of the {format_count(len(is_supporting), 'tile')} agree."
        if fraction < 0.5:
            yield self.layers.aggregation or "The call is not a vote of this slide's tiles."

    def _render_thumbnails(
        self, slide: Slide, row: Row, squares: _Squares, scale: EvidenceScale, has_saliency: bool
    ) -> list[CaptionedImage]:
        """Render the squares that most support the call, and the one that least does."""
        order = np.argsort(-scale.direction * squares.values, kind="stable")
        titles = dict.fromkeys(order[:_SUPPORTING_TILE_COUNT], f"Top {squares.noun}")
        if len(order) > 1:
            titles[order[-1]] = "Least support"
        images = []
        for index, title in titles.items():
            x, y = squares.xy[index].tolist()
            image = slide_images.render_tile(slide, x, y, squares.extent_px)
            is_scored = np.isfinite(squares.values[index])
            images.append((title if is_scored else squares.noun.title(), image))
        saliency_name = self.results.study.method.saliency_name
        if saliency_name and has_saliency and len(order):
            classes = self.results.classes
            class_index = classes.index(row["predicted"]) if classes else 0
            corner = squares.xy[order[0]].tolist()
            overlay = self.galleries.render_saliency_map(
                self.results.target, row, corner, class_index
            )
            images.insert(1, (f"Its {saliency_name}", overlay))
        return images
