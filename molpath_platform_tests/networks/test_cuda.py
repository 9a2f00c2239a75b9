"""Networks on CUDA, compared with the CPU of the same machine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from molpath_platform import devices, segment_nuclei
from molpath_platform.config.schema import SMALL_ENCODER
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.encoders.pretrained import Encoder
from molpath_platform.encoders.weights import Weights
from molpath_platform.methods.attention_mil import AttentionMil
from molpath_platform.methods.gated_cnn import GatedCnn
from molpath_platform.methods.response_cascade.method import ResponseCascade
from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.methods.transformer_mil import TransformerMil
from molpath_platform.networks.augment import Augmentation
from molpath_platform.networks.classifier import build_classifier, deserialize_classifier
from molpath_platform.networks.gate import compute_gate_probabilities
from molpath_platform.networks.scoring import compute_streamed_logits
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.networks.training import _Trainer, select_training_dtype, train_classifier
from molpath_platform.nuclei.augmentation import TrainingExample
from molpath_platform.nuclei.network import NucleusNet
from molpath_platform.nuclei.training import run_training_steps
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import draw_test_tissue
from molpath_platform_tests.methods.mil_helpers import (
    build_training_data,
    predict_slides,
    simulate_noise_slide,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")

# The documented tolerance of float16 inference, relative to the norm of the CPU's result.
FLOAT16_TOLERANCE = 0.01


@pytest.fixture(scope="module")
def tiles():
    return np.stack([draw_test_tissue(seed, (224, 224)) for seed in range(4)])


def assert_close_to_cpu(cuda_values, cpu_values, tolerance=FLOAT16_TOLERANCE):
    relative_error = np.linalg.norm(cuda_values - cpu_values) / np.linalg.norm(cpu_values)
    print(f"relative error {relative_error:.1e}")
    assert cuda_values.dtype == cpu_values.dtype
    assert relative_error < tolerance


def assert_encoder_matches_cpu(weights, tiles):
    assert_close_to_cpu(Encoder(weights, "cuda").embed(tiles), Encoder(weights, "cpu").embed(tiles))


def build_spot_dataset(tile_count, seed, size_px=32):
    """Return noise tiles and their `TileDataset`. Tiles of class 1 have a dark square."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(120, 220, (tile_count, size_px, size_px, 3), np.uint8)
    for tile in pixels[1::2]:
        y, x = rng.integers(2, size_px - 10, 2)
        tile[y : y + 8, x : x + 8] = 20
    return pixels, TileDataset([pixels], np.arange(tile_count) % 2)


def build_training_config(method, **options):
    return method().build_training_config(method.Options(batch_size=16, **options))


def test_pretrained_resnet_matches_cpu(tiles):
    assert_encoder_matches_cpu(Weights(SMALL_ENCODER), tiles)


@pytest.mark.parametrize("architecture", ["resnet50", "vit_large_patch16_224", "test_vit"])
def test_timm_encoder_matches_cpu(tmp_path, tiles, architecture):
    assert_encoder_matches_cpu(Weights(architecture, save_encoder(tmp_path, architecture)), tiles)


@pytest.mark.parametrize("name", ["dinov2", "midnight"])
def test_transformers_encoder_matches_cpu(tmp_path, tiles, name):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=384, num_attention_heads=6, use_swiglu_ffn=name == "midnight")
    Dinov2Model(config).save_pretrained(tmp_path)
    assert_encoder_matches_cpu(Weights(name, tmp_path), tiles)


def test_encoder_falls_back_to_float32_on_overflow(tmp_path, tiles):
    weights_path = save_encoder(tmp_path) / "model.safetensors"
    arrays = load_file(weights_path)
    save_file(arrays | {"conv1.6.weight": arrays["conv1.6.weight"] * 1e7}, weights_path)
    weights = Weights("overflowing", tmp_path)
    assert Encoder(weights, "cpu").embed(tiles).max() > np.finfo(np.float16).max
    assert_encoder_matches_cpu(weights, tiles)


