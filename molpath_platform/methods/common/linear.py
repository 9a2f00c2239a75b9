"""Ridge-penalised linear models for classification, regression and survival."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from molpath_platform.methods.base import IndexArray, Target
from molpath_platform.stats.partial_likelihood import RiskSets
from molpath_platform.stats.roc import FloatArray

type LossFunction = Callable[[FloatArray], tuple[float, FloatArray]]
"""Maps outputs of shape (patients, outputs) to the summed loss and its gradient."""

_PENALTIES_PER_FEATURE = np.logspace(-0.5, -5.5, 11)
_BIAS_PENALTY = 1e-5


@dataclass(frozen=True)
class LinearModel:
    """An affine map from (samples, features) to (samples, outputs)."""

    weights: FloatArray
    bias: FloatArray

    def __call__(self, features: np.ndarray) -> FloatArray:
        return features @ self.weights + self.bias


@dataclass(frozen=True)
class TuningResult:
    """The models at the selected penalty."""

    model: LinearModel
    """Fitted on all patients."""
    penalty: float
    inner_models: list[LinearModel]
    """Fitted on the training patients of each inner split."""
    held_out: FloatArray
    """The inner models' outputs on their validation patients, shape (patients, outputs)."""


def build_loss_function(target: Target) -> LossFunction:
    """Build the loss for `target`: Cox partial likelihood, squared error or cross-entropy."""
    if target.kind == "survival":
        risk_sets = RiskSets.from_outcomes(target.values, target.events)

        def compute_cox_loss(outputs: FloatArray) -> tuple[float, FloatArray]:
            loss, gradient = risk_sets.compute_loss(outputs[:, 0])
            return loss, gradient[:, None]

        return compute_cox_loss

    if target.kind == "number":

        def compute_squared_error(outputs: FloatArray) -> tuple[float, FloatArray]:
            residuals = outputs - target.values[:, None]
            return (residuals**2).sum() / 2, residuals

        return compute_squared_error

    one_hot = np.eye(target.n_outputs)[target.values]

    def compute_cross_entropy(outputs: FloatArray) -> tuple[float, FloatArray]:
        logits = outputs - outputs.max(axis=1, keepdims=True)
        exponentials = np.exp(logits)
        totals = exponentials.sum(axis=1, keepdims=True)
        loss = float(np.log(totals).sum() - np.vdot(logits, one_hot))
        return loss, exponentials / totals - one_hot

    return compute_cross_entropy


def tune_ridge(
    features: FloatArray,
    target: Target,
    splits: Sequence[tuple[IndexArray, IndexArray]],
    penalty: float | None,
) -> TuningResult:
    """Fit a ridge model, decreasing the penalty until the validation loss stops improving.

    Args:
        features: Shape (patients, features).
        target: The patients' target values.
        splits: Inner (training, validation) indices.
        penalty: A fixed penalty, or None to select one on `splits`.
    """
    if penalty is not None:
        penalties = np.array([penalty])
    else:
        penalties = features.shape[1] * _PENALTIES_PER_FEATURE
        if target.kind == "classes":
            # With the largest penalties a model predicts only its fold's class balance, which
            # inverts the ranking once folds are pooled. Calibration shrinks without reordering.
            penalties = penalties[3:]

    best_loss = np.inf
    best_index = 0
    inner_models: list[LinearModel] = []
    # One thread is faster on matrices this small, and the result is independent of the core count.
    with threadpool_limits(1):
        paths = [
            fit_ridge_path(features[indices], target[indices], penalties) for indices, _ in splits
        ]
        loss_functions = [build_loss_function(target[indices]) for _, indices in splits]
        for penalty_index, models in enumerate(zip(*paths, strict=True)):
            validation_loss = sum(
                compute_loss(model(features[indices]))[0]
                for model, compute_loss, (_, indices) in zip(
                    models, loss_functions, splits, strict=True
                )
            )
            if validation_loss < best_loss:
                best_loss = validation_loss
                best_index = penalty_index
                inner_models = list(models)
            elif penalty_index > best_index + 1:
                break
        (final_model,) = fit_ridge_path(features, target, penalties[best_index : best_index + 1])

    held_out = np.full((len(features), target.n_outputs), np.nan)
    for model, (_, validation_indices) in zip(inner_models, splits, strict=True):
        held_out[validation_indices] = model(features[validation_indices])
    return TuningResult(final_model, float(penalties[best_index]), inner_models, held_out)


def fit_ridge_path(
    features: FloatArray, target: Target, penalties: FloatArray
) -> Iterator[LinearModel]:
    """Yield a model for each penalty, warm-started from the previous solution.

    Each minimises the mean loss plus penalty / 2 times the squared weights of the standardised
    features. The yielded models take unstandardised features.

    Args:
        features: Shape (patients, features).
        target: The patients' target values.
        penalties: Ridge penalties, in decreasing order.
    """
    patient_count = len(features)
    feature_mean = features.mean(axis=0)
    # An infinite standard deviation gives a constant feature the weight 0.
    feature_std = np.where(np.ptp(features, axis=0) > 1e-12, features.std(axis=0), np.inf)
    standardised = (features - feature_mean) / feature_std
    axes, variances = _compute_principal_axes(standardised)
    design_matrix = np.column_stack([standardised @ axes, np.ones(patient_count)])

    target_mean = 0.0
    target_std = 1.0
    if target.kind == "number":
        target_mean = target.values.mean()
        target_std = target.values.std() or 1.0
        target = Target("number", (target.values - target_mean) / target_std, target.events)
    compute_loss = build_loss_function(target)
    curvature = 1 if target.kind == "number" else 0.15

    def compute_objective(
        parameters: FloatArray, ridge: FloatArray, preconditioner: FloatArray
    ) -> tuple[float, FloatArray]:
        weights = parameters.reshape(-1, target.n_outputs) * preconditioner
        loss, output_gradient = compute_loss(design_matrix @ weights)
        gradient = design_matrix.T @ output_gradient / patient_count + ridge * weights
        objective = loss / patient_count + (ridge * weights**2).sum() / 2
        return objective, (gradient * preconditioner).ravel()

    solution = np.zeros((design_matrix.shape[1], target.n_outputs))
    for penalty in penalties:
        ridge = np.r_[np.full(len(variances), penalty), _BIAS_PENALTY][:, None]
        # On principal axes scaled by their curvature, L-BFGS converges in a few dozen iterations.
        preconditioner = (curvature * np.r_[variances, 1][:, None] + ridge) ** -0.5
        result = minimize(
            compute_objective,
            (solution / preconditioner).ravel(),
            args=(ridge, preconditioner),
            jac=True,
            method="L-BFGS-B",
        )
        solution = result.x.reshape(solution.shape) * preconditioner
        weights = axes @ solution[:-1] / feature_std[:, None] * target_std
        yield LinearModel(weights, solution[-1] * target_std + target_mean - feature_mean @ weights)


def _compute_principal_axes(standardised: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the axes of non-zero variance, shape (features, axes), and their variances."""
    row_count, column_count = standardised.shape
    is_tall = column_count <= row_count
    gram_matrix = standardised.T @ standardised if is_tall else standardised @ standardised.T
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    is_nonzero = eigenvalues > 1e-9 * max(eigenvalues[-1], 1)
    eigenvalues = eigenvalues[is_nonzero]
    eigenvectors = eigenvectors[:, is_nonzero]
    axes = eigenvectors if is_tall else standardised.T @ eigenvectors / np.sqrt(eigenvalues)
    return axes, eigenvalues / row_count
