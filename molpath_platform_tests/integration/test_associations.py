"""Association analyses: differential expression, enrichment and group tests."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

from molpath_platform.analyses.gene_annotation import PatientExpression, run_differential_analysis
from molpath_platform.analyses.group_tests import Measure, build_contrasts, run_group_tests
from molpath_platform.analyses.out_of_fold import TrainingLabels
from molpath_platform.config.analyses import Association
from molpath_platform.demo import molecular_data
from molpath_platform.stats import differential
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.methods.helpers import add_subtyped_patients


def test_associations_recover_planted_effects(tmp_path, monkeypatch):
    project = ProjectBuilder(tmp_path, gene_sets="sets.gmt")
    add_subtyped_patients(project, "c", range(60))
    patient_rows = list(project.tables["c"].values())
    for file_name, text in molecular_data.simulate_molecular_files(
        patient_rows, np.random.default_rng(0)
    ).items():
        (tmp_path / file_name).write_text(text)
    project.config["cohorts"]["c"] |= {"counts": "counts.tsv", "mutations": "mutations.maf"}
    settings = {"cohort": "c", "by": "planted", "reference": {"planted": "Regular"}}
    project.tables["c"]["unsequenced"] = patient_rows[0] | {"patient_id": "unsequenced"}
    project.config["associations"] = {
        "edger": settings | {"columns": ["purity", "metastasis", "age"]},
        "ranks": settings | {"test": "wilcoxon", "within": "triple_negative"},
    }
    project.run_successfully()

    significant_query = """
        SELECT gene, log2_fold_change FROM differential_expression
        WHERE is_significant AND analysis = ?
    """
    for analysis in ("edger", "ranks", "ranks[triple_negative=no]"):
        fold_changes = dict(project.query_rows(significant_query, analysis))
        planted = [change for gene, change in fold_changes.items() if gene.startswith("PLANTED")]
        assert len(planted) == 20
        assert np.mean(planted) == pytest.approx(np.log2(3), abs=0.15)
        assert sum(gene.startswith("SIM") for gene in fold_changes) <= 4
    top_gene_set = project.query_scalar(
        "SELECT arg_min(gene_set, q) FROM enrichment WHERE direction = 'up'"
    )
    assert top_gene_set == "PLANTED_PROGRAMME"
    q_values = dict(
        project.query_rows("SELECT measure, q FROM group_tests WHERE analysis = 'edger'")
    )
    for measure in ("purity", "metastasis", "mutation_burden", "t_cell"):
        assert q_values[measure] < 0.01
    assert q_values["age"] > 0.01
    assert project.query_rows(
        "SELECT column_name, patient_id, cause FROM analysis_exclusions WHERE analysis = 'edger' "
        "ORDER BY ALL"
    ) == [("counts", "unsequenced", "no_sample"), ("mutations", "unsequenced", "no_sample")]
    variant_count = len((tmp_path / "mutations.maf").read_text().splitlines()) - 1
    assert project.query_scalar("SELECT sum(n_variants) FROM mutations") == variant_count

    monkeypatch.setattr(differential, "has_edger", lambda: False)
    project.config["associations"]["edger"]["fdr"] = 0.01
    assert 'pip install ".[edger]"' in project.run().errors["associations/edger"]


def test_out_of_fold_groups_widen_only_the_tests_of_what_resembles_the_label():
    rng = np.random.default_rng(0)
    labels = rng.choice(["a", "b"], 200)
    groups = np.where(rng.random(200) < 0.7, labels, "b").astype(object)
    training_labels = TrainingLabels.from_predictions(
        pl.DataFrame({"label": labels, "split": "cv"})
    )
    analysis = Association(cohort="c", by="study")
    contrasts = build_contrasts(groups, analysis)
    values = rng.normal(size=(2, 200)) + np.outer([100, 0], labels == "b")
    has_sample = np.arange(200) >= 10
    genes = PatientExpression(["related", "unrelated"], values[:, has_sample], has_sample, False)
    z_values = []
    for group_labels in (None, training_labels):
        tables = run_differential_analysis(genes, contrasts, {}, analysis, group_labels)
        z_values.append(norm.isf([row["p"] / 2 for row in tables["differential_expression"]]))
    assert (z_values[0] / z_values[1]) ** 2 == pytest.approx([2, 1], abs=0.02)

    # The correction is the same if the prediction is the measure, and the label is the group.
    measures = {("column", "study"): Measure(pl.Series(groups.tolist()), training_labels)}
    label_groups = labels.astype(object)
    (row,) = run_group_tests(label_groups, build_contrasts(label_groups, analysis), measures)
    assert row["variance_inflation"] == pytest.approx(2)
    assert row["p"] == pytest.approx(2 * norm.sf((row["statistic"] / 2) ** 0.5))
