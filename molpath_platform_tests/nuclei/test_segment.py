"""Nucleus segmentation against annotated and simulated images."""

import cv2
import numpy as np
import pytest
from PIL import Image

from molpath_platform import segment_nuclei
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH
from molpath_platform.nuclei.label_images import read_labels
from molpath_platform_tests.helpers.data import require_data_file


def compute_detection_f1(true_labels, predicted_labels):
    """Return the F1 score, where two nuclei match if their IoU exceeds 0.5."""
    intersections = np.zeros((true_labels.max() + 1, predicted_labels.max() + 1))
    np.add.at(intersections, (true_labels, predicted_labels), 1)
    unions = intersections.sum(0) + intersections.sum(1, keepdims=True) - intersections
    iou = (intersections / (unions + 1e-9))[1:, 1:]
    instance_count = len(np.unique(true_labels)) + len(np.unique(predicted_labels)) - 2
    return 2 * (iou > 0.5).sum() / instance_count


@pytest.mark.parametrize(("mpp", "gamma"), [(0.2, 1), (0.25, 0.5), (0.25, 1.7), (0.4, 1), (0.6, 1)])
def test_monuseg_nuclei_are_detected_at_each_mpp_and_stain_strength(mpp, gamma):
    stem = "TCGA-AC-A2FO-01A-01-TS1"
    rgb = np.asarray(Image.open(require_data_file(f"nuclei/monuseg-test/images/{stem}.jpg")))
    true_labels = read_labels(require_data_file(f"nuclei/monuseg-test/instances/{stem}.png"))
    rgb = cv2.resize(rgb, None, fx=0.25 / mpp, fy=0.25 / mpp, interpolation=cv2.INTER_AREA)
    labels = segment_nuclei((255 * (rgb / 255) ** gamma).astype(np.uint8), mpp)
    labels = cv2.resize(labels, true_labels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    assert compute_detection_f1(true_labels, labels) > 0.65


def test_result_is_independent_of_block_boundaries():
    true_labels = np.zeros((400, 1400), np.int32)
    rng = np.random.default_rng(5)
    rgb = draw_tissue(
        (1400, 400),
        0.5,
        Morphology(tumour_density=3),
        Stain(),
        rng,
        has_edge=False,
        labels=true_labels,
    )
    image_labels = segment_nuclei(rgb, 0.5)
    crop_labels = segment_nuclei(rgb[:, 200:800], 0.5)
    assert compute_detection_f1(true_labels, image_labels) > 0.8
    assert ((image_labels[:, 280:720] > 0) == (crop_labels[:, 80:520] > 0)).mean() > 0.9999


def test_background_noise_has_no_nuclei():
    rgb = np.random.default_rng(5).integers(236, 246, (300, 300, 3), np.uint8)
    assert not segment_nuclei(rgb).any()


def test_rgba_image_smaller_than_the_network_stride_is_accepted():
    assert not segment_nuclei(np.full((3, 5, 4), 255, np.uint8)).any()


def test_invalid_dtype_and_mpp_are_rejected():
    rgb = np.full((120, 120, 3), 102, np.uint8)
    with pytest.raises(ValueError, match="uint8"):
        segment_nuclei(rgb / 255)
    with pytest.raises(ValueError, match="µm/px"):
        segment_nuclei(rgb, mpp=40)


def test_bundled_weights_are_under_5_mb():
    assert BUNDLED_WEIGHTS_PATH.stat().st_size < 5e6
