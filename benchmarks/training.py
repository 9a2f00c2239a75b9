"""Time and memory of training, against plain PyTorch, scikit-learn and the size of the input."""

import os
import time
import tracemalloc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from benchmarks.common import BenchmarkContext, TableRow, TableRows, measure_min_time
from molpath_platform.devices import configure_malloc
from molpath_platform.methods.attention_mil import AttentionMil
from molpath_platform.methods.base import Bag, Patient, Target, TrainingData
from molpath_platform.methods.common import svm
from molpath_platform.methods.multiscale_svm.method import MultiscaleSvm
from molpath_platform.methods.multiscale_svm.options import BALANCED_VARIANT, LINEAR_VARIANT
from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.networks.classifier import autocast_float16, build_classifier
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.networks.training import train_classifier
from molpath_platform.slides.features import Features, read_features
from molpath_platform.slides.tile_store import StoredTiles, store_tiles

# The paper trains on 26,000 tiles. The time of scikit-learn's SVC is quadratic in this count.
_SVM_TILE_COUNT = int(os.environ.get("MOLPATH_SVM_TILES", 26_000))
_NETWORK_TILE_COUNT = 384
_BATCH_SIZE = 64
# The shape of the TCGA-BRCA region features.
_BRCA_PATIENT_COUNT = 855
_BRCA_SLIDE_SHAPE = (31, 192)


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with a row for each method or solver."""
    yield ["Step", "MolPath", "Reference", "Ratio", "Target", "Accuracy of each"]
    yield _benchmark_mil_memory()
    yield _benchmark_multiscale_svm(context.directory)
    yield _benchmark_network(context)
    yield _benchmark_svm()


def _build_training_data(bags: Sequence[Bag], labels: np.ndarray, split_count: int) -> TrainingData:
    """Build one patient for each of `bags`, and up to five inner splits."""
    indices = np.arange(len(bags))
    classes = tuple(map(str, range(labels.max() + 1)))
    folds = np.random.default_rng(0).permutation(indices % 5)
    return TrainingData(
        [Patient(bag.slide_id, [bag]) for bag in bags],
        Target("classes", labels, indices < 0, classes),
        [(indices[folds != fold], indices[folds == fold]) for fold in range(split_count)],
        seed=0,
    )


def _benchmark_mil_memory() -> TableRow:
    """Measure how the peak of NumPy's allocations grows with the cohort."""
    options = AttentionMil.Options(epochs=1)
    values = np.random.default_rng(0).standard_normal((2000, 1536), np.float32)

    def measure_peak_mb(patient_count: int) -> float:
        bags = [
            Bag(str(index), "", len(values), values[index], lambda: Features(values))
            for index in range(patient_count)
        ]
        training = _build_training_data(bags, np.arange(patient_count) % 2, 1)
        tracemalloc.start()
        AttentionMil().fit(training, options)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes / 1e6

    measure_peak_mb(10)  # Imports the trainer.
    patient_mb = (measure_peak_mb(320) - measure_peak_mb(160)) / 160
    sample_mb = values[: options.max_tiles].nbytes / 1e6
    return [
        "`attention_mil`: memory for each further patient, against the size of their sampled tiles",
        f"{patient_mb:.2f} MB",
        f"{sample_mb:.2f} MB",
        f"{patient_mb / sample_mb:.0%}",
        "at most 50%",
        "",
    ]


def _benchmark_multiscale_svm(directory: Path) -> TableRow:
    """Time the three final models of a study, and count how often a slide is read."""
    tile_count, feature_count = _BRCA_SLIDE_SHAPE
    rng = np.random.default_rng(0)
    labels = rng.choice(4, _BRCA_PATIENT_COUNT, p=[0.18, 0.09, 0.5, 0.23])
    class_means = 0.2 * rng.normal(size=(4, feature_count))
    spectrum = np.arange(1, feature_count + 1) ** -0.5
    read_paths = []

    def load_features(path: Path) -> Features:
        read_paths.append(path)
        return read_features(path)

    bags = []
    for index, label in enumerate(labels):
        patient_mean = class_means[label] + rng.normal(size=feature_count)
        values = (patient_mean + rng.normal(size=_BRCA_SLIDE_SHAPE)) * spectrum
        path = directory / f"{index}.npy"
        np.save(path, values)
        bags.append(
            Bag(str(index), "", tile_count, values.mean(axis=0), partial(load_features, path))
        )
    training = _build_training_data(bags, labels, 5)
    binary_training = _build_training_data(bags, labels.clip(0, 1), 5)
    fit = partial(MultiscaleSvm().fit, options=MultiscaleSvm.Options())
    start_s = time.perf_counter()
    held_out = fit(training).held_out
    for variant in (LINEAR_VARIANT, BALANCED_VARIANT):
        fit(replace(binary_training, variant=variant))
    duration_s = time.perf_counter() - start_s
    assert held_out is not None
    return [
        f"`multiscale_svm`: the three final models of {len(bags)} slides of {tile_count} by "
        f"{feature_count}, with {len(read_paths) / len(bags):g} read(s) of a slide",
        f"{duration_s:.1f} s",
        "",
        "",
        "",
        f"{(held_out.argmax(axis=1) == labels).mean():.3f}",
    ]


