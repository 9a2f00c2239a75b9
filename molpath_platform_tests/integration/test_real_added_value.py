"""The configs of docs/added_value.md on the public TCGA-BRCA features.

Run with `-s` to print the figures of that page and of docs/subgroups.md.
"""

import re
import shutil

import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from molpath_platform import open_project
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT, require_data_file
from molpath_platform_tests.helpers.real_cohorts import BRCA_CLINICAL_FILE, unpack_features

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def brca(tmp_path_factory):
    root = tmp_path_factory.mktemp("brca")
    page = (REPOSITORY_ROOT / "docs" / "added_value.md").read_text()
    (root / "molpath.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[-1])
    shutil.copy(require_data_file(BRCA_CLINICAL_FILE), root)
    unpack_features("TCGA-BRCA", root / "features")
    project = open_project(root)
    assert project.run().errors == {}
    return project


def read_gain(project, study):
    (gain,) = project.query(f"FROM added_value WHERE study = '{study}'").to_dicts()
    print(f"\n{gain}")
    return gain


def test_slides_add_to_age_and_stage_for_pam50(brca):
    gain = read_gain(brca, "pam50")
    assert gain["n"] == 855
    assert gain["ci_low"] > 0.1
    assert gain["combined"] == pytest.approx(gain["image"], abs=0.02)

    rows = brca.query(
        "SELECT label, fold, AGE, AJCC_PATHOLOGIC_TUMOR_STAGE AS stage FROM patient_predictions "
        "JOIN patients USING (cohort, patient_id) WHERE study = 'pam50' AND variant IS NULL "
        "AND label IS NOT NULL"
    )
    matrix = rows.select((pl.col("AGE") - 60) / 13, "stage").to_dummies("stage").to_numpy()
    scores = cross_val_predict(
        LogisticRegression(alpha=10),
        matrix,
        rows["label"].to_numpy(),
        cv=PredefinedSplit(rows["fold"]),
        method="predict_proba",
    )
    reference_auc = roc_auc_score(rows["label"], scores, multi_class="ovr")
    print(f"scikit-learn: {reference_auc:.3f}")
    assert gain["clinical"] == pytest.approx(reference_auc, abs=0.03)


def test_pam50_subgroups_cover_every_patient(brca):
    rows = brca.query("FROM subgroup_metrics WHERE study = 'pam50' AND metric = 'auc'")
    names = ("subgroup", "level", "n", "value", "ci_low", "ci_high", "p_heterogeneity", "is_tested")
    print(rows.drop_nulls("value").select(names).write_csv(float_precision=3))
    assert rows.group_by("subgroup").agg(pl.col("n").sum())["n"].to_list() == [855] * 3
    assert rows["p_heterogeneity"].null_count() == 0
    assert (rows.filter("is_tested")["ci_low"] > 0.5).all()


def test_slides_do_not_add_to_age_and_stage_for_survival(brca):
    gain = read_gain(brca, "risk")
    assert gain["clinical"] > 0.7
    assert gain["ci_low"] < 0 < gain["ci_high"] < 0.05
    terms = brca.query(
        "SELECT model, hazard_ratio, ci_low, ci_high, n, events FROM cox_terms WHERE term = 'risk'"
    )
    print(terms.write_csv(float_precision=3))
    assert terms.filter(pl.col("ci_low") < 1, pl.col("ci_high") > 1, model="adjusted").height == 1
