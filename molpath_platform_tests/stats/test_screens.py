"""Univariate screens against lifelines and statsmodels, and marker selection."""

import numpy as np
import polars as pl
import pytest

from molpath_platform.stats import screens
from molpath_platform_tests.stats.r_reference import (
    approx_reference,
    get_time_and_event,
    read_reference_table,
)


def test_cox_screen_matches_lifelines_and_is_nan_for_degenerate_markers():
    from lifelines import CoxPHFitter

    frame = read_reference_table("inputs/brca_os.csv")
    frame = frame.drop_nulls(["time", "event", "age", "PGR", "MKI67"])
    time, event = get_time_and_event(frame)
    markers = frame.select("age", "PGR", "MKI67").to_numpy()
    constant_marker = 0 * time
    perfect_marker = -time
    all_markers = np.column_stack([markers, constant_marker, perfect_marker])
    result = screens.run_cox_screen(time, event, all_markers)
    for index, marker in enumerate(markers.T):
        data = pl.DataFrame({"x": marker / marker.std(), "time": time, "event": event})
        reference = CoxPHFitter().fit(data.to_pandas(), "time", "event").summary.iloc[0]
        expected = (reference["exp(coef)"], reference["p"])
        assert (result.ratio[index], result.p[index]) == pytest.approx(expected, rel=2e-3)
    assert np.isnan(result.q).tolist() == [False, False, False, True, True]


def test_logistic_screen_matches_statsmodels():
    from statsmodels.api import Logit, add_constant

    frame = read_reference_table("inputs/brca_markers.csv").drop_nulls("tp53")
    is_case = frame["tp53"].to_numpy() == 1
    markers = frame.select("ESR1", "CDC20", "MYC").to_numpy()
    result = screens.run_logistic_screen(is_case, markers)
    for index, marker in enumerate(markers.T):
        reference = Logit(is_case, add_constant(marker / marker.std())).fit(disp=False)
        expected = (np.exp(reference.params[1]), reference.pvalues[1])
        assert (result.ratio[index], result.p[index]) == approx_reference(expected)


def test_repeated_splits_score_noise_at_chance_and_select_a_true_marker():
    rng = np.random.default_rng(0)
    is_case = np.arange(60) % 2 == 0
    noise_aucs = []
    for _ in range(8):
        noise = rng.normal(size=(60, 256))
        split_metrics, _ = screens.evaluate_repeated_splits(is_case, noise, repeats=10)
        noise_aucs.append(split_metrics["auc"])
    assert 0.42 < np.mean(noise_aucs) < 0.58
    markers = rng.normal(size=(60, 256))
    markers[:, 9] += 3 * is_case
    split_metrics, selection_rates = screens.evaluate_repeated_splits(is_case, markers, repeats=20)
    assert split_metrics["auc"].mean() > 0.9
    assert selection_rates[9] == pytest.approx(1)
