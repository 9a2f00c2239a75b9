"""Predictive sparse decomposition: a dictionary of nuclear features and a feed-forward encoder."""

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from molpath_platform.methods.base import Arrays

type Matrix = NDArray[np.float32]

_L1_PENALTY = 0.5
_BATCH_SIZE = 256
_MIN_STEPS = 600
_PROXIMAL_ITERATIONS = 8
_LEARNING_RATE = 0.02


def fit_sparse_coder(features: Matrix, n_atoms: int, seed: int) -> Arrays:
    """Learn a dictionary and an encoder that predicts its sparse codes.

    The objective is |x - zB|² + λ|z|₁ + |z - g·σ(xW + b)|², over codes z ≥ 0 and unit atoms B.
    For each batch, proximal gradient descent finds z, starting from the encoder's prediction.
    Then the dictionary and the encoder take one Adam step.

    Args:
        features: The standardised features x, shape (nuclei, features).
        n_atoms: The size of the dictionary.
        seed: Seeds the initial atoms and the batch order.

    Returns:
        The arrays `atoms` (B), `weights` (W), `bias` (b) and `gain` (g).
    """
    rng = np.random.default_rng(seed)
    samples = features[rng.integers(len(features), size=n_atoms)]
    atoms = _normalise_rows(samples + 0.1 * rng.normal(size=(n_atoms, features.shape[1])))
    initial = {
        "atoms": atoms,
        "weights": atoms.T,
        "bias": np.full(n_atoms, -4),
        "gain": np.ones(n_atoms),
    }
    model = {name: np.array(values, np.float32, order="C") for name, values in initial.items()}
    moments = {name: np.zeros((2, *values.shape), np.float32) for name, values in model.items()}
    step_count = max(_MIN_STEPS, len(features) // _BATCH_SIZE)
    batches = np.resize(rng.permutation(len(features)), (step_count, _BATCH_SIZE))
    with threadpool_limits(1):
        for step, batch_indices in enumerate(batches, 1):
            decayed_rate = _LEARNING_RATE * (1 - step / step_count)
            # Adam's bias correction, for betas of 0.9 and 0.99.
            step_size = decayed_rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            for name, gradient in _compute_gradients(model, features[batch_indices]).items():
                first_moment, second_moment = moments[name]
                first_moment += 0.1 * (gradient - first_moment)
                second_moment += 0.01 * (gradient**2 - second_moment)
                model[name] -= step_size * first_moment / (np.sqrt(second_moment) + 1e-6)
            model["atoms"] = _normalise_rows(model["atoms"])
    return model


def predict_sparse_codes(model: Arrays, features: Matrix, sparsity: int) -> Matrix:
    """Predict sparse codes, shape (nuclei, atoms).

    Args:
        model: The result of `fit_sparse_coder`.
        features: Standardised features, shape (nuclei, features).
        sparsity: The number of largest outputs to keep in each row. The others are set to 0.
    """
    codes = _compute_activations(model, features)
    codes *= model["gain"]
    codes *= codes >= np.partition(codes, -sparsity, axis=1)[:, -sparsity, None]
    return codes


def _compute_activations(model: Arrays, features: Matrix) -> np.ndarray:
    """Compute σ(xW + b) through tanh, for which NumPy has a SIMD implementation."""
    activations = features @ (model["weights"] / 2)
    activations += model["bias"] / 2
    np.tanh(activations, out=activations)
    activations += 1
    activations /= 2
    return activations


def _infer_codes(atoms: Matrix, features: Matrix, predicted_codes: np.ndarray) -> np.ndarray:
    """Minimise the objective over the codes, by accelerated proximal gradient descent (FISTA)."""
    step_size = np.float32(1 / (np.linalg.eigvalsh(atoms.T @ atoms)[-1] + 1))
    constant_term = step_size * (features @ atoms.T + predicted_codes - _L1_PENALTY / 2)
    codes = predicted_codes
    extrapolated = predicted_codes
    for iteration in range(_PROXIMAL_ITERATIONS):
        linear_term = (1 - step_size) * extrapolated - extrapolated @ atoms @ (step_size * atoms.T)
        next_codes = np.maximum(linear_term + constant_term, 0)
        extrapolated = next_codes + iteration / (iteration + 3) * (next_codes - codes)
        codes = next_codes
    return codes


def _compute_gradients(model: Arrays, features: Matrix) -> Arrays:
    atoms = model["atoms"]
    activations = _compute_activations(model, features)
    predicted_codes = activations * model["gain"]
    codes = _infer_codes(atoms, features, predicted_codes)
    residuals = predicted_codes - codes
    logit_gradient = residuals * model["gain"] * activations * (1 - activations)
    return {
        "atoms": codes.T @ (codes @ atoms - features),
        "weights": features.T @ logit_gradient,
        "bias": logit_gradient.sum(axis=0),
        "gain": (residuals * activations).sum(axis=0),
    }


def _normalise_rows(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
