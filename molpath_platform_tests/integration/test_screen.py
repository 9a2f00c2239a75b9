"""A study whose target is `top_mutated`."""

import pytest

from molpath_platform import load_model, open_project
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

GENES_QUERY = "SELECT target, n_mutant, n_sequenced FROM screen_genes WHERE study = ? ORDER BY rank"


def write_mutations(project, cohort, **seeds_by_gene):
    lines = ["Hugo_Symbol\tTumor_Sample_Barcode\tVariant_Classification"]
    for gene, seeds in seeds_by_gene.items():
        lines += (f"{gene}\t{seed:04}\tMissense_Mutation" for seed in seeds)
    (project.root / f"{cohort}.maf").write_text("\n".join(lines) + "\n")
    project.config["cohorts"][cohort]["mutations"] = f"{cohort}.maf"


def write_training_mutations(project, **overrides):
    seeds_by_gene = {
        "TTN": range(36),
        "TP53": range(1, 36, 2),
        # The name of a clinical column.
        "AGE": range(12),
        # Several variants in few patients.
        "KRAS": [*range(10)] * 3,
        # Mostly in patients without a slide, or outside the study's `where`.
        "APC": [*range(28, 36), *range(500, 540)],
    }
    write_mutations(project, "train", **seeds_by_gene | overrides)


def build_screen(root):
    project = ProjectBuilder(root).add_cohort("train", 36).add_cohort("new", 8, first_seed=100)
    write_training_mutations(project)
    write_mutations(project, "new", TP53=range(101, 108, 2), APC=range(100, 108))
    target = {"top_mutated": 2, "exclude": ["ttn"]}
    return project.add_study("genes", target=target, apply=["new"], where="patient_id < '0030'")


def test_genes_are_ranked_on_included_training_patients(tmp_path):
    project = build_screen(tmp_path)
    project.run_successfully(studies=["genes"])
    assert project.query_rows(GENES_QUERY, "genes") == [("TP53", 15, 30), ("AGE", 12, 30)]
    (_, first_p, first_q), (_, second_p, second_q) = project.query_rows(
        "SELECT target, p, q FROM metrics WHERE metric = 'auc' AND level = 'patient' "
        "AND cohort = 'train' AND fold IS NULL AND class IS NULL ORDER BY p"
    )
    assert (first_q, second_q) == pytest.approx((2 * first_p, second_p))
    assert first_q < 0.05


@pytest.mark.slow
def test_screen_is_applied_pinned_exported_and_reranked(tmp_path):
    project = build_screen(tmp_path / "project")
    study = project.config["studies"]["genes"]
    study["where"] = "patient_id NOT BETWEEN '0030' AND '0035'"
    project.run_successfully()
    query = "SELECT target, patient_id, label, confidence FROM patient_predictions "
    query += "WHERE study = ? AND cohort = 'new' ORDER BY ALL"
    expected_rows = project.query_rows(query, "genes")
    assert len(expected_rows) == 16
    assert {row[2] for row in expected_rows if row[0] == "AGE"} == {"wild_type"}
    version = project.query_scalar("SELECT DISTINCT model_version FROM models")
    open_project(project.root).load_model("genes").export(tmp_path / "model")
    rows = load_model(tmp_path / "model").predict(project.root / "new" / "0101.h5").rows
    assert [row.target for row in rows] == ["TP53", "AGE"]

    write_training_mutations(project, KRAS=range(14))
    project.run_successfully()
    assert [row[0] for row in project.query_rows(GENES_QUERY, "genes")] == ["TP53", "KRAS"]
    clean = project.copy_inputs(tmp_path / "clean")
    clean.run_successfully()
    assert project.snapshot_tables() == clean.snapshot_tables()

    study["model"] = version
    project.config["studies"]["theirs"] = {"model": str(tmp_path / "model"), "apply": ["new"]}
    project.add_study("test", target={"top_mutated": 1, "exclude": "TTN"}, held_out="age > 75")
    project.add_study("broken", target={"top_mutated": 1}, where="no_such_column = 1")
    (message,) = project.run().errors.values()
    assert "no_such_column" in message
    assert project.query_rows(query, "genes") == expected_rows
    assert project.query_rows(query, "theirs")[8:] == expected_rows[8:]
    training_count = sum(row["age"] <= 75 for row in project.tables["train"].values())
    assert project.query_rows(GENES_QUERY, "test")[0][2] == training_count
