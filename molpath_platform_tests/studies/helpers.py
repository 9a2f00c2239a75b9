"""Patients from arrays and from the public features, and their cross-validation in memory."""

from functools import cache

import numpy as np
import polars as pl

from molpath_platform.config.studies import Study
from molpath_platform.methods.base import Bag, FitResult, Patient, Target, TrainingData
from molpath_platform.methods.linear_probe import LinearProbe, LinearProbeOptions
from molpath_platform.studies.examples import Example
from molpath_platform.studies.fitted_model import calibrate_model, fit_calibrated_model
from molpath_platform.studies.splits import build_split_plan
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.real_cohorts import BRCA_CLINICAL_FILE, PAM50_STUDY


def build_patient(patient_id, mean=(0.0,)):
    return Patient(patient_id, [Bag(patient_id, f"digest-{patient_id}", 1, np.array(mean), None)])


@cache
def load_real_patients(name):
    """Return the patients with primary tumour slides in the feature archive `name`, by id."""
    arrays = dict(np.load(require_data_file(f"features/{name}.npz")))
    slide_features = np.split(arrays["features"].astype(np.float32), arrays["offsets"][1:-1])
    bags = {}
    for slide_id, features in zip(arrays["slide_id"].tolist(), slide_features, strict=True):
        if slide_id[13:15] == "01":
            bag = Bag(slide_id, slide_id, len(features), features.mean(axis=0), None)
            bags.setdefault(slide_id[:12], []).append(bag)
    return {patient_id: Patient(patient_id, slides) for patient_id, slides in bags.items()}


def load_stad_examples(gene):
    labels = pl.read_csv(require_data_file("tables/mutations/TCGA-STAD.five_gene_labels.csv"))
    rows = labels.select("patient", pl.col(gene).replace_strict({0: "wild_type", 1: "mutant"}))
    return _build_real_examples("TCGA-STAD", rows)


def load_pam50_examples():
    table = pl.read_csv(
        require_data_file(BRCA_CLINICAL_FILE), separator="\t", skip_rows=4, infer_schema=False
    )
    rows = table.filter(pl.col("SUBTYPE").is_in(PAM50_STUDY["classes"]))
    return _build_real_examples("TCGA-BRCA", rows.select("PATIENT_ID", "SUBTYPE"))


def fit_linear_probe(split_plan, model_key):
    training_data = split_plan.build_training_data(model_key)
    return fit_calibrated_model(LinearProbe(), LinearProbeOptions(), training_data, 0.9)[0]


def fit_reference_model(patients):
    """Return a model with only the novelty model and the shift reference of `patients`."""
    folds = np.arange(len(patients)) % 5
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(5)]
    target = Target("none", folds, folds < 0)
    return calibrate_model(FitResult({}), TrainingData(patients, target, splits, 0), 0.9)


def score_patients(model, patients):
    means = np.array([patient.mean for patient in patients])
    return model.calibrate_outputs(means @ model.method["weights"] + model.method["bias"])


def cross_validate_classes(examples, fold_count, seed):
    """Return each patient's fold, class index, scores, predicted class and prediction set."""
    plan = build_split_plan(examples, "classes", Study(train="c", folds=fold_count), seed)
    folds = np.array(plan.roles).astype(int)
    scores = np.zeros((len(folds), plan.target.n_outputs))
    predicted = np.zeros(len(folds), int)
    sets = np.zeros(scores.shape, bool)
    for fold in range(fold_count):
        model = fit_linear_probe(plan, str(fold))
        indices = np.flatnonzero(folds == fold)
        scores[indices] = score_patients(model, [plan.examples[index].patient for index in indices])
        predicted[indices] = model.select_classes(scores[indices])
        for index in indices:
            sets[index] = model.compute_prediction_set(scores[index], predicted[index])
    return folds, plan.target.values, scores, predicted, sets


def _build_real_examples(name, rows):
    patients = load_real_patients(name)
    return [
        Example(patients[patient_id], "c", label, site=patient_id[5:7])
        for patient_id, label in rows.iter_rows()
        if patient_id in patients
    ]
