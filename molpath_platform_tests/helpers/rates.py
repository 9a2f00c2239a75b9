"""The targets for simulated error rates, and a check that allows for sampling error."""

from scipy import stats

MAX_FALSE_POSITIVES = 0.07
COVERAGE_RANGE = (0.92, 0.98)


def assert_compatible(rate, run_count, low, high):
    """Assert that the exact 95% interval of an observed `rate` overlaps the target range."""
    interval = stats.binomtest(round(rate * run_count), run_count).proportion_ci()
    assert interval.low <= high and interval.high >= low, f"{rate:.3f} in {run_count} runs"
