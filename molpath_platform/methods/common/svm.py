"""One-vs-rest support vector machines, solved by dual coordinate descent.

The kernels have an added constant of 1, which replaces a bias term.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

type Matrix = NDArray[np.float32]
type GramMatrix = NDArray[np.uint16]
"""RBF kernel values in fixed point, without the added constant. _FIXED_POINT_ONE stands for 1."""

_TOLERANCE = 0.01
_FIXED_POINT_ONE = 65535
_MAX_EXPONENT = math.log(_FIXED_POINT_ONE)
_BLOCK_ROWS = 768
_MAX_RBF_SWEEPS = 5000
_ORDER_COUNT = 32
_MAX_LINEAR_SWEEPS = 1000
# An RBF update reads a whole kernel row, so a sweep updates only the samples whose violation is
# this fraction of the last sweep's largest, and over-relaxes each step. Neither moves the optimum.
_UPDATE_FRACTION = 0.5
_RELAXATION = 1.5


class SvmSolution(NamedTuple):
    """The dual coefficients and margins of all samples, both of shape (samples, classes).

    A sample that was not trained on has zero coefficients, so its margins are held-out predictions.
    """

    coefficients: Matrix
    margins: Matrix


def compute_gram_matrix(features: Matrix, gamma: float) -> GramMatrix:
    """Compute the RBF kernel of `features` with itself, in blocks that fit in the CPU's cache.

    Args:
        features: Shape (samples, features).
        gamma: The coefficient of the kernel.
    """
    # With two more columns, one matrix product gives the whole exponent.
    offsets = -gamma * np.square(features).sum(axis=1, keepdims=True)
    ones = np.ones_like(offsets)
    left = np.hstack([2 * gamma * features, offsets, ones], dtype=np.float32)
    right = np.hstack([features, ones, offsets + _MAX_EXPONENT], dtype=np.float32)
    gram_matrix = np.empty((len(features), len(features)), np.uint16)
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(features), _BLOCK_ROWS)]
    for index, rows in enumerate(blocks):
        for columns in blocks[index:]:
            kernel = left[rows] @ right[columns].T
            np.exp(kernel.clip(-1, _MAX_EXPONENT, out=kernel), out=kernel)
            values = np.rint(kernel, out=kernel).astype(np.uint16)
            gram_matrix[rows, columns] = values
            gram_matrix[columns, rows] = cv2.transpose(values)
    np.fill_diagonal(gram_matrix, _FIXED_POINT_ONE)
    return gram_matrix


def solve_rbf(
    gram_matrix: GramMatrix,
    labels: np.ndarray,
    class_count: int,
    train_indices: np.ndarray,
    cost: float,
    seed: int,
) -> SvmSolution:
    """Solve the dual problem of each one-vs-rest SVM with an RBF kernel.

    Args:
        gram_matrix: The result of `compute_gram_matrix` for all samples.
        labels: Class indices, shape (samples,).
        class_count: The number of classes.
        train_indices: The samples to train on.
        cost: The regularisation parameter C, which bounds each coefficient.
        seed: Seeds the order of the coordinates.
    """
    rng = np.random.default_rng(seed)
    # Coordinate descent in a fixed order takes four times as many updates.
    orders = np.array([rng.permutation(train_indices) for _ in range(_ORDER_COUNT)])
    return _solve_one_vs_rest(
        lambda signs: _solve_rbf_problem(gram_matrix, signs, orders, cost), labels, class_count
    )


def solve_linear(
    features: Matrix,
    labels: np.ndarray,
    class_count: int,
    train_indices: np.ndarray,
    cost: float,
    seed: int,
) -> SvmSolution:
    """Solve the dual problem of each one-vs-rest linear SVM, without a kernel matrix.

    The arguments are those of `solve_rbf`, but for `features`, shape (samples, features).
    """
    rng = np.random.default_rng(seed)
    samples = np.hstack([features, np.ones_like(features[:, :1])], dtype=np.float32)
    diagonal = np.einsum("ij,ij->i", samples, samples)

    def solve_problem(signs: Matrix) -> tuple[Matrix, Matrix]:
        coefficients = np.zeros_like(signs)
        weights = np.zeros_like(samples[0])
        active_indices = train_indices
        violation = np.inf
        for _ in range(_MAX_LINEAR_SWEEPS):
            order = rng.permutation(active_indices)
            violation, is_active = _run_linear_sweep(
                samples, diagonal, signs, coefficients, weights, order, cost, violation
            )
            active_indices = order[is_active]
            if violation < _TOLERANCE * min(1, cost):
                if len(order) == len(train_indices):
                    break
                active_indices = train_indices
                violation = np.inf
        return coefficients, samples @ weights

    return _solve_one_vs_rest(solve_problem, labels, class_count)


def compute_margins(
    features: Matrix, support_vectors: Matrix, coefficients: Matrix, gamma: float
) -> Matrix:
    """Compute the margins of new samples, shape (samples, classes).

    Args:
        features: Shape (samples, features).
        support_vectors: Shape (support vectors, features).
        coefficients: Shape (support vectors, classes).
        gamma: The coefficient of the RBF kernel, or 0 for the linear kernel.
    """
    support_offsets = np.float32(gamma) * np.einsum("ij,ij->i", support_vectors, support_vectors)
    margins = []
    for start in range(0, len(features), _BLOCK_ROWS):
        block = features[start : start + _BLOCK_ROWS]
        kernel = block @ support_vectors.T
        if gamma:
            kernel *= np.float32(2 * gamma)
            kernel -= np.float32(gamma) * np.einsum("ij,ij->i", block, block)[:, None]
            kernel -= support_offsets
            np.exp(kernel, out=kernel)
        kernel += 1
        margins.append(kernel @ coefficients)
    return np.vstack(margins)


def _solve_one_vs_rest(
    solve_problem: Callable[[Matrix], tuple[Matrix, Matrix]], labels: np.ndarray, class_count: int
) -> SvmSolution:
    """Call `solve_problem`, from signs to coefficients and margins, for each class."""
    signs = np.where(labels == np.arange(class_count)[:, None], 1, -1).astype(np.float32)
    if class_count == 2:
        first_solution = np.array(solve_problem(signs[0]))
        solutions = np.stack([first_solution, -first_solution], axis=2)
    else:
        solutions = np.stack([solve_problem(class_signs) for class_signs in signs], axis=2)
    return SvmSolution(*solutions)


@numba.njit(cache=True, fastmath=True)
def _solve_rbf_problem(
    gram_matrix: GramMatrix, signs: Matrix, orders: np.ndarray, cost: float
) -> tuple[Matrix, Matrix]:
    """Return one SVM's coefficients and margins. `orders` has permutations of its samples."""
    diagonal = 2
    coefficients = np.zeros_like(signs)
    margins = np.zeros_like(signs)
    bias = 0.0
    max_violation = min(1.0, cost)
    for sweep in range(_MAX_RBF_SWEEPS):
        min_violation = _UPDATE_FRACTION * max_violation
        max_violation = 0.0
        for index in orders[sweep % len(orders)]:
            sign = signs[index]
            alpha = sign * coefficients[index]
            newton_step = (1 - sign * (margins[index] + bias)) / diagonal
            violation = diagonal * abs(min(max(alpha + newton_step, 0), cost) - alpha)
            max_violation = max(max_violation, violation)
            if violation > min_violation:
                step = sign * (min(max(alpha + _RELAXATION * newton_step, 0), cost) - alpha)
                coefficients[index] += step
                bias += step
                factor = np.float32(step / _FIXED_POINT_ONE)
                kernel_row = gram_matrix[index]
                for column in range(len(kernel_row)):
                    margins[column] += factor * np.float32(kernel_row[column])
        if max_violation < _TOLERANCE * min(1.0, cost):
            break
    return coefficients, margins + np.float32(bias)


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _run_linear_sweep(
    samples: Matrix,
    diagonal: Matrix,
    signs: Matrix,
    coefficients: Matrix,
    weights: Matrix,
    order: np.ndarray,
    cost: float,
    previous_violation: float,
) -> tuple[float, NDArray[np.bool_]]:
    """Update `coefficients` and `weights` in place.

    Returns:
        The largest KKT violation, and a mask of `order` for shrinking: False where a gradient
        larger than `previous_violation` holds the coefficient at a bound.
    """
    max_violation = 0.0
    is_active = np.ones(len(order), np.bool_)
    for position, index in enumerate(order):
        sample = samples[index]
        margin = np.float32(0)
        for column in range(len(sample)):
            margin += sample[column] * weights[column]
        sign = signs[index]
        alpha = sign * coefficients[index]
        gradient = 1 - sign * margin
        new_alpha = np.float32(min(max(alpha + gradient / diagonal[index], 0), cost))
        if new_alpha == alpha:
            is_active[position] = abs(gradient) <= previous_violation
            continue
        max_violation = max(max_violation, abs(new_alpha - alpha) * diagonal[index])
        coefficients[index] = sign * new_alpha
        step = sign * (new_alpha - alpha)
        for column in range(len(sample)):
            weights[column] += step * sample[column]
    return max_violation, is_active