def _benchmark_network(context: BenchmarkContext) -> TableRow:
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(_NETWORK_TILE_COUNT, 128, 128, 3), dtype=np.uint8)
    labels = np.arange(_NETWORK_TILE_COUNT) % 4
    store_path = context.directory / "tiles.rgb"
    store_tiles(store_path, [pixels])
    stored_tiles = StoredTiles(store_path, 128)
    settings = TransferCnn().build_training_config(TransferCnn.Options(epochs=1))
    network = build_classifier("resnet50", "dense", 4, 128).move_to_device()
    device = network.mean.device
    torch_optimizer = settings.build_optimizer(network)
    images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).float()
    targets = torch.from_numpy(labels).to(device)

    def train_with_plain_loop() -> float:
        for indices in torch.arange(_NETWORK_TILE_COUNT).split(_BATCH_SIZE):
            with autocast_float16(device):
                logits = network.train()(images[indices])
                loss = torch.nn.functional.cross_entropy(logits, targets[indices])
            torch_optimizer.zero_grad()
            loss.backward()
            torch_optimizer.step()
        return loss.item()  # Reading the loss waits for the device to finish.

    def train_with_molpath() -> None:
        training_tiles = TileDataset([stored_tiles], labels)
        validation_tiles = TileDataset([pixels[:4]], labels[:4])
        train_classifier(network, training_tiles, validation_tiles, settings, seed=0)

    configure_malloc()
    reference_s = measure_min_time(train_with_plain_loop, repeat_count=2, clock=time.perf_counter)
    molpath_s = measure_min_time(train_with_molpath, repeat_count=2, clock=time.perf_counter)
    return [
        f"Train ResNet-50 on {_NETWORK_TILE_COUNT} tiles, against a plain PyTorch loop",
        f"{molpath_s:.1f} s",
        f"{reference_s:.1f} s",
        f"{reference_s / molpath_s:.0%}",
        "90%",
        "",
    ]


def _simulate_features(tile_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (tile_count, 2304) features with a decaying spectrum, and labels of four classes.

    The class separation gives about the paper's tile accuracy of 0.6.
    """
    rng = np.random.default_rng(0)
    labels = rng.choice(4, tile_count, p=[0.5, 0.23, 0.18, 0.09])
    spectrum = np.tile(np.arange(1, 769) ** -0.5, 3)
    noise = rng.standard_normal((tile_count, 2304), np.float32)
    class_means = 0.04 * rng.normal(size=(4, 2304))
    return ((noise + class_means[labels]) * spectrum).astype(np.float32), labels


def _benchmark_svm() -> TableRow:
    features, labels = _simulate_features(_SVM_TILE_COUNT * 9 // 7)
    training_features, test_features = np.split(features, [_SVM_TILE_COUNT])
    training_labels, test_labels = np.split(labels, [_SVM_TILE_COUNT])
    gamma = 1 / float(features.var(axis=0).sum())
    predictions = []

    def fit_and_predict_with_molpath() -> None:
        kernel = svm.compute_gram_matrix(training_features, gamma)
        coefficients, _ = svm.solve_rbf(
            kernel, training_labels, 4, np.arange(_SVM_TILE_COUNT), 1.0, 0
        )
        del kernel
        margins = svm.compute_margins(test_features, training_features, coefficients, gamma)
        predictions.append(margins.argmax(axis=1))

    def fit_and_predict_with_sklearn() -> None:
        classifier = OneVsRestClassifier(SVC(gamma=gamma, cache_size=3000))
        classifier.fit(training_features, training_labels)
        predictions.append(classifier.predict(test_features))

    molpath_s, reference_s = (
        measure_min_time(function, repeat_count=1, clock=time.perf_counter)
        for function in (fit_and_predict_with_molpath, fit_and_predict_with_sklearn)
    )
    accuracies = [(predicted == test_labels).mean() for predicted in predictions]
    return [
        f"Fit and predict, {_SVM_TILE_COUNT:,} by 2,304, against `SVC`",
        f"{molpath_s:.1f} s",
        f"{reference_s:.0f} s",
        f"{reference_s / molpath_s:.0f}x",
        "5x",
        " and ".join(f"{accuracy:.3f}" for accuracy in accuracies),
    ]
