"""PAM50 calls from expression."""

import polars as pl
import pytest

from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


def test_pam50_calls_match_genefu(tmp_path):
    expression_path = require_data_file("reference/inputs/brca_pam50_expr.csv")
    centroid_path = require_data_file("tables/pam50/pam50_robust_centroids.csv")
    expression = pl.read_csv(expression_path)
    old_symbol_centroids = pl.read_csv(centroid_path).select("genefu_symbol", pl.nth(5, 6, 7, 8, 9))
    old_symbol_centroids.write_csv(tmp_path / "old_symbols.csv")
    expression[:, :6].write_csv(tmp_path / "small.csv")
    normal_samples = {name[:13] + "11A": 9 - expression[name] for name in expression.columns[1:200]}
    expression.with_columns(**normal_samples).write_csv(tmp_path / "with_normals.csv")
    settings = {"centroids": str(centroid_path)}
    cohorts = {
        "all": {"expression": str(expression_path), "pam50": settings},
        "old_symbols": {
            "expression": "with_normals.csv",
            "pam50": {"centroids": "old_symbols.csv"},
        },
        "small": {"expression": "small.csv", "pam50": settings | {"scaling_from": "all"}},
    }
    project = ProjectBuilder(tmp_path, cohorts=cohorts)
    project.run_successfully()

    reference = pl.read_csv(require_data_file("reference/expected/pam50_brca.calls.csv"))
    expected = reference.rows_by_key("sample", unique=True)
    actual = project.query_rows(
        "SELECT sample_id, call, probabilities || correlations FROM pam50_calls"
    )
    assert len(actual) == 2 * len(expected) + 5
    for sample_id, call, scores in actual:
        assert [call, *scores] == pytest.approx(list(expected[sample_id]), abs=1e-6)
    basal_count = project.query_scalar(
        "SELECT count(*) FROM patients WHERE cohort = 'all' AND pam50_call = 'Basal'"
    )
    assert basal_count == 95

    del cohorts["small"]["pam50"]["scaling_from"]
    assert "scaling_from" in project.run().errors["pam50_scaling/small"]
