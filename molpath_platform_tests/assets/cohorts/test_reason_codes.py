"""Tests that every slide that is set aside has a `reason_code`."""

import shutil

import numpy as np
from PIL import Image

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue

CODES_QUERY = "SELECT slide_id, reason_code FROM slides WHERE reason IS NOT NULL"


def test_feature_files_have_codes(tmp_path):
    project = ProjectBuilder(tmp_path).add_cohort("train", 6)
    directory = tmp_path / "train"
    project.config["cohorts"]["train"]["where"] = "patient_id != '0001'"
    shutil.copy(directory / "0000.h5", directory / "copy.h5")
    np.save(directory / "0002.npy", np.ones((3, 8), np.float32))
    project.write_features("train", "0003", np.ones((3, 5)))
    (directory / "0004.h5").write_bytes(b"not HDF5")
    project.run_successfully()
    assert dict(project.query_rows(CODES_QUERY)) == {
        "0001": "excluded",
        "copy": "duplicate",
        "0002": "ambiguous_id",
        "0003": "features_mismatch",
        "0004": "bad_features",
    }
    assert project.query_scalar("SELECT count(reason_code) FROM slides WHERE status = 'ok'") == 0


def test_slides_have_codes(tmp_path, tiny_encoder):
    project = ProjectBuilder(tmp_path, encoder=str(tiny_encoder)).add_cohort("new", 1, "slides")
    directory = tmp_path / "new"
    write_pyramid(directory / "blank.svs", np.full((448, 448, 3), 245, np.uint8), 0.5)
    Image.fromarray(draw_test_tissue(1)).save(directory / "no_scale.png")
    (directory / "truncated.svs").write_bytes((directory / "0000.svs").read_bytes()[:100])
    project.run_successfully()
    assert dict(project.query_rows(CODES_QUERY)) == {
        "blank": "no_tissue",
        "no_scale": "mpp_missing",
        "truncated": "unreadable",
    }
