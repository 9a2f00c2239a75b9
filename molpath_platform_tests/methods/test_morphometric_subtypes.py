"""`morphometric_subtypes`: sparse codes, pooling, and a study from slides."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from molpath_platform import open_project
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.methods.morphometric_subtypes import fit
from molpath_platform.methods.morphometric_subtypes.options import (
    NO_SUBTYPE,
    MorphometricSubtypesOptions,
)
from molpath_platform.methods.morphometric_subtypes.profiles import pool_codes
from molpath_platform.methods.morphometric_subtypes.sparse_codes import (
    fit_sparse_coder,
    predict_sparse_codes,
)
from molpath_platform.methods.morphometric_subtypes.stability import cluster_profiles
from molpath_platform_tests.helpers.commands import predict_rows
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.methods.helpers import add_subtyped_patients, draw_labelled_tissue


def test_codes_are_sparse_and_reconstruct_features():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(4000, 5)) @ rng.normal(size=(5, 15)) / 5**0.5).astype(np.float32)
    train_features, test_features = np.split(features, [3000])
    model = fit_sparse_coder(train_features, 256, 0)
    codes = predict_sparse_codes(model, test_features, 30)
    assert ((codes != 0).sum(axis=1) == 30).mean() > 0.99
    np.testing.assert_allclose(np.linalg.norm(model["atoms"], axis=1), 1, rtol=1e-5)
    assert ((codes @ model["atoms"] - test_features) ** 2).mean() < 0.15 * features.var()


def test_profile_is_independent_of_nucleus_count():
    codes = np.random.default_rng(0).exponential(size=(8000, 64))
    arrays = {"pool_size": np.array(200)}
    full_profile = pool_codes(arrays, [codes])
    subset_profile = pool_codes(arrays, [codes[:400]])
    assert full_profile.mean() == pytest.approx(subset_profile.mean(), rel=0.05)


def add_subtyped_slides(project, cohort, seeds, stain):
    for patient_id, (morphology, rng) in add_subtyped_patients(project, cohort, seeds).items():
        binarised = replace(morphology, atypia=float(morphology.atypia > 0.5))
        rgb = draw_tissue((768, 512), 0.5, binarised, stain, rng, has_edge=False)
        write_pyramid(project.root / cohort / f"{patient_id}.svs", rgb, 0.5, downsamples=(1,))
    project.config["cohorts"][cohort]["slides"] = cohort


def assert_control_is_exploratory(project):
    assert project.query_scalar("SELECT classes FROM models WHERE study = 'control'") == [
        NO_SUBTYPE
    ]
    groups = project.query_rows(
        "SELECT DISTINCT study, group_name, is_exploratory FROM candidate_subtypes"
    )
    assert {("cms", "CMS-2", False), ("control", "exploratory-2", True)} < set(groups)
    # The curves of single biomarkers do not depend on the clusters, so they are not exploratory.
    assert project.query_rows(
        "SELECT DISTINCT analysis = 'best_cut', is_exploratory FROM logrank_tests "
        "WHERE p IS NOT NULL ORDER BY ALL"
    ) == [(False, False), (True, True)]
    report = (project.root / "reports" / "control.html").read_text()
    assert "there are no subtypes" in report and "stable subtypes were found" not in report
    assert report.count("Exploratory: study control found no stable groups") == 2
    assert "by: control.candidate_subtypes" in report
    assert "xploratory" not in (project.root / "reports" / "cms.html").read_text()


def test_best_cut_recovers_subtypes_that_are_too_close_to_be_stable():
    rng = np.random.default_rng(0)
    planted = rng.integers(2, size=154)
    profiles = rng.normal(size=(154, 10)) + 3 * np.outer(planted, np.arange(10) == 0)
    options = MorphometricSubtypesOptions(resamples=60, max_subtypes=4)
    scores = fit._score_cluster_counts(profiles, options, 0)
    assert not any(row["is_stable"] for row in scores)
    clustering, _ = cluster_profiles(profiles, fit._select_cluster_count(scores, 154), options, 0)
    assert adjusted_rand_score(planted, clustering.labels) > 0.7


def test_planted_subtypes_are_recovered_transferred_and_exported(tmp_path):
    project = ProjectBuilder(tmp_path / "project")
    add_subtyped_slides(project, "mouse", range(20), Stain())
    shifted_stain = Stain((0.55, 0.76, 0.36), (0.08, 0.86, 0.48), 0.85)
    add_subtyped_slides(project, "human", range(100, 115), shifted_stain)
    sparse_rgb, _ = draw_labelled_tissue(0, (256, 256), Morphology(0, 0, 0))
    write_pyramid(project.root / "human" / "tiny.svs", sparse_rgb, 0.5)
    project.config["studies"] = {
        "cms": {"method": "morphometric_subtypes", "train": "mouse", "apply": "human"},
        "control": {
            "method": "morphometric_subtypes",
            "train": "mouse",
            "where": "planted = 'Regular'",
            "options": {"biomarkers": 32, "sparsity": 4, "resamples": 50},
        },
    }
    project.config["survival"] = {
        "os": {
            "cohort": "human",
            "by": "cms.refined_subtypes",
            "time": "months",
            "event": "died",
            "within": "triple_negative",
        },
        "best_cut": {
            "cohort": "mouse",
            "by": "control.candidate_subtypes",
            "time": "months",
            "event": "died",
        },
    }
    project.config["associations"] = {
        "metastasis": {"cohort": "mouse", "by": "cms", "outcomes": "metastasis"},
        "control": {"cohort": "mouse", "by": "control", "columns": "age"},
    }
    project.run_successfully()

    subtype_query = """
        SELECT planted, transferred, group_name
        FROM refined_subtypes JOIN patients USING (cohort, patient_id)
        WHERE study = 'cms' AND cohort = ?
    """
    for cohort in ("mouse", "human"):
        planted, transferred, refined = zip(*project.query_rows(subtype_query, cohort), strict=True)
        assert adjusted_rand_score(planted, transferred) >= 0.8
        assert adjusted_rand_score(planted, refined) >= 0.8
    assert "they have fewer nuclei" in project.query_scalar(
        "SELECT string_agg(reason) FROM unused_inputs WHERE patient_id = 'tiny' OR item = 'tiny'"
    )
    assert (
        project.query_scalar("SELECT count(*) FROM biomarker_survival WHERE analysis = 'os'") == 256
    )
    counts = dict(project.query_rows("SELECT analysis, sum(n) FROM survival_groups GROUP BY ALL"))
    assert counts["os"] == 15
    assert counts["os[triple_negative=yes]"] + counts["os[triple_negative=no]"] == 15
    assert (
        project.query_scalar("SELECT case_value FROM outcome_prediction WHERE metric = 'auc'")
        == "yes"
    )
    assert (project.root / "reports" / "cms.html").read_text().count("<h3>Biomarker") == 12

    assert_control_is_exploratory(project)

    open_project(project.root).load_model("cms").export(tmp_path / "model")
    (row,) = predict_rows(tmp_path, str(tmp_path / "model"), [project.root / "human" / "T101.svs"])
    expected_scores = dict(
        project.query_rows("SELECT class, score FROM patient_scores WHERE patient_id = 'T101'")
    )
    assert row["scores"] == pytest.approx(expected_scores, rel=1e-4, abs=0)
