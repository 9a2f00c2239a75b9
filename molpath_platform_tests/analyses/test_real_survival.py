"""Survival analyses of TCGA-BRCA, whose outcomes differ between its many small sites."""

import pandas as pd
import pytest
from lifelines import CoxPHFitter

from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.helpers.real_cohorts import BRCA_CLINICAL_FILE, unpack_features

CDR_FILE = "tables/tcga-cdr/TCGA-CDR-SupplementalTableS1.xlsx"
STAGE = "AJCC_PATHOLOGIC_TUMOR_STAGE"
OUTCOME = {"time": "OS_MONTHS", "event": "OS_STATUS"}


@pytest.mark.slow
def test_site_explains_the_risk_from_brca_features(tmp_path):
    cohort = {
        "features": unpack_features("TCGA-BRCA", tmp_path / "features"),
        "clinical": [str(require_data_file(name)) for name in (BRCA_CLINICAL_FILE, CDR_FILE)],
        "time_unit": "months",
    }
    grouped = {"clinical": cohort["clinical"], "group_stages": STAGE}
    project = ProjectBuilder(tmp_path, cohorts={"train": cohort, "grouped": grouped})
    project.add_study("risk", target=OUTCOME, folds=5)
    by_risk = OUTCOME | {"cohort": "train", "by": "risk"}
    project.config["survival"] = {
        "os": by_risk | {"adjust": ["AGE", STAGE], "horizons_years": [3, 5], "within": "SUBTYPE"},
        "by_site": by_risk | {"adjust": "site"},
        "stratified": by_risk | {"strata": "site"},
        "stage": OUTCOME | {"cohort": "grouped", "by": STAGE, "where": "type = 'BRCA'"},
    }
    project.run_successfully()

    rows = project.query_rows("""
        SELECT analysis, model, hazard_ratio, ci_low, ci_high, p FROM cox_terms
        WHERE term = 'risk' AND analysis NOT LIKE '%]'
    """)
    print("", *rows, sep="\n")
    hazard_ratios = {row[:2]: row[2] for row in rows}
    patients = project.query_rows("""
        SELECT time, event, risk, site FROM survival_patients
        JOIN patient_predictions USING (cohort, patient_id) JOIN patients USING (cohort, patient_id)
        WHERE analysis = 'os' AND left_out IS NULL
    """)
    frame = pd.DataFrame(patients, columns=["time", "event", "risk", "site"])
    (expected,) = CoxPHFitter().fit(frame, "time", "event", strata="site").hazard_ratios_
    for key in (("os", "site_stratified"), ("by_site", "adjusted"), ("stratified", "univariate")):
        assert hazard_ratios[key] == pytest.approx(expected, rel=1e-4)
    assert "Site explains this result" in (tmp_path / "reports" / "risk.html").read_text()

    stage_query = "SELECT term, reference FROM cox_terms WHERE analysis = ? AND covariate = ?"
    terms = project.query_rows(stage_query, "os", STAGE)
    assert {reference.upper() for _, reference in terms} == {"STAGE I"}
    assert not any(term.upper().endswith("X") for term, _ in terms)
    assert set(project.query_rows(stage_query, "stage", STAGE)) == {
        (f"{STAGE}={level}", "I") for level in ("II", "III", "IV")
    }
