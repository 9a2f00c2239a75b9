"""A gene screen, and thresholds at held-out hospitals, on the public TCGA features.

Run with `-s` to print the figures of docs/screens.md and docs/hospitals.md.
"""

import polars as pl
import pytest
from scipy import stats

from molpath_platform import open_project
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.helpers.real_cohorts import (
    BRCA_CLINICAL_FILE,
    PAM50_STUDY,
    unpack_features,
)


def print_query(project, sql):
    frame = open_project(project.root).query(sql)
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=200, tbl_formatting="MARKDOWN"):
        print(f"\n{frame}")
    return frame


@pytest.mark.slow
def test_screen_of_20_gastric_genes(tmp_path):
    cohort = {
        "features": unpack_features("TCGA-STAD", tmp_path / "features"),
        "mutations": str(require_data_file("tables/mutations/TCGA-STAD.firehose.maf.gz")),
    }
    study = {"target": {"top_mutated": 20}, "train": ["stad"]}
    project = ProjectBuilder(tmp_path, cohorts={"stad": cohort}, studies={"screen": study})
    project.run_successfully()
    genes = print_query(
        project,
        """SELECT rank, target, n_mutant, n_sequenced, value, ci_low, ci_high, p, q
        FROM screen_genes JOIN metrics USING (study, target)
        WHERE metric = 'auc' AND level = 'patient' AND fold IS NULL AND class IS NULL
        ORDER BY value DESC""",
    )
    assert sorted(genes["rank"]) == list(range(1, 21))
    assert genes.sort("rank")["target"][:2].to_list() == ["TTN", "TP53"]
    # These counts are those of the labels that were derived from the same MAF in R.
    assert genes.filter(target="TP53").select("n_mutant", "n_sequenced").row(0) == (147, 307)
    assert genes.filter(target="PIK3CA")["q"].item() < 0.05
    assert genes["q"].to_list() == pytest.approx(stats.false_discovery_control(genes["p"]))


@pytest.mark.slow
def test_threshold_at_two_held_out_hospitals(tmp_path):
    files = {
        "features": unpack_features("TCGA-BRCA", tmp_path / "features"),
        "clinical": str(require_data_file(BRCA_CLINICAL_FILE)),
    }
    # The two hospitals with the most Basal patients.
    cohorts = {
        "others": files | {"where": "site NOT IN ('A2', 'BH')"},
        "a2": files | {"where": "site = 'A2'"},
        "bh": files | {"where": "site = 'BH'"},
    }
    study = PAM50_STUDY | {"train": ["others"], "apply": ["a2", "bh"]}
    threshold = {"threshold": {"class": "BRCA_Basal", "sensitivity": 0.95}}
    studies = {
        "plain": study,
        "from_training": study | threshold,
        "from_a2": study | threshold | {"calibrate_on": "a2"},
        "from_bh": study | threshold | {"calibrate_on": "bh"},
    }
    names = {"SUBTYPE": "PAM50 subtype", "a2": "Hospital A2", "bh": "Hospital BH"}
    names |= {name: name.removeprefix("BRCA_") for name in PAM50_STUDY["classes"]}
    project = ProjectBuilder(tmp_path, cohorts=cohorts, studies=studies, display={"names": names})
    project.run_successfully()
    print_query(project, "SELECT * EXCLUDE (shift) FROM calibrations WHERE fold IS NULL")
    rates = print_query(
        project,
        """PIVOT (
            SELECT study, cohort, n, metric,
                format('{:.2f} {:.2f} {:.2f}', value, ci_low, ci_high) AS text
            FROM metrics WHERE class = 'BRCA_Basal' AND level = 'patient' AND fold IS NULL
        ) ON metric IN ('auc', 'sensitivity', 'specificity', 'ppv', 'npv', 'calibration_intercept')
        USING first(text) ORDER BY ALL""",
    )
    assert len(rates) == 12
    for name, cohort in (("from_training", "others"), ("from_a2", "a2"), ("from_bh", "bh")):
        assert project.get_metric(name, "sensitivity", cohort, "BRCA_Basal") >= 0.9
        assert project.get_metric(name, "specificity", cohort, "BRCA_Basal") > 0.1
    for name, cohort in (("from_a2", "a2"), ("from_bh", "bh")):
        assert abs(project.get_metric(name, "calibration_intercept", cohort, "BRCA_Basal")) < 0.2
