"""Methods as a study fits them: the linear solver, attention, and a custom method."""

from typing import ClassVar

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from molpath_platform.config.fields import StrictModel
from molpath_platform.config.studies import Study
from molpath_platform.methods.base import (
    MODEL_COLUMNS,
    Bag,
    EncodedTiles,
    FitResult,
    Patient,
    Target,
)
from molpath_platform.methods.common.linear import fit_ridge_path
from molpath_platform.methods.linear_probe import LinearProbe
from molpath_platform.methods.registry import METHODS
from molpath_platform.slides.features import Features
from molpath_platform.stats.roc import compute_auc
from molpath_platform.studies.examples import Example
from molpath_platform.studies.fitted_model import fit_calibrated_model
from molpath_platform.studies.roles import FINAL
from molpath_platform.studies.splits import build_split_plan
from molpath_platform.warehouse.schema import Table


@pytest.mark.parametrize("feature_count", [5, 80])
def test_linear_solver_matches_scikit_learn(feature_count):
    rng = np.random.default_rng(0)
    features = rng.normal(3, 2, (50, feature_count))
    labels = np.arange(50) % 3
    values = rng.normal(9, 4, 50)
    events = np.zeros(50, bool)
    penalties = np.array([0.1])
    standardised = StandardScaler().fit_transform(features)
    (classifier,) = fit_ridge_path(
        features, Target("classes", labels, events, ("a", "b", "c")), penalties
    )
    reference = LogisticRegression(alpha=5, tol=1e-9).fit(standardised, labels)
    np.testing.assert_allclose(
        softmax(classifier(features), axis=1), reference.predict_proba(standardised), atol=1e-3
    )
    (regressor,) = fit_ridge_path(features, Target("number", values, events), penalties)
    expected = Ridge(5).fit(standardised, values).predict(standardised)
    np.testing.assert_allclose(regressor(features)[:, 0], expected, atol=1e-3)


def build_sparse_signal_example(index):
    """Build a patient with 60 tiles. For an odd `index`, the first two tiles show class b."""
    rng = np.random.default_rng(index)
    tiles = (rng.normal(size=(60, 8)) + rng.normal(size=8) * 0.4).astype(np.float32)
    tiles[:2, 0] += 5 * (index % 2)
    bag = Bag("s", str(index), 60, tiles.mean(0), lambda: Features(tiles))
    return Example(Patient(str(index), [bag]), "c", "ab"[index % 2])


def test_attention_outperforms_mean_pooling_on_a_sparse_signal():
    examples = [build_sparse_signal_example(index) for index in range(80)]
    split_plan = build_split_plan(examples, "classes", Study(train="c"), 0)
    training_data = split_plan.build_training_data(FINAL)
    test_patients = [build_sparse_signal_example(index).patient for index in range(100, 200)]
    is_case = np.arange(100) % 2 == 1
    aucs = {}
    predictions = {}
    for name in ("linear_probe", "attention_mil"):
        method = METHODS[name]
        model, _ = fit_calibrated_model(method, method.Options(), training_data, 0.9)
        predictions[name] = [
            method.predict(
                model.method,
                patient,
                [EncodedTiles(patient.slides[0].load_features().values)],
                method.Options(),
            )
            for patient in test_patients
        ]
        scores = [
            model.calibrate_outputs(prediction.patient)[1] for prediction in predictions[name]
        ]
        aucs[name] = compute_auc(is_case, np.array(scores))
    assert aucs["attention_mil"] > 0.9
    assert aucs["linear_probe"] < 0.75
    case_predictions = predictions["attention_mil"][1::2]
    assert np.mean([prediction.attention[:2].sum() for prediction in case_predictions]) > 0.3


class MedianSplit(LinearProbe):
    """An unsupervised method that splits patients at the median of the first feature."""

    targets = ("none",)
    tables: ClassVar = {
        "split_points": Table(
            "A test table.", MODEL_COLUMNS + "\nfold INTEGER .\ncutpoint DOUBLE ."
        )
    }

    class Options(StrictModel):
        penalty: None = None

    def fit(self, training, options):
        median = np.median([patient.mean[0] for patient in training.patients])
        arrays = {"weights": np.outer(np.eye(8)[0], [1.0, -1]), "bias": np.array([-median, median])}
        tables = {"split_points": pl.DataFrame({"cutpoint": [median]})}
        return FitResult(arrays, classes=("high", "low"), tables=tables)


def test_method_without_target_writes_its_custom_table(project, monkeypatch):
    monkeypatch.setitem(METHODS, "median_split", MedianSplit())
    project.config["studies"]["kind"] |= {"method": "median_split", "target": "none"}
    project.run_successfully()
    group_sizes = project.query_rows(
        "SELECT split, count(*) FROM patient_predictions WHERE cohort = 'train' "
        "GROUP BY split, predicted"
    )
    assert group_sizes == [("discovery", 15)] * 2
    study = project.query_scalar(
        "SELECT study FROM split_points JOIN models USING (study, model_version)"
    )
    assert study == "kind"
