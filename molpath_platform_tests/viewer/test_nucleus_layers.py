"""The ellipses and the density of nuclei."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from molpath_platform.errors import DamagedFileError
from molpath_platform.nuclei.columns import NUCLEUS_COLUMNS
from molpath_platform.nuclei.measure import compute_measurements
from molpath_platform.viewer import nucleus_layers


@pytest.mark.parametrize("angle_degrees", [30, 120])
def test_ellipse_covers_its_nucleus(tmp_path, angle_degrees):
    def draw_ellipse(x, y, major, minor, degrees):
        """Draw clockwise, with y downwards, as a canvas does."""
        box = ((x - 0.5, y - 0.5), (2 * major, 2 * minor), degrees)
        return cv2.ellipse(np.zeros((128, 128), np.int32), box, 1, cv2.FILLED)

    labels = draw_ellipse(70, 50, 30, 12, angle_degrees)
    _, values = compute_measurements(np.full((128, 128, 3), 90, np.uint8), labels, 0.25)
    values.astype(np.float32).tofile(tmp_path / "a.f32")
    *geometry, angle = nucleus_layers.read_ellipses(tmp_path / "a.f32", 1, 0.25)[:, 0].tolist()
    actual = draw_ellipse(*geometry, np.degrees(angle))
    assert (actual & labels).sum() / (actual | labels).sum() > 0.9
    with pytest.raises(DamagedFileError):
        nucleus_layers.read_ellipses(tmp_path / "a.f32", 5, 0.25)


def test_sample_is_uniform_and_stable_and_density_counts_every_nucleus(tmp_path, monkeypatch):
    values = np.zeros((20_000, len(NUCLEUS_COLUMNS)), np.float32)
    values[:, :2] = np.sort(np.random.default_rng(0).uniform(1000, 3000, (20_000, 2)), axis=0)
    values[:, 1] = np.random.default_rng(1).permutation(values[:, 1])
    values.tofile(tmp_path / "a.f32")
    row = {
        "file": "a.f32",
        "n_found": 20_000,
        "n_tiles": 25,
        "corner": [1400, 1800],
        "extent_px": 400,
    }
    monkeypatch.setattr(nucleus_layers, "find_nucleus_row", lambda *_: row)
    source = (SimpleNamespace(project=SimpleNamespace(root=tmp_path)), None, {"mpp": 0.5})
    layers = nucleus_layers.NucleusLayers()

    header, whole = layers.build_ellipse_layer(*source, (0, 0, 4000, 4000), 1000)
    assert (header["count"], header["box_count"]) == (1000, 20_000)
    assert whole["x"].mean() == pytest.approx(2000, abs=60)
    header, part = layers.build_ellipse_layer(*source, (0, 0, 2000, 4000), 1000)
    assert header["box_count"] == (values[:, 0] < 2000).sum()
    assert set(whole["x"][whole["x"] < 2000]) < set(part["x"])

    header, arrays = layers.build_density_layer(*source)
    assert (header["left"], header["top"], header["cell_px"]) == (1000, 1000, 200)
    counts, *_ = np.histogram2d(values[:, 1], values[:, 0], 10, [(1000, 3000)] * 2)
    np.testing.assert_allclose(arrays["per_mm2"], counts / 0.1**2, rtol=1e-6)
