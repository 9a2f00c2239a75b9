"""Unusable slides are set aside with a reason, and the run continues."""

import pickle

import numpy as np

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue


def assert_reasons_contain(reasons, expected_substrings):
    assert reasons.keys() == expected_substrings.keys()
    for slide_id, substring in expected_substrings.items():
        assert substring in reasons[slide_id], slide_id


def test_slide_error_preserves_message_and_code_when_pickled():
    error = pickle.loads(pickle.dumps(SlideError("No tissue.", code=SlideFailureCode.NO_TISSUE)))
    assert str(error) == "No tissue."
    assert error.code is SlideFailureCode.NO_TISSUE
    assert SlideError("Unknown cause.").code is SlideFailureCode.OTHER


def test_real_slides_are_used_or_set_aside(tmp_path, tiny_encoder):
    cohorts = {"public": {"slides": str(require_data_file("slides"))}}
    project = ProjectBuilder(tmp_path, cohorts=cohorts, encoder=str(tiny_encoder))
    project.run_successfully()
    reasons = dict(project.query_rows("SELECT slide_id, reason FROM slides"))
    assert reasons.pop("CMU-1-Small-Region") is None
    expected_substrings = {
        "TCGA-CR-7395-01A-01-TS1": "no usable mpp",
        "CropBreastSlide": "no usable mpp",
        "camelyon_jpeg": "Too coarse",
        "test3-TRITC_fluorescence": "Not H&E",
        "vsi-ets-test-jpg2k": "Not H&E",
    }
    assert_reasons_contain(reasons, expected_substrings)

    project.config["cohorts"]["public"]["mpp"] = 0.5
    project.run_successfully()
    assert project.query_scalar("SELECT count(*) FROM embeddings WHERE n_tiles > 20") == 3


def test_invalid_slides_are_set_aside_and_run_continues(slide_project):
    directory = slide_project.root / "new"
    content = (directory / "0100.svs").read_bytes()
    (directory / "truncated.svs").write_bytes(content[: len(content) // 2])
    (directory / "empty.svs").touch()
    (directory / "text.tif").write_text("not a slide")
    (directory / "Copy of 0100.svs").write_bytes(content)
    write_pyramid(directory / "blank.svs", np.full((480, 480, 3), 243, np.uint8), 0.5)
    write_pyramid(directory / "coarse.svs", draw_test_tissue(7), 1.5)
    write_pyramid(directory / "enlarged.svs", draw_test_tissue(8, mpp=1), 1)
    slide_project.run_successfully()

    reasons = dict(
        slide_project.query_rows("SELECT slide_id, reason FROM slides WHERE status = 'set_aside'")
    )
    expected_substrings = {
        "truncated": "truncated",
        "empty": "Unreadable",
        "text": "Unreadable",
        "Copy of 0100": "duplicate of slide 0100",
        "blank": "No usable tissue",
        "coarse": "twofold",
    }
    assert_reasons_contain(reasons, expected_substrings)
    assert (
        slide_project.query_scalar(
            "SELECT enlargement FROM slide_quality WHERE slide_id = 'enlarged'"
        )
        == 2
    )
    assert (
        slide_project.query_scalar("SELECT count(*) FROM slide_predictions WHERE cohort = 'new'")
        == 3
    )
    message = slide_project.query_scalar(
        "SELECT message FROM asset_status WHERE asset = 'slides[new]'"
    )
    assert "coarse (1.5)" in message
    assert slide_project.run_successfully().materialized == []
