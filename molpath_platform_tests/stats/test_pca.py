"""Principal component analysis against scikit-learn."""

import numpy as np
import pytest
from sklearn.decomposition import PCA

from molpath_platform.stats.pca import compute_pca


@pytest.mark.parametrize("shape", [(30, 5), (5, 30)])
def test_pca_matches_scikit_learn_up_to_sign(shape):
    samples = np.random.default_rng(0).normal(3, 2, shape)
    scores, axes = compute_pca(samples)
    np.testing.assert_allclose(np.abs(scores), np.abs(PCA().fit_transform(samples)), atol=1e-9)
    np.testing.assert_allclose(scores @ axes + samples.mean(axis=0), samples, atol=1e-9)
