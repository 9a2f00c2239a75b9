"""End-to-end tests on public images and cohorts, and of the demo."""

import shutil
import subprocess

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from molpath_platform.methods.registry import METHODS
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import MOLPATH_EXECUTABLE, ProjectBuilder
from molpath_platform_tests.helpers.real_cohorts import (
    BRCA_CLINICAL_FILE,
    PAM50_STUDY,
    add_mosaic_cohort,
    unpack_features,
)
from molpath_platform_tests.reports.browser_checks import assert_reports_fit


@pytest.fixture
def brca_project(tmp_path):
    return ProjectBuilder(
        tmp_path,
        cohorts={
            "train": {
                "features": unpack_features("TCGA-BRCA", tmp_path / "f"),
                "clinical": [str(require_data_file(BRCA_CLINICAL_FILE))],
            }
        },
    )


@pytest.mark.slow
def test_mosaics_of_real_tiles_are_classified(tmp_path):
    project = ProjectBuilder(tmp_path).add_study("kind", apply=["new"], folds=5)
    add_mosaic_cohort(project, "train", 40, 0)
    add_mosaic_cohort(project, "new", 20, 1)
    shutil.copy(require_data_file("slides/CMU-1-Small-Region.svs"), tmp_path / "new")
    project.run_successfully()
    assert min(project.get_metric("kind"), project.get_metric("kind", cohort="new")) >= 0.9
    assert project.query_scalar("SELECT min(patient_id) FROM patient_predictions") == "0000"
    assert (
        project.query_scalar("SELECT n_tiles FROM slide_predictions WHERE slide_id LIKE 'CMU%'")
        > 20
    )


@pytest.mark.slow
def test_breakhis_images_are_classified(tmp_path):
    cohort = {
        "slides": str(require_data_file("breakhis/images")),
        "clinical": str(require_data_file("breakhis/patients.csv")),
        "mpp": 0.25,
        "patient_pattern": r"-(\d+-\d+)[A-Z]*-400",
    }
    project = ProjectBuilder(tmp_path, cohorts={"train": cohort})
    project.add_study("diagnosis", target="diagnosis", folds=4).run_pipeline_cli()
    assert project.query_scalar("SELECT count(*) FROM patient_predictions") >= 65
    assert project.query_scalar("SELECT auc_low FROM leaderboard") > 0.5


def test_brca_subtype_and_survival_results(brca_project):
    rows = [
        line.split("\t")[:2]
        for line in require_data_file(BRCA_CLINICAL_FILE).read_text().splitlines()[5:]
    ]
    shuffled = np.random.default_rng(0).permutation([subtype for _, subtype in rows])
    brca_project.tables["shuffled"] = {
        patient_id: {"patient_id": patient_id, "shuffled": str(subtype)}
        for (patient_id, _), subtype in zip(rows, shuffled, strict=True)
    }
    brca_project.config["cohorts"]["train"]["clinical"].append("shuffled.csv")
    brca_project.add_study("pam50", **PAM50_STUDY, slides="all").add_study(
        "chance", **PAM50_STUDY | {"target": "shuffled"}
    )
    covariates = ["AGE", "AJCC_PATHOLOGIC_TUMOR_STAGE"]
    brca_project.config["survival"] = {
        "os": {
            "cohort": "train",
            "time": "OS_MONTHS",
            "event": "OS_STATUS",
            "by": "pam50",
            "adjust": covariates,
        }
    }
    brca_project.run_successfully()
    assert (
        brca_project.query_scalar("SELECT n_patients FROM leaderboard WHERE study = 'pam50'") == 856
    )
    assert 0.81 <= brca_project.get_metric("pam50") < 0.85
    assert 0.87 <= brca_project.get_metric("pam50", "set_coverage") <= 0.93
    assert brca_project.get_metric("chance") == pytest.approx(0.5, abs=0.05)
    assert brca_project.query_scalar("SELECT count(*) FROM survival_groups") == 4
    assert brca_project.query_scalar(
        "SELECT hazard_ratio FROM cox_terms WHERE model = 'adjusted' AND term = 'AGE'"
    ) == pytest.approx(1.035, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["linear_probe", "attention_mil"])
