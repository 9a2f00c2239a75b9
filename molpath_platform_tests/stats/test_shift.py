"""The test of a cohort against the aggregates of a model's training patients."""

import numpy as np
import pytest

from molpath_platform.stats.shift import compute_shift_test
from molpath_platform_tests.studies.helpers import build_patient, fit_reference_model


def draw_embeddings(rng, count):
    """Draw 64 features with heavy tails and a few dominant directions."""
    factors = rng.normal(size=(count, 3)) @ np.random.default_rng(0).normal(size=(3, 64))
    return (factors + rng.normal(size=(count, 64))) * rng.lognormal(0, 0.3, (count, 1))


def fit_model(embeddings):
    return fit_reference_model([build_patient(str(i), mean) for i, mean in enumerate(embeddings)])


def run_test(model, embeddings):
    return compute_shift_test(model.shift_reference, model.novelty_model, embeddings)


@pytest.mark.parametrize("training_count", [12, 80])
def test_patients_of_the_training_distribution_are_rarely_flagged(training_count):
    rng = np.random.default_rng(training_count)
    flags = []
    for _ in range(80):
        model = fit_model(draw_embeddings(rng, training_count))
        flags.append([run_test(model, draw_embeddings(rng, n)).is_shifted for n in (1, 8, 300)])
    assert np.mean(flags, axis=0).max() <= 0.05


def test_changed_mean_or_spread_is_flagged():
    rng = np.random.default_rng(0)
    model = fit_model(draw_embeddings(rng, 100))
    cohort = draw_embeddings(rng, 50)
    direction = rng.choice([-1, 1], 64)
    near, far = (run_test(model, cohort + size * direction) for size in (0.4, 0.8))
    assert near.is_shifted
    assert far.distance == pytest.approx(2 * near.distance, rel=0.15)
    spread_result = run_test(model, 2 * np.vstack([cohort, -cohort]))
    assert spread_result.is_shifted
    assert spread_result.spread_ratio == pytest.approx(2, rel=0.2)


def test_constant_features_give_a_finite_result():
    model = fit_model(np.ones((12, 4)))
    assert not run_test(model, np.ones((5, 4))).is_shifted
    assert run_test(model, np.zeros((5, 4))).is_shifted


def test_reference_holds_no_array_with_a_row_per_patient():
    model = fit_model(draw_embeddings(np.random.default_rng(0), 37))
    assert {values.shape for values in model.shift_reference.values()} == {(), (64,)}
