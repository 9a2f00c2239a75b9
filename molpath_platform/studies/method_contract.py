"""The checks of `check_method` that fit a method on simulated patients, without a project."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from molpath_platform.config.studies import Study, TargetKind
from molpath_platform.methods.base import Method, Patient
from molpath_platform.methods.testing import (
    FEATURE_COUNT,
    check_fit_result,
    predict_patient,
    require_condition,
    simulate_patient,
)
from molpath_platform.stats.pairs import count_survival_pairs
from molpath_platform.stats.roc import compute_auc
from molpath_platform.studies.examples import Example
from molpath_platform.studies.fitted_model import FittedModel, calibrate_model
from molpath_platform.studies.roles import FINAL
from molpath_platform.studies.splits import SplitPlan, build_split_plan

_FOLD_COUNT = 3
_MIN_SIGNAL_SCORE = 0.95
_CHANCE_AUC_RANGE = (0.36, 0.64)
_MAX_MEAN_ERROR = 15
_MIN_C_INDEX = 0.75


@dataclass(frozen=True)
class MethodContract:
    """Check a method with an instance of its `Options`. A failed check raises ContractError."""

    method: Method
    options: Any

    @property
    def main_kind(self) -> TargetKind:
        """Return the kind of target that the general checks use."""
        return "classes" if "classes" in self.method.targets else self.method.targets[0]

    def list_checks(self) -> list[Callable[[], None]]:
        """Return the checks that apply to the method's kinds of target."""
        checks_by_kind: dict[TargetKind, list[Callable[[], None]]] = {
            "classes": [self.check_class_signal, self.check_chance_auc, self.check_missing_class],
            "number": [self.check_numeric_signal],
            "survival": [self.check_survival_signal],
            "none": [self.check_cluster_signal, self.check_single_cluster],
        }
        checks = [self.check_determinism, self.check_order_invariance]
        if self.main_kind != "none":
            checks.append(self.check_held_out_label)
        return checks + [check for kind in self.method.targets for check in checks_by_kind[kind]]

    def check_determinism(self) -> None:
        """Check that two fits are equal, and that a stored model predicts the same."""
        first = self._fit_model(self._plan_splits(self._simulate_main_cohort()))
        second = self._fit_model(self._plan_splits(self._simulate_main_cohort()))
        require_condition(
            first.to_bytes() == second.to_bytes(),
            "Two fits on the same data differ. Seed all random draws with `training.seed`.",
        )
        patient = simulate_patient(self.method, self.options, 999, 0, slide_count=2)
        restored = FittedModel.from_bytes(first.to_bytes())
        require_condition(
            np.array_equal(
                self._predict_patient(restored, patient), self._predict_patient(first, patient)
            ),
            "A stored model predicts differently. `predict` must be deterministic and finite.",
        )

    def check_order_invariance(self) -> None:
        """Check that the order of the patients and of the classes does not affect a fit."""
        classes = ["a", "b", "c"] if self.main_kind in ("classes", "none") else []
        forward = self._fit_model(self._plan_splits(self._simulate_main_cohort(), classes=classes))
        backward = self._fit_model(
            self._plan_splits(self._simulate_main_cohort()[::-1], classes=classes[::-1])
        )
        require_condition(
            forward.to_bytes() == backward.to_bytes(),
            "The fit depends on the order of the patients or of the classes.",
        )

    def check_held_out_label(self) -> None:
        """Check that a held-out patient's label does not affect the model of their fold."""
        examples = self._simulate_main_cohort()
        first, second = examples[:2]
        relabelled = replace(first, label=second.label, time=second.time, event=second.event)
        before = self._fit_model(self._plan_splits(examples, folds="given"), "0")
        after = self._fit_model(self._plan_splits([relabelled, *examples[1:]], folds="given"), "0")
        require_condition(
            before.to_bytes() == after.to_bytes(),
            "A held-out patient's label changed the fit. `fit` must keep no state between calls.",
        )

    def check_class_signal(self) -> None:
        """Check that three planted classes are learned."""
        labels, scores = self._predict_out_of_fold(self._plan_splits(self._simulate_classes()))
        require_condition(
            np.allclose(scores.sum(axis=1), 1, 1e-7, 0), "The probabilities do not sum to 1."
        )
        auc = min(compute_auc(labels == index, scores[:, index]) for index in range(3))
        require_condition(
            auc > _MIN_SIGNAL_SCORE,
            f"The lowest AUC of three planted classes is {auc:.2f}, not over {_MIN_SIGNAL_SCORE}.",
        )

    def check_chance_auc(self) -> None:
        """Check that the AUC is near 0.5 without a signal, also with several slides a patient."""
        low, high = _CHANCE_AUC_RANGE
        for slide_count in (1, 4):
            examples = self._simulate_classes(150, signal=0, classes="ab", slide_count=slide_count)
            labels, scores = self._predict_out_of_fold(self._plan_splits(examples))
            auc = compute_auc(labels == 1, scores[:, 1])
            require_condition(
                low < auc < high,
                f"The AUC on noise with {slide_count} slide(s) a patient is {auc:.2f}, not between "
                f"{low} and {high}.",
            )

    def check_missing_class(self) -> None:
        """Check the predictions of a fold whose training patients lack a class."""
        examples = [
            replace(example, given_fold="0") if example.label == "c" else example
            for example in self._simulate_classes()
        ]
        model = self._fit_model(self._plan_splits(examples, folds="given"), "0")
        scores = self._predict_patient(model, examples[0].patient)
        require_condition(
            np.isfinite(scores).all() and scores.argmax() == 0,
            f"Without class 2 in training, a patient of class 0 has the probabilities {scores}.",
        )

    def check_numeric_signal(self) -> None:
        """Check that a planted number, with mean 1000 and standard deviation 50, is learned."""
        plan = self._plan_splits(self._simulate_continuous("number"), "number")
        values, scores = self._predict_out_of_fold(plan)
        error = np.abs(scores[:, 0] - values).mean()
        require_condition(
            error < _MAX_MEAN_ERROR,
            f"The mean error on a planted number is {error:.1f}, not under {_MAX_MEAN_ERROR}.",
        )

    def check_survival_signal(self) -> None:
        """Check that a planted hazard is learned."""
        plan = self._plan_splits(self._simulate_continuous("survival"), "survival")
        times, scores = self._predict_out_of_fold(plan)
        pairs = count_survival_pairs(
            times, plan.target.events, scores[:, 0], np.zeros(len(times), np.intp)
        )
        c_index = pairs.concordant.sum() / (2 * pairs.as_higher.sum())
        require_condition(
            c_index > _MIN_C_INDEX,
            f"The C-index on a planted hazard is {c_index:.2f}, not over {_MIN_C_INDEX}.",
        )

    def check_cluster_signal(self) -> None:
        """Check that three planted clusters are found."""
        from sklearn.metrics import adjusted_rand_score

        plan = self._plan_splits(self._simulate_classes(signal=2), "none")
        model = self._fit_model(plan)
        clusters = [
            self._predict_patient(model, example.patient).argmax() for example in plan.examples
        ]
        score = adjusted_rand_score([example.label for example in plan.examples], clusters)
        require_condition(
            score > _MIN_SIGNAL_SCORE,
            f"The adjusted Rand index on three planted clusters is {score:.2f}, not over "
            f"{_MIN_SIGNAL_SCORE}.",
        )

    def check_single_cluster(self) -> None:
        """Check that noise gives one cluster, also with several slides a patient."""
        for slide_count in (1, 4):
            examples = self._simulate_classes(100, signal=0, slide_count=slide_count)
            cluster_count = len(self._fit_model(self._plan_splits(examples, "none")).classes)
            require_condition(cluster_count == 1, f"Noise gives {cluster_count} clusters, not 1.")

    def _simulate_main_cohort(self) -> list[Example]:
        if self.main_kind in ("classes", "none"):
            return self._simulate_classes()
        return self._simulate_continuous(self.main_kind)

    def _simulate_classes(
        self, patient_count: int = 45, signal: float = 1, classes: str = "abc", slide_count: int = 1
    ) -> list[Example]:
        examples = []
        for index in range(patient_count):
            class_index = index % len(classes)
            shift = 2 * signal * np.eye(FEATURE_COUNT)[class_index]
            patient = simulate_patient(self.method, self.options, index, shift, slide_count)
            examples.append(
                Example(patient, "c", classes[class_index], given_fold=_get_fold(index))
            )
        return examples

    def _simulate_continuous(self, kind: TargetKind) -> list[Example]:
        rng = np.random.default_rng(0)
        latent_values = rng.normal(size=90)
        times = rng.exponential(np.exp(-2 * latent_values))
        examples = []
        for index, latent_value in enumerate(latent_values):
            patient = simulate_patient(self.method, self.options, index, latent_value)
            example = Example(patient, "c", given_fold=_get_fold(index))
            if kind == "number":
                examples.append(replace(example, label=str(1000 + 50 * latent_value)))
            else:
                examples.append(replace(example, time=times[index], event=bool(index % 4)))
        return examples

    def _plan_splits(
        self, examples: list[Example], kind: TargetKind | None = None, **study_keys: object
    ) -> SplitPlan:
        study = Study.model_validate({"train": "c", "folds": _FOLD_COUNT} | study_keys)
        return build_split_plan(examples, kind or self.main_kind, study, 0)

    def _fit_model(self, plan: SplitPlan, model_key: str = FINAL) -> FittedModel:
        training = plan.build_training_data(model_key)
        result = self.method.fit(training, self.options)
        check_fit_result(self.method, result, len(training.patients), training.target.n_outputs)
        return calibrate_model(result, training, coverage=0.9)

    def _predict_patient(self, model: FittedModel, patient: Patient) -> np.ndarray:
        output_count = len(model.classes) or 1
        prediction = predict_patient(self.method, self.options, model.method, patient, output_count)
        return model.calibrate_outputs(prediction.patient)

    def _predict_out_of_fold(self, plan: SplitPlan) -> tuple[np.ndarray, np.ndarray]:
        """Return the target values, and the scores with shape (patients, outputs)."""
        models = {str(fold): self._fit_model(plan, str(fold)) for fold in range(_FOLD_COUNT)}
        scores = [
            self._predict_patient(models[role], example.patient)
            for example, role in zip(plan.examples, plan.roles, strict=True)
        ]
        return plan.target.values, np.array(scores)


def _get_fold(patient_index: int) -> str:
    return str(patient_index // 3 % _FOLD_COUNT)
