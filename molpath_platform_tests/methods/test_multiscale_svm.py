"""`multiscale_svm`: the SVM solver, concentric tiles, cancer-rich clusters and heterogeneity."""

import json
from dataclasses import replace
from itertools import starmap

import numpy as np
import polars as pl
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from molpath_platform.methods.base import Bag, Patient
from molpath_platform.methods.common import svm
from molpath_platform.methods.multiscale_svm import sampling
from molpath_platform.methods.multiscale_svm.method import MultiscaleSvm
from molpath_platform.methods.multiscale_svm.predict import classify_heterogeneity
from molpath_platform.slides.features import Features
from molpath_platform.slides.tiles import crop_concentric_views
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue
from molpath_platform_tests.helpers.real_cohorts import (
    BRCA_CLINICAL_FILE,
    PAM50_STUDY,
    unpack_features,
)
from molpath_platform_tests.methods.mil_helpers import build_training_data, simulate_noise_slide


@pytest.mark.parametrize("gamma", [0.05, 0])
def test_svm_matches_scikit_learn(monkeypatch, gamma):
    monkeypatch.setattr(svm, "_BLOCK_ROWS", 300)
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 4
    features = (rng.normal(size=(1200, 20)) + 1.5 * np.eye(20)[labels]).astype(np.float32)
    if not gamma:
        features /= 5
    arguments = (labels, 4, np.arange(800), 1.0, 0)
    if gamma:
        coefficients, margins = svm.solve_rbf(svm.compute_gram_matrix(features, gamma), *arguments)
    else:
        coefficients, margins = svm.solve_linear(features, *arguments)
    np.testing.assert_allclose(
        svm.compute_margins(features[800:], features, coefficients, gamma), margins[800:], atol=1e-2
    )
    reference = OneVsRestClassifier(SVC(gamma=gamma) if gamma else SVC(kernel="linear"))
    reference.fit(features[:800], labels[:800])
    assert np.abs(margins[800:] - reference.decision_function(features[800:])).mean() < 0.05


@pytest.mark.parametrize("cost", [0.001, 1, 30])
@pytest.mark.parametrize("gamma", [1, 0])
def test_duality_gap_is_small(gamma, cost):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 2
    features = ((rng.normal(size=(300, 6)) + labels[:, None] / 2) / 3).astype(np.float32)
    features[-10:] = features[:10][::-1]  # Duplicates with opposite labels.
    arguments = (labels, 2, np.arange(300), cost, 0)
    if gamma:
        solution = svm.solve_rbf(svm.compute_gram_matrix(features, gamma), *arguments)
        kernel = rbf_kernel(features.astype(float), gamma=gamma) + 1
    else:
        solution = svm.solve_linear(features, *arguments)
        kernel = features.astype(float) @ features.T + 1
    coefficients = solution.coefficients[:, 1]
    margins = kernel @ coefficients
    signs = 2 * labels - 1
    primal = coefficients @ margins / 2 + cost * np.maximum(0, 1 - signs * margins).sum()
    dual = signs @ coefficients - coefficients @ margins / 2
    assert 0 <= (signs * coefficients).min() <= (signs * coefficients).max() <= cost * (1 + 1e-6)
    assert primal - dual < 0.01 * primal
    np.testing.assert_allclose(solution.margins[:, 1], margins, atol=0.01)


def build_partly_cellular_training(rich_counts, read_indices):
    """Build a patient for each of `rich_counts`, with that many cellular tiles among 400."""
    rng = np.random.default_rng(0)

    def build_patient(index, rich_count):
        is_rich = np.arange(400) < rich_count
        values = (rng.normal(size=(400, 4)) + 20 * is_rich[:, None]).astype(np.float32)

        def load_features():
            read_indices.append(index)
            return Features(values, cellularity=1000.0 * is_rich)

        return Patient(str(index), [Bag(str(index), "", 400, values.mean(axis=0), load_features)])

    training = build_training_data([simulate_noise_slide(0)] * len(rich_counts))
    return replace(training, patients=list(starmap(build_patient, enumerate(rich_counts))))


