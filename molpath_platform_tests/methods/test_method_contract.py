"""The checks of `check_method`, on every built-in method and on methods that violate them."""

from dataclasses import replace

import numpy as np
import pytest

from molpath_platform.api.method_check import check_method, check_project
from molpath_platform.methods.checks import check_declarations
from molpath_platform.methods.linear_probe import LinearProbe
from molpath_platform.methods.registry import METHODS, is_builtin_method
from molpath_platform.methods.testing import ContractError
from molpath_platform.studies.method_contract import MethodContract

SMALL_CNN_OPTIONS = {
    "architecture": "small_cnn",
    "pretrained": False,
    "input_px": 16,
    "batch_size": 32,
    "epochs": 4,
}
FAST_OPTIONS = {
    "attention_mil": {"epochs": 3, "hidden": 8},
    "transformer_mil": {"epochs": 3, "hidden": 8, "layers": 1},
    "transfer_cnn": SMALL_CNN_OPTIONS | {"learning_rate": 1e-3},
    "gated_cnn": SMALL_CNN_OPTIONS,
    "multiscale_svm": {"clusters": 3},
    "morphometric_subtypes": {"biomarkers": 32, "sparsity": 4, "pool_size": 40, "resamples": 50},
    "response_cascade": SMALL_CNN_OPTIONS
    | {"learning_rate": 0.03, "min_nuclei": 10, "trees": 10, "max_regions": 1, "subtype": "s"}
    | {"region_px": 256, "region_mpp": 0.5},
}
CONTRACTS = {
    name: MethodContract(method, method.Options(**FAST_OPTIONS.get(name, {})))
    for name, method in METHODS.items()
    if is_builtin_method(name)
}


def is_slow_check(method_name, check):
    """Return whether `check` trains a tile network on 150 patients."""
    return check.__name__ == "check_chance_auc" and "pixels" in METHODS[method_name].inputs


@pytest.mark.parametrize("method_name", CONTRACTS)
def test_declarations_are_valid(method_name):
    assert list(check_declarations(METHODS[method_name])) == []


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            check,
            id=f"{name}-{check.__name__}",
            marks=[pytest.mark.slow] if is_slow_check(name, check) else [],
        )
        for name, contract in CONTRACTS.items()
        for check in contract.list_checks()
    ],
)
def test_method_passes_check(check):
    check()


@pytest.mark.parametrize(
    "method_name",
    [
        name if name == "linear_probe" else pytest.param(name, marks=pytest.mark.slow)
        for name in CONTRACTS
    ],
)
def test_method_runs_in_a_project(method_name):
    method_names = set(METHODS)
    check_project(CONTRACTS[method_name])
    assert set(METHODS) == method_names


class UnseededProbe(LinearProbe):
    def fit(self, training, options):
        result = super().fit(training, options)
        return replace(result, arrays=result.arrays | {"noise": np.random.default_rng().random(1)})


class TransposedProbe(LinearProbe):
    def predict(self, arrays, patient, tiles, options):
        prediction = super().predict(arrays, patient, tiles, options)
        return replace(prediction, slides=prediction.slides.T)


class InvertedProbe(LinearProbe):
    def predict(self, arrays, patient, tiles, options):
        prediction = super().predict(arrays, patient, tiles, options)
        return replace(prediction, patient=-prediction.patient)


class UndeclaredTableProbe(LinearProbe):
    def predict(self, arrays, patient, tiles, options):
        return replace(super().predict(arrays, patient, tiles, options), rows={"notes": []})


class RaisingProbe(LinearProbe):
    def fit(self, training, options):
        raise KeyError("weights")


class MisdeclaredProbe(LinearProbe):
    inputs = ("pixels",)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (UnseededProbe, "UnseededProbe failed check_determinism: Two fits"),
        (TransposedProbe, r"Prediction.slides must have shape \(2, 3\), not \(3, 2\)"),
        (InvertedProbe(), "check_class_signal: The lowest AUC"),
        (UndeclaredTableProbe, "'notes' is not declared in `patient_tables`"),
        (RaisingProbe, "check_determinism: KeyError: 'weights'"),
        (MisdeclaredProbe, "needs the option `input_px`"),
        (dict, "must be a Method"),
    ],
)
def test_check_method_names_the_violation(method, message):
    with pytest.raises(ContractError, match=message):
        check_method(method)