def test_defaults_reach_baseline_over_five_repeats(brca_project, method):
    for split in ("patient", "site"):
        brca_project.add_study(split, **PAM50_STUDY, method=method, split=split, repeats=5)
    brca_project.run_successfully()
    measures = [("auc", None), ("auc", "BRCA_Basal"), ("set_coverage", None), ("accuracy", None)]
    by_patient, by_site = (
        np.array([brca_project.get_metric(study, metric, name=name) for metric, name in measures])
        for study in ("patient", "site")
    )
    print(
        f"\n{method}: macro AUC, Basal AUC, coverage, accuracy: by patient {by_patient.round(3)}, "
        f"by site {by_site.round(3)}"
    )
    assert by_patient[0] >= 0.812 and by_patient[1] >= 0.867 and 0.87 <= by_patient[2] <= 0.93


def test_demo_recovers_simulated_effects(tmp_path):
    process = subprocess.run(
        [MOLPATH_EXECUTABLE, "demo", tmp_path / "demo"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    for expected_text in ("simulated", "logrank_p", "hazard_ratio", "Try next"):
        assert expected_text in process.stdout
    demo_project = ProjectBuilder(tmp_path / "demo")
    assert 0.75 < demo_project.get_metric("subtype", cohort="discovery") < 1
    assert demo_project.query_scalar("SELECT p FROM logrank_tests") < 0.05
    assert demo_project.query_scalar("SELECT sum(pen) > 0 AND sum(blur) > 0 FROM slide_quality")


@pytest.mark.slow
def test_gastric_mutation_auc_over_five_seeds(tmp_path):
    cohort = {
        "features": unpack_features("TCGA-STAD", tmp_path / "f"),
        "mutations": str(require_data_file("tables/mutations/TCGA-STAD.firehose.maf.gz")),
    }
    genes = ["CDH1", "ERBB2", "KRAS", "PIK3CA", "TP53"]
    project = ProjectBuilder(tmp_path, cohorts={"train": cohort}).add_study(
        "genes", target=genes, folds=10
    )
    aucs = []
    for seed in range(5):
        project.config["seed"] = seed
        project.run_successfully()
        aucs.append(
            [auc for (auc,) in project.query_rows("SELECT auc FROM leaderboard ORDER BY target")]
        )
    mean_aucs = dict(zip(genes, np.mean(aucs, axis=0).round(3).tolist(), strict=True))
    print(
        f"\n{mean_aucs} on "
        f"{project.query_scalar('SELECT max(n_patients) FROM leaderboard')} patients"
    )
    assert mean_aucs["PIK3CA"] >= 0.75


@pytest.mark.slow
def test_full_demo_runs_every_method(tmp_path, page):
    assert subprocess.run([MOLPATH_EXECUTABLE, "demo", "--all", tmp_path]).returncode == 0
    assert_reports_fit(page, tmp_path / "reports")
    demo_project = ProjectBuilder(tmp_path)
    assert {method for (method,) in demo_project.query_rows("SELECT method FROM models")} == set(
        METHODS
    )
    assert (
        demo_project.query_scalar(
            "SELECT min(auc) FROM leaderboard WHERE split = 'cv' AND target != 'KRAS'"
        )
        > 0.7
    )
    for cohort in ("mouse", "human"):
        query = (
            "SELECT planted, transferred FROM refined_subtypes JOIN patients USING (cohort, "
            "patient_id)"
        )
        assert (
            adjusted_rand_score(
                *zip(*demo_project.query_rows(f"{query} WHERE cohort = ?", cohort), strict=True)
            )
            >= 0.8
        )
    assert demo_project.query_scalar("SELECT classes FROM models WHERE study = 'cms_control'") == [
        "no stable subtype"
    ]
    assert (
        demo_project.query_scalar("SELECT max(p) FROM logrank_tests WHERE analysis LIKE '%_cms'")
        < 0.01
    )
    assert demo_project.query_scalar(
        "SELECT bool_and(is_significant) FROM differential_expression WHERE gene LIKE 'PLANTED%' "
        "AND analysis = 'human_biology'"
    )
    assert demo_project.query_rows("SELECT DISTINCT stage FROM cascade_routes ORDER BY 1") == [
        ("cnn",),
        ("forest",),
        ("svm",),
    ]