def test_cached_prefixes_save_reads_and_do_not_affect_the_fit(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_CLUSTERED_TILES", 160)
    options = MultiscaleSvm.Options(clusters=2, training_tiles=5)
    rich_counts = [300] * 14 + [3, 0]
    read_indices = []
    training = build_partly_cellular_training(rich_counts, read_indices)
    MultiscaleSvm().fit(replace(training, variant="linear"), options)
    result = MultiscaleSvm().fit(training, options)
    # Only the slides with too few cancer-rich tiles in their prefix are read again.
    assert np.bincount(read_indices).tolist() == [1] * 14 + [3, 3]
    sampler = sampling.TileSampler(training, options)
    sample_sizes = [
        len(sampler.sample_cancer_rich_tiles(result.arrays, bag)) for bag in sampler.bags
    ]
    assert sample_sizes == [5] * 14 + [3, 5]

    monkeypatch.setattr(sampling, "_CACHED_MULTIPLE", 1000)
    expected = MultiscaleSvm().fit(build_partly_cellular_training(rich_counts, []), options)
    np.testing.assert_equal(result.arrays, expected.arrays)


@pytest.mark.parametrize(
    ("vote_fractions", "expected"),
    [
        ((0.34, 0.34), "mixed"),
        ((0.45, 0.33), "Basal"),
        ((0.1, 0.7), "LumA"),
        ((0.3, 0.5), "neither"),
        ((0.0, 0.0), "neither"),
    ],
)
def test_classify_heterogeneity(vote_fractions, expected):
    group = classify_heterogeneity(vote_fractions, (0.405, 0.637), ("Basal", "LumA"), 0.33)
    assert group == expected


def test_scales_are_concentric():
    tile = draw_test_tissue(0, (400, 400))
    inner, middle, outer = (
        view[0].astype(int) for view in crop_concentric_views(tile[None], (1, 2, 4))
    )
    expected_middle = tile[100:300, 100:300].reshape(100, 2, 100, 2, 3).mean(axis=(1, 3))
    expected_outer = tile.reshape(100, 4, 100, 4, 3).mean(axis=(1, 3))
    assert (inner == tile[150:250, 150:250]).all()
    assert np.abs(middle - expected_middle).max() <= 0.5
    assert np.abs(outer - expected_outer).max() <= 0.5


@pytest.mark.slow
def test_clusters_are_selected_by_cellularity_user_or_annotations(slide_project):
    project = slide_project
    options = {"clusters": 4, "components": 8}
    rule_query = "SELECT DISTINCT chosen_by FROM tile_clusters"
    rich_clusters_query = """
        SELECT list(cluster ORDER BY cluster) FROM tile_clusters
        WHERE fold IS NULL AND is_cancer_rich
    """
    project.add_study(
        "kind", method="multiscale_svm", encoder="tiny", tiles={"size_px": 112}, options=options
    )
    project.run_successfully()
    assert project.query_scalar(rule_query) == "cellularity"
    assert "Cluster 3" in (project.root / "reports" / "kind.html").read_text()

    user_clusters = sorted({0, 1, 2, 3} - set(project.query_scalar(rich_clusters_query)))
    options["cancer_clusters"] = user_clusters
    options["clusters_of"] = project.query_scalar("SELECT model_version FROM models")
    project.run_successfully()
    assert project.query_scalar(rule_query) == "user"
    assert project.query_scalar(rich_clusters_query) == user_clusters

    # Another seed renumbers the clusters, but the same tiles stay selected.
    project.config["seed"] = 5
    project.run_successfully()
    cellularity_query = "SELECT avg(nuclei_per_mm2) FROM tile_clusters WHERE is_cancer_rich = ?"
    assert project.query_scalar(cellularity_query, True) < project.query_scalar(
        cellularity_query, False
    )

    del options["cancer_clusters"]
    del options["clusters_of"]
    (project.root / "regions").mkdir()
    whole_slide = {
        "type": "Polygon",
        "coordinates": [[[0, 0], [500, 0], [500, 500], [0, 500], [0, 0]]],
    }
    for patient_id, row in project.tables["train"].items():
        region_name = "Tumor" if row["kind"] == "b" else "Normal"
        annotation = {"geometry": whole_slide, "properties": {"name": region_name}}
        (project.root / "regions" / f"{patient_id}.json").write_text(json.dumps(annotation))
    project.config["cohorts"]["train"]["annotations"] = "regions"
    project.run_successfully()
    assert (
        project.query_scalar("SELECT count(cancer_share) FROM tile_clusters WHERE fold IS NULL")
        == 4
    )
    follows_threshold = project.query_scalar("""
        SELECT bool_and(is_cancer_rich = (cancer_share > 0.8)) FROM tile_clusters
        WHERE chosen_by = 'annotations'
    """)
    assert follows_threshold is not False


@pytest.mark.slow
def test_multiscale_svm_on_real_patients(tmp_path):
    cohort = {
        "features": unpack_features("TCGA-BRCA", tmp_path / "features"),
        "clinical": str(require_data_file(BRCA_CLINICAL_FILE)),
        "expression": str(require_data_file("tables/pam50/TCGA-BRCA.pam50_genes.log2fpkm.tsv")),
        "pam50": {"centroids": str(require_data_file("tables/pam50/pam50_robust_centroids.csv"))},
    }
    project = ProjectBuilder(tmp_path, cohorts={"train": cohort})
    project.add_study("pam50", **PAM50_STUDY, method="multiscale_svm")
    project.config["survival"] = {
        "os": {
            "cohort": "train",
            "time": "OS_MONTHS",
            "event": "OS_STATUS",
            "by": "pam50.heterogeneity",
        }
    }
    project.run_successfully()
    basal_auc_query = """
        SELECT variant, value FROM metrics
        WHERE metric = 'auc' AND class = 'BRCA_Basal' AND level = 'patient' AND fold IS NULL
    """
    basal_auc_by_variant = dict(project.query_rows(basal_auc_query))
    print("\nBasal AUC:", basal_auc_by_variant)
    for query in (
        "SELECT variant, level, metric, round(value, 3) FROM metrics "
        "WHERE metric IN ('accuracy', 'auc') AND class IS NULL AND fold IS NULL",
        "SELECT is_low_confidence, count(*), avg((label = predicted)::INT) "
        "FROM label_confidence GROUP BY 1",
        "SELECT group_name, n, events, p FROM survival_groups JOIN logrank_tests USING (analysis)",
        "SELECT gene, group_a, group_b, n_a, n_b, p FROM expression_tests",
    ):
        print(*project.query_rows(query), sep="\n")
    assert basal_auc_by_variant[None] >= 0.85
    assert project.query_scalar(
        "SELECT bool_and(confidence = list_max(scores)) FROM slide_predictions "
        "WHERE variant IS NULL"
    )
    # The paper flags 13% of its labels as low-confidence.
    assert (
        0.07
        < project.query_scalar("SELECT avg(is_low_confidence::INT) FROM label_confidence")
        < 0.16
    )
    max_p = project.query_scalar(
        "SELECT max(p) FROM expression_tests WHERE group_a = 'BRCA_Basal' AND group_b = 'BRCA_LumA'"
    )
    assert max_p < 1e-10
    assert project.query_scalar("SELECT count(DISTINCT group_name) FROM survival_curves") >= 3


def test_expression_flags_labels_and_is_compared_between_groups(project):
    genes = ["ESR1", "PGR", "A", "B"]
    centroids = pl.DataFrame({"gene": genes, "a": [1.0, 1, -1, -0.5], "b": [-1.0, -1, 1, 0.5]})
    centroids.write_csv(project.root / "centroids.csv")
    rng = np.random.default_rng(0)
    discordant_id = "0000"
    expression = {"gene": genes}
    for patient_id, row in project.tables["train"].items():
        sign = 1 if row["kind"] == "a" else -1
        if patient_id == discordant_id:
            sign = -sign
        expression[patient_id] = 5 + sign * np.array([2, 2, -2, -1]) + rng.normal(0, 0.3, 4)
    pl.DataFrame(expression).write_csv(project.root / "rna.csv")
    project.config["cohorts"]["train"] |= {
        "expression": "rna.csv",
        "pam50": {"centroids": "centroids.csv"},
    }
    project.add_study(
        "kind", method="multiscale_svm", apply=["new"], options={"clusters": 2, "pair": ["b", "a"]}
    )
    project.add_study("called", target="pam50_call")
    project.config["survival"] = {
        "os": {"cohort": "train", "time": "months", "event": "died", "by": "kind.heterogeneity"}
    }
    project.run_successfully()

    flagged_rows = project.query_rows(
        "SELECT patient_id FROM label_confidence WHERE is_low_confidence"
    )
    assert flagged_rows == [(discordant_id,)]
    max_p = project.query_scalar(
        "SELECT max(p) FROM expression_tests WHERE group_a = 'b' AND group_b = 'a'"
    )
    assert max_p < 0.01
    paired_test_count = project.query_scalar(
        "SELECT count(p) FROM expression_tests WHERE study = 'called' AND test = 'signed_rank'"
    )
    assert paired_test_count == 2
    # Each class is tested among its own patients, for whom both probabilities are high.
    assert project.query_rows(
        "SELECT sum(n_a), min(median_b) > 0.9, min(median_a) > 0.5 FROM expression_tests "
        "WHERE study = 'called' AND test = 'signed_rank'"
    ) == [(len(project.tables["train"]), True, True)]
    assert project.query_rows("SELECT variant, classes FROM models WHERE study = 'kind'") == [
        (None, ["a", "b"]),
        ("linear", ["b", "non-b"]),
        ("linear_balanced", ["b", "non-b"]),
    ]
    min_auc = project.query_scalar("""
        SELECT min(value) FROM metrics
        WHERE study = 'kind' AND metric = 'auc' AND level = 'patient' AND fold IS NULL
    """)
    assert min_auc > 0.9
    assert project.query_scalar("""
        SELECT bool_and((score >= threshold) = (predicted = class))
        FROM patient_predictions JOIN patient_scores USING (study, cohort, patient_id, target)
        WHERE patient_predictions.variant IS NULL AND patient_scores.variant IS NULL
    """)
    assert {"a", "b"} <= {
        name for (name,) in project.query_rows("SELECT group_name FROM survival_groups")
    }
