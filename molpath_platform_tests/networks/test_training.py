"""The training loop of tile classifiers: architectures, checkpoints, sampling and augmentation."""

from dataclasses import replace
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from molpath_platform.encoders.presets import resolve_timm_name
from molpath_platform.methods.gated_cnn import GatedCnn
from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.networks import training
from molpath_platform.networks.augment import Augmentation
from molpath_platform.networks.classifier import build_classifier, deserialize_classifier
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.networks.training import train_classifier
from molpath_platform_tests.methods.helpers import SMALL_CNN_OPTIONS


class SyntheticTiles(NamedTuple):
    tile_set: TileDataset
    pixels: np.ndarray
    square_corners_yx: np.ndarray


def generate_tiles(tile_count, seed, size_px=32):
    """Generate noise tiles. Those at odd indices have label 1 and a dark square of 8 px."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(120, 220, (tile_count, size_px, size_px, 3), np.uint8)
    corners_yx = rng.integers(2, size_px - 10, (tile_count, 2))
    for tile, (y, x) in zip(pixels[1::2], corners_yx[1::2], strict=True):
        tile[y : y + 8, x : x + 8] = 20
    return SyntheticTiles(TileDataset([pixels], np.arange(tile_count) % 2), pixels, corners_yx)


def build_small_config(method_class, **options):
    return method_class().build_training_config(method_class.Options(**SMALL_CNN_OPTIONS | options))


@pytest.mark.parametrize(
    ("method_class", "architecture", "input_px"),
    [
        (TransferCnn, "resnet50", 64),
        (TransferCnn, "resnet101", 64),
        (TransferCnn, "vgg16", 64),
        (TransferCnn, "xception", 64),
        (GatedCnn, "inception_v3", 96),
    ],
)
def test_training_step_updates_backbone(method_class, architecture, input_px):
    network = build_classifier(resolve_timm_name(architecture), method_class.head, 2, input_px)
    initial_arrays = network.to_arrays()
    tiles = generate_tiles(4, 0, input_px)
    config = build_small_config(method_class, epochs=1, learning_rate=1e-4)
    curve, logits = train_classifier(network, tiles.tile_set, tiles.tile_set, config, seed=0)
    trained_arrays = network.to_arrays()
    first_convolution = next(
        name
        for name, values in initial_arrays.items()
        if name.startswith("backbone") and values.ndim == 4
    )
    assert np.isfinite(curve[0]["train_loss"])
    assert (initial_arrays[first_convolution] != trained_arrays[first_convolution]).any()
    restored_logits = deserialize_classifier(trained_arrays).compute_logits(tiles.pixels)
    np.testing.assert_allclose(restored_logits, logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method_class", [TransferCnn, GatedCnn])
def test_resumed_training_matches_uninterrupted_training(tmp_path, monkeypatch, method_class):
    train_tiles = generate_tiles(48, 0).tile_set
    validation_tiles = generate_tiles(16, 1).tile_set

    def run_training(config, checkpoint_path):
        torch.manual_seed(0)
        network = build_classifier("small_cnn", method_class.head, 2, 32)
        return train_classifier(
            network, train_tiles, validation_tiles, config, seed=0, checkpoint_path=checkpoint_path
        )

    config = build_small_config(method_class, epochs=4, patience=4)
    expected_curve, expected_logits = run_training(config, None)
    run_training(replace(config, epochs=2), tmp_path / "checkpoint")
    # The sampler is called once per epoch.
    sampler_spy = Mock(wraps=training._sample_epoch_indices)
    monkeypatch.setattr(training, training._sample_epoch_indices.__name__, sampler_spy)
    curve, logits = run_training(config, tmp_path / "checkpoint")
    assert sampler_spy.call_count == 2
    assert curve == expected_curve
    assert (logits == expected_logits).all()


def test_grad_cam_peaks_on_planted_feature():
    torch.manual_seed(0)
    network = build_classifier("small_cnn", "dense", 2, 64)
    train_tiles = generate_tiles(256, 0, 64).tile_set
    validation_tiles = generate_tiles(32, 1, 64).tile_set
    config = build_small_config(TransferCnn, epochs=5, learning_rate=3e-4)
    train_classifier(network, train_tiles, validation_tiles, config, seed=0)
    test_tiles = generate_tiles(40, 2, 64)
    heatmaps = [network.compute_grad_cam(tile, 1) for tile in test_tiles.pixels[1::2]]
    peaks_yx = np.array([np.unravel_index(heatmap.argmax(), (64, 64)) for heatmap in heatmaps])
    centres_yx = test_tiles.square_corners_yx[1::2] + 4
    assert (np.abs(peaks_yx - centres_yx).max(axis=1) <= 8).mean() >= 0.9


def test_flips_and_quarter_turns_give_all_eight_symmetries():
    image = torch.arange(48.0).view(1, 3, 4, 4)
    augmented = Augmentation(quarter_turns=True)(image.repeat(200, 1, 1, 1))
    expected = {
        tuple(reflection.rot90(turn_count, (2, 3)).flatten().tolist())
        for reflection in (image, image.flip(3))
        for turn_count in range(4)
    }
    assert {tuple(sample.flatten().tolist()) for sample in augmented} == expected


def test_majority_class_is_sampled_up_to_max_ratio():
    labels = np.r_[np.zeros(10, int), np.ones(100, int)]
    sampled_indices = training._sample_epoch_indices(labels, 1.4, np.random.default_rng(0))
    assert np.bincount(labels[sampled_indices]).tolist() == [10, 14]
