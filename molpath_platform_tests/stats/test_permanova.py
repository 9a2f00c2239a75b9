"""PERMANOVA against R's vegan."""

import numpy as np
import pytest

from molpath_platform.stats.permanova import run_permanova
from molpath_platform_tests.stats.r_reference import (
    approx_permutation_p,
    approx_reference,
    load_case,
    read_reference_table,
)


@pytest.mark.parametrize("name", ["pam50", "age", "small"])
def test_permanova_matches_r(name):
    frame, parameters, expected = load_case(f"permanova_brca_{name}")
    markers = read_reference_table("inputs/brca_markers.csv")
    sample_groups = dict(markers.select("sample", parameters["group"]).iter_rows())
    samples = [sample for sample in frame.columns[1:] if sample_groups.get(sample)]
    groups = np.array([sample_groups[sample] for sample in samples])
    result = run_permanova(frame[samples].to_numpy().T, groups)
    assert (result.f, result.r2) == approx_reference((expected["F"], expected["R2"]))
    assert result.p == approx_permutation_p(expected["p_random"], 999)
