"""Repeats, seen patients and cohort shift, through a project and its export."""

import numpy as np
import pytest
from pydantic import ValidationError

from molpath_platform import load_model, open_project
from molpath_platform.api.results import ProjectResults
from molpath_platform.assets.project import load_project
from molpath_platform.assets.studies.held_out import load_held_out
from molpath_platform.config.studies import Study
from molpath_platform.studies.scoring import find_patient_role
from molpath_platform_tests.studies.helpers import build_patient

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


@pytest.mark.parametrize("settings", [{"held_out": "age > 60"}, {"folds": "fold_column"}])
def test_repeats_of_a_fixed_split_are_refused(settings):
    with pytest.raises(ValidationError, match="fixes the split"):
        Study(train="c", repeats=2, **settings)


def test_role_is_found_by_id_slide_or_barcode():
    roles = {"patient:a": "0/2", "slide:digest-b": "train", "patient:tcga-a1-a0sb": "1/1"}
    patient_ids = ("A", "b", "c", "TCGA-A1-A0SB-01Z-00-DX2")
    actual_roles = [find_patient_role(roles, build_patient(name)) for name in patient_ids]
    assert actual_roles == ["0/2", "seen", "applied", "1/1"]
    assert find_patient_role(roles | {"slide:digest-a": "1/1"}, build_patient("a")) == "seen"


def test_repeats_shift_and_an_export_applied_to_its_training_slides(project, tmp_path):
    project.add_cohort("other", 12, first_seed=200)
    rng = np.random.default_rng(0)
    for patient_id in project.tables["other"]:
        project.write_features("other", patient_id, rng.normal(1.5, 1, (8, 8)))
    project.config["studies"]["kind"] |= {"repeats": 2, "apply": ["new", "other"]}
    project.run_successfully()

    columns = "patient_id, fold, predicted, confidence, prediction_set"
    first_repeat_query = f"SELECT {columns} FROM repeat_predictions WHERE repeat = 0 ORDER BY 1"
    first_repeat = project.query_rows(first_repeat_query)
    assert first_repeat == project.query_rows(
        f"SELECT {columns} FROM patient_predictions WHERE cohort = 'train' ORDER BY 1"
    )
    fold_pairs = project.query_rows(
        "SELECT list(fold ORDER BY repeat) FROM repeat_predictions GROUP BY patient_id"
    )
    assert len(fold_pairs) == 30
    assert sum(first != second for ((first, second),) in fold_pairs) >= 10
    shift_query = "SELECT cohort, n, is_shifted FROM cohort_shift WHERE study = ? ORDER BY 1"
    expected_shifts = [("new", 8, False), ("other", 12, True), ("train", 0, False)]
    assert project.query_rows(shift_query, "kind") == expected_shifts

    open_project(project.root).load_model("kind").export(project.root / "export")
    model = load_model(project.root / "export")
    assert {row.split for row in model.predict(project.root / "train" / "0003.h5")} == {"seen"}
    result = model.predict(project.root / "other")
    assert all(row.cohort_shifted for row in result)
    assert "is shifted" in result.warnings[0]

    project.config["studies"]["kind"]["repeats"] = 1
    project.config["studies"]["theirs"] = {
        "model": "./export",
        "train": ["train"],
        "apply": ["new", "other"],
        "coverage": 0.99,
    }
    assert project.run_successfully().models_trained == 0
    assert project.query_rows(first_repeat_query) == first_repeat
    assert project.query_rows(shift_query, "theirs") == expected_shifts
    assert project.query_rows("SELECT item FROM unused_inputs WHERE kind = 'key' ORDER BY 1") == [
        (f"studies.theirs.{key}",) for key in ("coverage", "train")
    ]
    assert project.query_rows("SELECT DISTINCT split FROM metrics WHERE study = 'theirs'") == [
        ("applied",)
    ]
    context = ProjectResults(load_project(project.root)).context
    for table_name in ("patient_predictions", "patient_scores", "tile_predictions"):
        held_out = load_held_out(context, "theirs", "train", table_name)
        assert (len(held_out.rows), len(held_out.seen)) == (0, 30)
    assert len(load_held_out(context, "theirs", "new", "patient_scores").rows) == 16
