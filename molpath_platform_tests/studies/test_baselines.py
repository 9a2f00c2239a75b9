"""The colour baseline on public images."""

import pytest

from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


@pytest.mark.slow
def test_colour_alone_predicts_the_breakhis_diagnosis(tmp_path, tiny_encoder):
    cohort = {
        "slides": str(require_data_file("breakhis/images")),
        "clinical": str(require_data_file("breakhis/patients.csv")),
        "mpp": 0.25,
        "patient_pattern": r"-(\d+-\d+)[A-Z]*-400",
    }
    # The baseline does not use the encoder.
    project = ProjectBuilder(tmp_path, cohorts={"train": cohort}, encoder=str(tiny_encoder))
    project.add_study("diagnosis", target="diagnosis", folds=4, repeats=10).run_successfully()
    ((auc, low, high, patient_count),) = project.query_rows(
        "SELECT value, ci_low, ci_high, n FROM baselines "
        "WHERE baseline = 'colour' AND metric = 'auc' AND class IS NULL AND fold IS NULL"
    )
    print(f"\nColour alone: AUC {auc:.3f} ({low:.2f} to {high:.2f}), {patient_count} patients")
    assert auc == pytest.approx(0.83, abs=0.07)
    assert "colour alone reach" in (tmp_path / "reports" / "diagnosis.html").read_text()
