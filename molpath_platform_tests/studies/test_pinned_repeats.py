"""A repeated cross-validation that is pinned, and from which a patient is forgotten."""

import pytest

from molpath_platform import open_project

REPEATS_QUERY = "FROM repeat_predictions WHERE patient_id != '0007' ORDER BY ALL"


@pytest.mark.slow
def test_pinned_repeats_survive_forgetting_a_patient(project):
    study = project.config["studies"]["kind"]
    study |= {"repeats": 3, "target": {"time": "months", "event": "died"}}
    project.run_successfully()
    expected_rows = project.query_rows(REPEATS_QUERY)
    assert len(expected_rows) == 3 * 29

    study["model"] = project.query_scalar("SELECT model_version FROM models")
    del project.tables["train"]["0007"]
    (project.root / "train" / "0007.h5").unlink()
    open_project(project.save().root).forget("0007", confirm=True)

    assert project.query_rows(REPEATS_QUERY) == expected_rows
    assert project.query_scalar("SELECT count(*) FROM repeat_predictions") == 3 * 29
    (roles_path,) = project.root.glob(".molpath/models/kind/*/roles.json")
    assert "patient:0007" not in roles_path.read_text()
    assert project.query_rows("SELECT item FROM unused_inputs WHERE kind = 'key' ORDER BY 1") == [
        ("studies.kind.folds",),
        ("studies.kind.repeats",),
    ]
