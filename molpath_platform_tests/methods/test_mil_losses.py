"""The torch losses of the MIL trainer, against the NumPy losses of the linear models."""

import numpy as np
import pytest
import torch

from molpath_platform.methods.base import Target
from molpath_platform.methods.common.linear import build_loss_function
from molpath_platform.methods.mil.losses import compute_loss

PATIENT_COUNT = 40


def build_targets():
    rng = np.random.default_rng(0)
    events = rng.random(PATIENT_COUNT) < 0.6
    times = rng.exponential(size=PATIENT_COUNT)
    all_events = np.ones(PATIENT_COUNT, bool)
    return {
        "classes": Target("classes", rng.integers(3, size=PATIENT_COUNT), events, ("a", "b", "c")),
        "number": Target("number", rng.normal(size=PATIENT_COUNT), events),
        "distinct_times": Target("survival", times, events),
        "tied_times": Target("survival", np.ceil(3 * times), events),
        "all_tied": Target("survival", np.ones(PATIENT_COUNT), all_events),
        "tied_only_in_float32": Target("survival", 1e9 + times, events),
        "no_events": Target("survival", times, ~all_events),
    }


TARGETS = build_targets()


@pytest.mark.parametrize("output_std", [1, 40])
@pytest.mark.parametrize("target_name", TARGETS)
def test_loss_and_gradient_match_numpy(target_name, output_std):
    target = TARGETS[target_name]
    values = np.random.default_rng(1).normal(0, output_std, (PATIENT_COUNT, target.n_outputs))
    expected_loss, expected_gradient = build_loss_function(target)(values)
    outputs = torch.tensor(values, dtype=torch.float32, requires_grad=True)
    loss = compute_loss(outputs, target)
    loss.backward()
    assert loss.item() == pytest.approx(expected_loss, rel=1e-5)
    np.testing.assert_allclose(outputs.grad, expected_gradient, rtol=1e-4, atol=1e-5)
