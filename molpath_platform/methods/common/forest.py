"""scikit-learn's random forest, stored as plain arrays to avoid pickling."""

import warnings
from typing import NamedTuple

import numpy as np

from molpath_platform.devices import count_usable_cores
from molpath_platform.methods.base import Arrays


class FittedForest(NamedTuple):
    """The result of `fit_forest`."""

    arrays: Arrays
    """The nodes of all trees, concatenated. Both children of a leaf are the leaf itself."""
    oob_error: float
    feature_importances: np.ndarray


def fit_forest(
    features: np.ndarray, labels: np.ndarray, tree_count: int, seed: int
) -> FittedForest:
    """Fit a random forest classifier.

    Args:
        features: Shape (samples, features).
        labels: Class indices, shape (samples,).
        tree_count: The number of trees.
        seed: Seeds the bootstrap samples and the feature subsets.
    """
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(
        tree_count, oob_score=True, random_state=seed, n_jobs=count_usable_cores()
    )
    # scikit-learn warns if a sample is in every bootstrap, and so has no out-of-bag prediction.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        forest.fit(features, labels)
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    children = []
    for tree, root in zip(trees, roots, strict=True):
        child_indices = np.column_stack([tree.children_left, tree.children_right])
        node_indices = np.arange(len(child_indices))[:, None]
        children.append(root + np.where(child_indices < 0, node_indices, child_indices))
    arrays = {
        "roots": roots,
        "children": np.vstack(children).astype(np.int32),
        "feature": np.concatenate([tree.feature.clip(0) for tree in trees]).astype(np.int32),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "label": forest.classes_[np.vstack([tree.value[:, 0] for tree in trees]).argmax(axis=1)],
    }
    return FittedForest(arrays, 1 - float(forest.oob_score_), forest.feature_importances_)


def compute_vote_fractions(forest: Arrays, features: np.ndarray, n_classes: int) -> np.ndarray:
    """Compute the fraction of trees that vote for each class, shape (samples, n_classes).

    Args:
        forest: `FittedForest.arrays`.
        features: Shape (samples, features).
        n_classes: The number of classes.
    """
    nodes = np.tile(forest["roots"], (len(features), 1))
    sample_indices = np.arange(len(features))[:, None]
    while True:
        is_right = features[sample_indices, forest["feature"][nodes]] > forest["threshold"][nodes]
        next_nodes = forest["children"][nodes, is_right.astype(np.intp)]
        if (next_nodes == nodes).all():
            return (forest["label"][nodes][..., None] == np.arange(n_classes)).mean(axis=1)
        nodes = next_nodes
