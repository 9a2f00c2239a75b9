"""Resolution and validation of a slide's mpp."""

import pytest

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.header import SlideHeader, check_enlargement, resolve_mpp

HEADER_WITH_MPP = SlideHeader("aperio", 1, 1, mpp=0.25, objective_power=40)
HEADER_WITHOUT_MPP = SlideHeader("aperio", 1, 1, mpp=None, objective_power=40)


def test_mpp_precedence_is_slide_table_then_file_then_cohort():
    assert resolve_mpp(HEADER_WITH_MPP, table_mpp=0.3, cohort_mpp=0.5) == (0.3, "slide_table")
    assert resolve_mpp(HEADER_WITH_MPP, cohort_mpp=0.5) == (0.25, "file")
    assert resolve_mpp(HEADER_WITHOUT_MPP, cohort_mpp=0.23) == (0.23, "cohort")


@pytest.mark.parametrize(
    ("arguments", "message", "code"),
    [
        ({}, "no usable mpp", SlideFailureCode.MPP_MISSING),
        ({"cohort_mpp": 0.5}, "contradicts the slide's 40x", SlideFailureCode.MPP_IMPLAUSIBLE),
        ({"table_mpp": 9.0}, "Too coarse", SlideFailureCode.TOO_COARSE),
    ],
)
def test_invalid_mpp_is_rejected(arguments, message, code):
    with pytest.raises(SlideError, match=message) as error:
        resolve_mpp(HEADER_WITHOUT_MPP, **arguments)
    assert error.value.code is code


@pytest.mark.parametrize(
    ("mpp", "power", "is_plausible"),
    [(0.12, 20, True), (0.65, 20, True), (0.5, 40, False), (2.0, 20, False), (0.25, 5, False)],
)
def test_file_mpp_is_compared_with_objective_power(mpp, power, is_plausible):
    header = SlideHeader("aperio", 1, 1, mpp, power)
    if is_plausible:
        assert resolve_mpp(header) == (mpp, "file")
        return
    with pytest.raises(SlideError, match="file's mpp") as error:
        resolve_mpp(header, cohort_mpp=1.0)
    assert error.value.code is SlideFailureCode.MPP_IMPLAUSIBLE
    assert resolve_mpp(header, table_mpp=mpp) == (mpp, "slide_table")
    assert resolve_mpp(header, cohort_mpp=mpp) == (mpp, "file")


def test_enlargement_above_twofold_is_rejected():
    check_enlargement(1.0, 0.5)
    with pytest.raises(SlideError, match="twofold") as error:
        check_enlargement(1.5, 0.5)
    assert error.value.code is SlideFailureCode.TOO_COARSE
