"""Combine the images of a slide file into one, whatever its format.

A scene is one image of a file: a scanned region, or a label, macro or overview image.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.focal_planes import find_sharpest_plane
from molpath_platform.slides.header import MAX_SLIDE_MPP, SlideHeader
from molpath_platform.slides.pyramids import (
    FocalStack,
    Placement,
    Pyramid,
    build_mosaic,
    stretch_pyramid,
)

type Bounds = tuple[int, int, int, int]
"""(left, top, right, bottom) in level-0 pixels."""

MAX_SIDE_PX = 1_000_000
_MIN_MPP = 0.05
_MPP_TOLERANCE = 0.02
_MAX_PIXEL_ASPECT = 4
# An overview scan is at least this much coarser than the scan of the tissue.
_OVERVIEW_MPP_RATIO = 4.2
# A multiple of 224 and of 512, so that the usual tile grids start at the corner of every scene.
_SCENE_PITCH_PX = 3584
_MIN_SCENE_GAP_PX = 1024
_ASSOCIATED_NAME_PATTERN = re.compile(
    r"(.*( - |\.\w+ |[#:_]))?(slide ?)?(label|macro|overview|thumbnail|preview|navigator)"
    r"([ _]?image)?([ _#]*\d+)?( \(.*\))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Scene:
    """Describe one image of a slide file.

    Attributes:
        name: Its name in the file.
        width_px: The width of level 0.
        height_px: The height of level 0.
        open_stack: Opens its pixels. It raises `SlideError` if they are not RGB.
        mpp: The width of a level-0 pixel in µm, if the file states it.
        mpp_y: The height of a level-0 pixel in µm, if the file states it.
        objective_power: The nominal magnification, if the file states it.
        bounds: The scanned area, if that is not the whole image.
    """

    name: str
    width_px: int
    height_px: int
    open_stack: Callable[[], FocalStack]
    mpp: float | None = None
    mpp_y: float | None = None
    objective_power: float | None = None
    bounds: Bounds | None = None

    @property
    def pixel_count(self) -> int:
        """Return the number of level-0 pixels."""
        return self.width_px * self.height_px

    @property
    def usable_mpp(self) -> float | None:
        """Return `mpp`, unless it is too fine for light microscopy, as when its unit is wrong."""
        return self.mpp if self.mpp and self.mpp >= _MIN_MPP else None

    @property
    def y_scale(self) -> float:
        """Return the factor on the height that makes the pixels square."""
        ratio = self.mpp_y / self.mpp if self.usable_mpp and self.mpp and self.mpp_y else 1.0
        return 1.0 if abs(ratio - 1) <= _MPP_TOLERANCE else ratio


@dataclass(frozen=True)
class SlideContents:
    """Hold what a reader found in a file.

    Attributes:
        format: The name of the format.
        scenes: All images that may be scanned regions.
        read_icc_profile: Returns the ICC profile of the scanned regions, if there is one.
        skipped_images: Descriptions of the parts of the file that the reader cannot read.
    """

    format: str
    scenes: Sequence[Scene]
    read_icc_profile: Callable[[], bytes | None] = lambda: None
    skipped_images: Sequence[str] = ()


class SlideImage(NamedTuple):
    """Hold the combined image. The fields are documented as the attributes of `Slide`."""

    header: SlideHeader
    bounds: Bounds
    y_scale: float
    is_declared_rgb: bool
    pyramid: Pyramid


def combine_scenes(contents: SlideContents) -> SlideImage:
    """Place the scanned regions side by side, each at its sharpest plane and with square pixels.

    The largest region is at (0, 0), so that its coordinates are those of the file.

    Raises:
        SlideError: There is no scanned region, or it is too large or not RGB.
    """
    main_scene, further_scenes, skipped_names = _select_scenes(contents.scenes)
    _check_size(main_scene.width_px, main_scene.height_px)
    main_stack = main_scene.open_stack()
    pyramid, notes = _flatten_stack(main_scene, main_stack)
    if any(scene.pixel_count > main_scene.pixel_count for scene in contents.scenes):
        notes.append(f"image {contents.scenes.index(main_scene) + 1}, which is not the largest")
    scenes = [main_scene]
    pyramids = [pyramid]
    for scene in further_scenes:
        try:
            pyramid, scene_notes = _flatten_stack(scene, scene.open_stack())
        except SlideError:
            skipped_names.append(scene.name)
            continue
        scenes.append(scene)
        pyramids.append(pyramid)
        notes += (note for note in scene_notes if note not in notes)
    placements = _place_scenes(scenes, pyramids)
    notes += (
        f"region {index} at ({placement.left}, {placement.top})"
        for index, placement in enumerate(placements[1:], 2)
    )
    width_px = max(placement.left + placement.width for placement in placements)
    height_px = max(placement.top + placement.height for placement in placements)
    _check_size(width_px, height_px)
    y_scale = main_scene.y_scale
    bounds = (0, 0, width_px, height_px)
    if main_scene.bounds:
        left, top, right, bottom = main_scene.bounds
        bounds = (left, round(top * y_scale), right, round(bottom * y_scale))
    header = SlideHeader(
        contents.format,
        width_px,
        height_px,
        main_scene.usable_mpp,
        main_scene.objective_power,
        "; ".join(notes) or None,
        (*skipped_names, *contents.skipped_images),
    )
    pyramid = build_mosaic(placements) if len(placements) > 1 else pyramids[0]
    return SlideImage(header, bounds, y_scale, main_stack.is_declared_rgb, pyramid)


def _select_scenes(scenes: Sequence[Scene]) -> tuple[Scene, list[Scene], list[str]]:
    """Return the main scene, the further scanned regions, and the names of the other scenes."""
    # The name of a file's only image is often that of the slide, which may end in any word.
    candidates = [
        scene
        for scene in scenes
        if not (match := _ASSOCIATED_NAME_PATTERN.fullmatch(scene.name.strip()))
        or (len(scenes) == 1 and match[1])
    ]
    if not candidates:
        raise SlideError(
            "The file has no scanned region, only label or overview images. If its format has "
            "companion files, copy them too.",
            SlideFailureCode.UNREADABLE,
        )
    candidates.sort(key=lambda scene: -scene.pixel_count)
    finest_mpp = min((scene.usable_mpp or math.inf) for scene in candidates)
    max_mpp = min(finest_mpp * _OVERVIEW_MPP_RATIO, MAX_SLIDE_MPP)
    main_scene = next(
        (scene for scene in candidates if (scene.usable_mpp or math.inf) <= max_mpp), candidates[0]
    )
    further_scenes = []
    skipped_names = []
    for scene in candidates:
        if scene is main_scene:
            continue
        mpp_ratio = (scene.usable_mpp or math.nan) / (main_scene.usable_mpp or math.nan)
        reduction = _find_reduction(main_scene, scene)
        if abs(mpp_ratio - 1) <= _MPP_TOLERANCE and not reduction:
            further_scenes.append(scene)
        elif not reduction or not math.isclose(mpp_ratio, reduction, rel_tol=_MPP_TOLERANCE):
            skipped_names.append(scene.name)
    return main_scene, further_scenes, skipped_names


def _find_reduction(scene: Scene, smaller_scene: Scene) -> int | None:
    """Return the factor, if `smaller_scene` has the size of a pyramid level of `scene`."""
    factor = round(scene.width_px / smaller_scene.width_px)
    is_level = (
        abs(scene.width_px / max(factor, 1) - smaller_scene.width_px) <= 1
        and abs(scene.height_px / max(factor, 1) - smaller_scene.height_px) <= 1
    )
    return factor if factor > 1 and is_level else None


def _flatten_stack(scene: Scene, stack: FocalStack) -> tuple[Pyramid, list[str]]:
    """Return the pyramid of `scene`, and its entries of `SlideHeader.decoding`."""
    notes = list(stack.notes)
    plane_index = 0
    if len(stack.planes) > 1:
        size_px = (scene.width_px, scene.height_px)
        plane_index = find_sharpest_plane(stack.planes, size_px, scene.usable_mpp)
        notes.append(f"focal plane {plane_index + 1} of {len(stack.planes)}")
    if scene.y_scale == 1:
        return stack.planes[plane_index], notes
    pixel_size = f"{scene.mpp:g} × {scene.mpp_y:g} µm pixels"
    if not 1 / _MAX_PIXEL_ASPECT <= scene.y_scale <= _MAX_PIXEL_ASPECT:
        raise SlideError(
            f"The file states {pixel_size}, whose sides differ more than {_MAX_PIXEL_ASPECT}-fold. "
            "Export it again with the right pixel size.",
            SlideFailureCode.MPP_IMPLAUSIBLE,
        )
    notes.append(f"{pixel_size} made square")
    return stretch_pyramid(stack.planes[plane_index], scene.y_scale), notes


def _place_scenes(scenes: Sequence[Scene], pyramids: Sequence[Pyramid]) -> list[Placement]:
    """Arrange `scenes` in rows that form about a square."""

    def pad_side(side_px: int) -> int:
        return math.ceil((side_px + _MIN_SCENE_GAP_PX) / _SCENE_PITCH_PX) * _SCENE_PITCH_PX

    sizes = [(scene.width_px, round(scene.height_px * scene.y_scale)) for scene in scenes]
    row_width_px = math.sqrt(sum(pad_side(width) * pad_side(height) for width, height in sizes))
    placements = []
    left = top = next_top = 0
    for pyramid, (width, height) in zip(pyramids, sizes, strict=True):
        if left >= row_width_px:
            left = 0
            top = next_top
        placements.append(Placement(pyramid, left, top, width, height))
        left += pad_side(width)
        next_top = max(next_top, top + pad_side(height))
    return placements


def _check_size(width_px: int, height_px: int) -> None:
    if max(width_px, height_px) > MAX_SIDE_PX:
        raise SlideError(
            f"Too large: the width or height exceeds {MAX_SIDE_PX:,} px. Crop the image.",
            SlideFailureCode.TOO_LARGE,
        )