def test_encoder_reduces_batch_size_when_out_of_memory(tmp_path, tiles):
    encoder = Encoder(Weights("resnet", save_encoder(tmp_path, "resnet50")), "cuda")
    batch = np.tile(tiles, (64, 1, 1, 1))
    expected = encoder.embed(batch)
    initial_batch_px = encoder.network.batch_px
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + (300 << 20)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        actual = encoder.embed(batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.network.batch_px < initial_batch_px
    assert_close_to_cpu(actual, expected)


def test_augmentation_matches_cpu(tiles):
    augmentation = Augmentation(rotation_degrees=20, zoom=0.05, shift=0.1, stain=0.4)
    images = torch.from_numpy(tiles).permute(0, 3, 1, 2).float()
    torch.manual_seed(0)
    expected = augmentation(images).numpy()
    torch.manual_seed(0)
    assert_close_to_cpu(augmentation(images.cuda()).cpu().numpy(), expected, 1e-4)


@pytest.mark.parametrize(
    ("method", "architecture", "input_px"),
    [
        (TransferCnn, "resnet50", 64),
        (TransferCnn, "vgg16", 64),
        (TransferCnn, "legacy_xception", 64),
        (GatedCnn, "inception_v3", 96),
        (ResponseCascade, "small_cnn", 64),
    ],
)
def test_training_updates_weights(method, architecture, input_px):
    torch.manual_seed(0)
    network = build_classifier(architecture, method.head, 2, input_px)
    initial_kernel = next(network.backbone.parameters()).detach().clone()
    # Twelve steps, because in float16 the loss scaler skips one whenever it halves the scale.
    pixels, dataset = build_spot_dataset(192, 0, input_px)
    config = build_training_config(method, epochs=1, learning_rate=1e-4)
    _, logits = train_classifier(network, dataset, dataset, config, seed=0)
    kernel = next(network.backbone.parameters())
    assert kernel.is_cuda
    assert not torch.equal(kernel.cpu(), initial_kernel)
    assert_close_to_cpu(logits, deserialize_classifier(network.to_arrays()).compute_logits(pixels))


@pytest.mark.parametrize("architecture", ["small_cnn", "resnet18"])
@pytest.mark.parametrize("method", [TransferCnn, GatedCnn, ResponseCascade])
def test_resumed_training_equals_uninterrupted_training(tmp_path, method, architecture):
    config = build_training_config(method, epochs=4, patience=4)
    _, training_set = build_spot_dataset(48, 0, 64)
    _, validation_set = build_spot_dataset(16, 1, 64)

    def run_training(config, checkpoint_path):
        torch.manual_seed(0)
        network = build_classifier(architecture, method.head, 2, 64)
        return train_classifier(
            network, training_set, validation_set, config, seed=0, checkpoint_path=checkpoint_path
        )

    expected_curve, expected_logits = run_training(config, None)
    run_training(replace(config, epochs=2), tmp_path / "checkpoint")
    curve, logits = run_training(config, tmp_path / "checkpoint")
    assert curve == expected_curve
    np.testing.assert_array_equal(logits, expected_logits)


@pytest.mark.parametrize("method", [TransferCnn, GatedCnn, ResponseCascade])
def test_training_step_does_not_wait_for_the_device(method):
    network = build_classifier("resnet18", method.head, 2, 64).move_to_device()
    if select_training_dtype(network.mean.device) != torch.bfloat16:
        pytest.skip("loss scaling waits for the device")
    pixels, dataset = build_spot_dataset(16, 0, 64)
    trainer = _Trainer(network.train(), dataset, build_training_config(method))
    batch = (torch.from_numpy(pixels).cuda(), torch.from_numpy(dataset.labels).cuda(), None)
    trainer._train_batch(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer._train_batch(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    "method", [AttentionMil(), TransformerMil()], ids=["attention", "transformer"]
)
def test_mil_model_trained_on_cuda_predicts_the_same_on_cpu(monkeypatch, method):
    slides = [simulate_noise_slide(seed) for seed in range(24)]
    for slide in slides[1::2]:
        slide.values[:3] += 3
    options = method.Options(epochs=3)
    arrays = method.fit(build_training_data(slides), options).arrays
    actual = predict_slides(method, arrays, slides[:2], options)
    monkeypatch.setattr(devices, "list_accelerators", lambda: ())
    expected = predict_slides(method, arrays, slides[:2], options)
    for name in ("slides", "tiles", "attention"):
        assert_close_to_cpu(getattr(actual, name), getattr(expected, name), 1e-3)


@pytest.fixture(scope="module")
def trained_arrays():
    torch.manual_seed(0)
    network = build_classifier("small_cnn", "linear", 2, 64)
    _, training_set = build_spot_dataset(256, 0, 64)
    _, validation_set = build_spot_dataset(32, 1, 64)
    config = build_training_config(TransferCnn, epochs=5, learning_rate=3e-3)
    train_classifier(network, training_set, validation_set, config, seed=0)
    return network.to_arrays()


def test_classifier_trained_on_cuda_is_accurate_on_both_devices(trained_arrays):
    pixels, dataset = build_spot_dataset(100, 2, 64)
    logits = deserialize_classifier(trained_arrays).move_to_device("cuda").compute_logits(pixels)
    assert (logits.argmax(axis=1) == dataset.labels).mean() >= 0.9
    assert_close_to_cpu(logits, deserialize_classifier(trained_arrays).compute_logits(pixels))


def test_streamed_logits_match_cpu(trained_arrays):
    pixels, _ = build_spot_dataset(2000, 2, 64)
    (logits,) = compute_streamed_logits([trained_arrays], np.array_split(pixels, 37))
    assert_close_to_cpu(logits, deserialize_classifier(trained_arrays).compute_logits(pixels))


def test_classifier_falls_back_to_float32_on_overflow(trained_arrays):
    pixels, _ = build_spot_dataset(8, 2, 64)
    arrays = trained_arrays | {"backbone.0.weight": trained_arrays["backbone.0.weight"] * 1e6}
    logits = deserialize_classifier(arrays).move_to_device("cuda").compute_logits(pixels)
    assert_close_to_cpu(logits, deserialize_classifier(arrays).compute_logits(pixels))


def test_grad_cam_matches_cpu(trained_arrays):
    pixels, _ = build_spot_dataset(2, 2, 64)
    network = deserialize_classifier(trained_arrays)
    expected = network.compute_grad_cam(pixels[1], 1)
    assert_close_to_cpu(network.move_to_device("cuda").compute_grad_cam(pixels[1], 1), expected)


def test_gate_probabilities_match_cpu(tmp_path, trained_arrays):
    pixels, _ = build_spot_dataset(100, 2, 64)
    gate_path = tmp_path / "gate.safetensors"
    save_file(trained_arrays, gate_path)
    probabilities = compute_gate_probabilities(gate_path, pixels, "cuda")
    assert_close_to_cpu(probabilities, compute_gate_probabilities(gate_path, pixels, "cpu"))


def test_nucleus_segmentation_matches_cpu():
    rgb = draw_test_tissue(0, (1400, 900))
    labels = segment_nuclei(rgb, 0.5, device="cuda")
    expected = segment_nuclei(rgb, 0.5, device="cpu")
    print(f"{labels.max()} nuclei, {expected.max()} on the CPU")
    assert labels.max() == pytest.approx(expected.max(), rel=0.01)
    assert ((labels > 0) == (expected > 0)).mean() > 0.999


def test_nucleus_training_matches_cpu(monkeypatch):
    labels = np.zeros((512, 512), np.int32)
    rng = np.random.default_rng(0)
    rgb = draw_tissue((512, 512), 0.25, Morphology(), Stain(), rng, has_edge=False, labels=labels)
    examples = [TrainingExample(rgb, labels.astype(np.uint16), 0.25)]

    def run_training(expected_device):
        torch.manual_seed(0)
        network = NucleusNet()
        losses = list(run_training_steps(network, examples, step_count=40, learning_rate=3e-3))
        assert next(network.parameters()).device.type == expected_device
        return np.array(losses)

    cuda_losses = run_training("cuda")
    monkeypatch.setattr(devices, "list_accelerators", lambda: ())
    assert cuda_losses[-5:].mean() < cuda_losses[0] / 2
    assert_close_to_cpu(cuda_losses, run_training("cpu"), 0.1)
