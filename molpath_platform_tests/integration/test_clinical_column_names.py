"""A clinical column may have any name, including that of a warehouse column."""

import numpy as np
import pytest

from molpath_platform.warehouse.tables import TABLES

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


@pytest.mark.parametrize("spell", [str.lower, str.upper])
def test_every_warehouse_column_name_is_a_valid_clinical_column(published_project, spell):
    before = published_project.snapshot_tables()
    names = published_project.query_rows(
        "SELECT column_name FROM duckdb_columns() WHERE NOT internal AND table_name != 'patients' "
        "UNION SELECT table_name FROM duckdb_tables()"
    )
    # `patient_id` and `site` have a meaning in a clinical table, and the others are in it already.
    names = sorted({name for (name,) in names} - published_project.tables["a"]["PAT-0000"].keys())
    assert {"status", "slide_id", "mpp", "reason", "cohort"} <= set(names)
    rng = np.random.default_rng(0)
    for cohort, rows in published_project.tables.items():
        for patient_id, row in rows.items():
            # A column is text in one cohort and numeric in the other.
            values = rng.integers(3, size=len(names)).tolist()
            row |= {
                spell(name): f"text {value}" if cohort == "a" else value
                for name, value in zip(names, values, strict=True)
            }
            row[spell("slide_id")] = patient_id
    published_project.run_successfully()
    after = published_project.snapshot_tables()
    for table in before.keys() - {"patients", "clinical_columns", "asset_status"}:
        assert after[table] == before[table], table
    assert published_project.query_scalar("SELECT count(status) FROM patients") == 50
    assert published_project.query_scalar("SELECT DISTINCT status FROM stg_slides") == "ok"
    assert len(TABLES["patients"].columns) + len(names) <= len(after["patients"][0])


@pytest.mark.parametrize(
    "name",
    [
        "label",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("status", "time", "mpp", "target", "fold")
        ),
    ],
)
def test_warehouse_column_name_is_a_valid_target_and_covariate(published_project, name):
    expected_auc = published_project.get_metric("s", cohort="a")
    for cohort in published_project.config["cohorts"].values():
        cohort["rename"] = {"kind": name}
    published_project.config["studies"]["s"] |= {"target": name, "baseline": name}
    published_project.config["survival"] = {
        "os": {"cohort": "a", "time": "months", "event": "died", "by": name, "adjust": "age"}
    }
    published_project.run_successfully()
    assert published_project.get_metric("s", cohort="a") == expected_auc
    assert published_project.query_rows("SELECT group_name, n FROM survival_groups") == [
        ("a", 20),
        ("b", 20),
    ]
