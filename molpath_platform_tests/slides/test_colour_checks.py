"""Refusal of immunohistochemistry and of coloured glass, but not of unusual H&E."""

import cv2
import numpy as np
import pytest
import skimage.data

from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.colour_checks import check_glass_colour, check_he_stain
from molpath_platform.slides.patches import KEPT
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.slides.images import (
    TINTS,
    apply_tint,
    draw_ihc,
    draw_overview,
    draw_section,
    load_rgb,
    tile_image,
)


@pytest.mark.parametrize("positive_fraction", [0.03, 0.5, 1])
@pytest.mark.parametrize("tint", [(1, 1, 1), TINTS["pink"]])
def test_nuclear_immunohistochemistry_is_refused(tmp_path, positive_fraction, tint):
    with pytest.raises(SlideError, match="immunohistochemistry") as error:
        tile_image(tmp_path, apply_tint(draw_ihc(positive_fraction), tint))
    assert error.value.code is SlideFailureCode.NOT_HE


def test_real_immunohistochemistry_is_refused_unless_allowed(tmp_path):
    rgb = skimage.data.immunohistochemistry()
    with pytest.raises(SlideError, match="require_he"):
        tile_image(tmp_path, rgb)
    assert (tile_image(tmp_path, rgb, require_he=False).reason == KEPT).any()


def test_faded_eosin_and_pigment_are_accepted():
    rng = np.random.default_rng(0)
    faded_stain = Stain(eosin=(0.01, 0.05, 0.02))
    check_he_stain(draw_tissue((200, 200), 0.5, Morphology(), faded_stain, rng, has_edge=False))
    pigmented = draw_section()[0].copy()
    pigmented[112:400, 112:560] = (120, 80, 50)
    check_he_stain(pigmented)


def test_real_blood_mucus_and_lymphocytes_are_accepted():
    for tissue_class in ("debris", "lympho", "mucosa"):
        for path in sorted(require_data_file(f"tiles/{tissue_class}").iterdir())[::3]:
            check_he_stain(load_rgb(path))


@pytest.mark.parametrize("conversion", [cv2.COLOR_RGB2YCrCb, cv2.COLOR_YCrCb2RGB])
def test_wrong_colour_space_is_refused(tmp_path, conversion):
    with pytest.raises(SlideError, match=r"the glass is RGB \(\d+, 1\d\d, \d+\)") as error:
        tile_image(tmp_path, cv2.cvtColor(draw_section()[0], conversion), require_he=False)
    assert error.value.code is SlideFailureCode.NOT_HE


def test_tinted_glass_and_absent_glass_are_accepted():
    rgb, _ = draw_overview()
    for transmittance in TINTS.values():
        check_glass_colour(apply_tint(rgb, transmittance))
    check_glass_colour(rgb[120:280, 200:400])
    for name in ("very-low-nuclei-score-level0", "no-tissue-green-pen", "no-tissue-red-pen"):
        check_glass_colour(load_rgb(require_data_file(f"artefacts/histolab/{name}.jpg")))
