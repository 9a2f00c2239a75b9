"""The MIL trainer with built-in and custom heads."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from molpath_platform.methods.attention_mil import AttentionMil
from molpath_platform.methods.base import Patient, Target
from molpath_platform.methods.common.linear import tune_ridge
from molpath_platform.methods.common.spill import SpillFile
from molpath_platform.methods.mil.batch import HeadOutput, TileBatch
from molpath_platform.methods.mil.method import MilMethod
from molpath_platform.methods.mil.network import MilNetwork
from molpath_platform.methods.mil.tiles import TileSet, sample_tiles
from molpath_platform.methods.mil.training import Trainer
from molpath_platform.methods.registry import METHODS
from molpath_platform.methods.transformer_mil import TransformerMil
from molpath_platform.stats.roc import compute_auc
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.methods.mil_helpers import (
    build_patient,
    build_training_data,
    predict_slides,
    simulate_noise_slide,
)


def load_documented_method():
    text = (REPOSITORY_ROOT / "docs" / "studies.md").read_text()
    source = re.search(r"# Your own MIL head\n.*?```python\n(.*?)```", text, re.DOTALL)[1]
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return namespace["MaxPool"]()


class FunctionMethod(MilMethod):
    """A method whose head passes the batch and a linear layer's outputs to `build_output`."""

    def __init__(self, build_output, window_tiles=None, parameter_name="weights"):
        self.build_output = build_output
        self.window_tiles = window_tiles
        self.parameter_name = parameter_name

    def describe(self, options):
        return "A test head."

    def build_head(self, feature_count, output_count, options):
        weights = torch.nn.Parameter(torch.zeros(feature_count, output_count))
        head = torch.nn.Module()
        head.register_parameter(self.parameter_name, weights)
        head.forward = lambda batch: self.build_output(batch, batch.features @ weights)
        return head

    def get_window_tiles(self, options):
        return self.window_tiles


def simulate_sparse_slide(seed):
    """Simulate a slide with a zero mean. An odd `seed` gives one tile an outlying feature."""
    slide = simulate_noise_slide(seed, 3, 4 + seed // 2 % 5)
    slide.values[0, 0] += 6 * (seed % 2)
    slide.values[:] -= slide.values.mean(axis=0) + np.random.default_rng(seed).normal(0, 0.1, 4)
    return slide


@pytest.fixture(scope="module")
def slides():
    return [simulate_sparse_slide(seed) for seed in range(80)]


def test_documented_head_learns_a_sparse_signal(slides):
    method = load_documented_method()
    options = method.Options()
    arrays = method.fit(build_training_data(slides), options).arrays
    test_slides = [simulate_sparse_slide(seed) for seed in range(100, 200)]
    logits = np.array(
        [predict_slides(method, arrays, [slide], options).patient for slide in test_slides]
    )
    assert compute_auc(np.arange(100) % 2 == 1, logits[:, 1] - logits[:, 0]) > 0.9
    combined = predict_slides(method, arrays, test_slides[:3], options)
    np.testing.assert_allclose(combined.slides, logits[:3])


def test_documented_head_runs_in_a_project(project, monkeypatch):
    monkeypatch.setitem(METHODS, "max_pool", load_documented_method())
    project.config["studies"]["kind"] |= {"method": "max_pool", "options": {"epochs": 1}}
    project.run_successfully()
    assert project.get_metric("kind") > 0.9
    assert project.query_scalar("SELECT count(*) FROM tile_predictions") == project.query_scalar(
        "SELECT sum(n_tiles) FROM slide_predictions"
    )


@pytest.mark.parametrize("method", [AttentionMil(), TransformerMil(), load_documented_method()])
def test_held_out_outputs_equal_predictions(method, slides):
    """Training pads and pools batches of bags, and prediction scores one slide at a time."""
    first_slides = slides[:16]
    second_slides = slides[16:32]
    patient_slides = list(zip(first_slides, second_slides, strict=True))
    training = build_training_data(first_slides)
    training = replace(
        training,
        patients=[build_patient(pair) for pair in patient_slides],
        target=Target("number", 100 + 5 * training.target.values, training.target.events),
        splits=training.splits[:1],
    )
    options = method.Options(epochs=3, learning_rate=0.01)
    result = method.fit(training, options)
    training_indices, validation_indices = training.splits[0]
    expected = [
        predict_slides(method, result.arrays, patient_slides[index], options).patient
        for index in validation_indices
    ]
    np.testing.assert_allclose(result.held_out[validation_indices], expected, atol=1e-3)
    assert np.isnan(result.held_out[training_indices]).all()
    # The head contributes, so the comparison is not between two ridge models.
    patient_means = np.array([patient.mean for patient in training.patients])
    ridge = tune_ridge(patient_means, training.target, training.splits, None)
    assert np.nanmax(np.abs(result.held_out - ridge.held_out)) > 0.1


@pytest.mark.parametrize("method", [AttentionMil(), TransformerMil()])
def test_diverged_training_returns_the_ridge_model(method, slides):
    training = build_training_data(slides[:24])
    result = method.fit(training, method.Options(learning_rate=1e6, patience=1))
    patient_means = np.array([patient.mean for patient in training.patients])
    ridge = tune_ridge(patient_means, training.target, training.splits, None)
    np.testing.assert_allclose(result.held_out, ridge.held_out, atol=1e-3)


def test_attention_arrays_keep_their_released_names_and_shapes(slides):
    options = AttentionMil.Options(epochs=1, hidden=5)
    arrays = AttentionMil().fit(build_training_data(slides[:16]), options).arrays
    assert {name: values.shape for name, values in arrays.items()} == {
        "project": (2, 4, 5),
        "project_bias": (2, 1, 5),
        "gates": (2, 5, 10),
        "gates_bias": (2, 1, 10),
        "attend": (2, 5, 1),
        "head": (2, 5, 2),
        "linear": (2, 4, 2),
        "linear_bias": (2, 1, 2),
        "centre": (4,),
        "spread": (4,),
        "offset": (1,),
        "unit": (1,),
    }


@pytest.mark.parametrize("kind", ["classes", "number", "survival"])
@pytest.mark.parametrize("method", [AttentionMil(), TransformerMil()])
def test_training_steps_read_nothing_from_the_device(method, kind, slides):
    """A tensor on the meta device has no data, so reading a value from it raises an error."""
    options = method.Options(batch_patients=2)
    classes = ("a", "b") if kind == "classes" else ()
    target = Target(kind, np.arange(16) % 2, np.arange(16) % 3 > 0, classes)
    network = MilNetwork(
        lambda *sizes: method.build_head(*sizes, options),
        torch.zeros(4, target.n_outputs),
        torch.zeros(1, target.n_outputs),
        is_windowed=True,
    ).to("meta")
    bags = [[TileSet.from_slide(slide, 8)] for slide in slides[:16]]
    statistics = torch.ones(4, device="meta")
    trainer = Trainer(bags, target, statistics, statistics, options)
    trainer.train_epoch(network, torch.optim.SGD(network.parameters()), np.arange(16))
    assert all(parameter.grad.is_meta for parameter in network.parameters())


def test_batch_describes_bags_slides_and_windows():
    with_xy = TileSet.from_slide(simulate_noise_slide(0, 1, 4), 2)
    without_xy = TileSet.from_slide(replace(simulate_noise_slide(1, 1, 1), xy=None), 2)
    batch = TileBatch([[with_xy, without_xy], [without_xy]], torch.zeros(4), torch.ones(4))
    tile_index = torch.arange(6)
    assert batch.slide_index.tolist() == [0, 0, 0, 0, 1, 2]
    assert batch.has_position.tolist() == [True] * 4 + [False] * 2
    assert batch.positions[:, 0].tolist() == [0, 1, 2, 3, 0, 0]
    assert batch.bags.pad(tile_index, -1).tolist() == [[0, 1, 2, 3, 4], [5, -1, -1, -1, -1]]
    assert batch.bags.mask.sum(dim=1).tolist() == [5, 1]
    assert batch.windows.pad(tile_index, -1).tolist() == [[0, 1], [2, 3], [4, -1], [5, -1]]
    assert torch.equal(batch.windows.pack(batch.windows.pad(batch.features)), batch.features)


def test_slides_are_read_once_across_fits(slides):
    read_slide_ids = []

    def record_reads(bag):
        def load_features():
            read_slide_ids.append(bag.slide_id)
            return bag.load_features()

        return replace(bag, load_features=load_features)

    patient = Patient("patient", [record_reads(bag) for bag in build_patient(slides[:2]).slides])
    for _ in range(2):
        assert sum(map(len, sample_tiles(patient, 20, None, 0, SpillFile()))) == 20
    assert read_slide_ids == ["0", "1"]


@pytest.mark.parametrize(
    ("method", "has_tiles"),
    [
        (FunctionMethod(lambda batch, tiles: HeadOutput(bags=batch.bags.average(tiles))), False),
        (FunctionMethod(lambda batch, tiles: HeadOutput(tiles=tiles), window_tiles=1), True),
    ],
)
def test_tile_outputs_and_attention_are_optional(method, has_tiles, slides):
    options = method.Options(epochs=1)
    arrays = method.fit(build_training_data(slides[:16]), options).arrays
    result = predict_slides(method, arrays, slides[:2], options)
    assert result.attention is None
    assert (result.tiles is not None) == has_tiles
    np.testing.assert_allclose(result.patient, result.slides.mean(axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (FunctionMethod(lambda batch, tiles: tiles), "must return a HeadOutput"),
        (FunctionMethod(lambda batch, tiles: HeadOutput()), "with `bags` or `tiles`"),
        (FunctionMethod(lambda batch, tiles: HeadOutput(tiles[:1])), r"`bags` of shape \(1, 2\)"),
        (FunctionMethod(lambda batch, tiles: HeadOutput(tiles=tiles / 0)), "loss .* is nan"),
        (FunctionMethod(lambda batch, tiles: HeadOutput(tiles), 4), "get_window_tiles"),
        (FunctionMethod(None, parameter_name="offset"), "reserved names: offset"),
    ],
)
def test_invalid_head_is_rejected(method, message, slides):
    with pytest.raises(ValueError, match=message):
        method.fit(build_training_data(slides[:16]), method.Options())


def test_importing_mil_methods_loads_neither_torch_nor_scipy():
    script = (
        "import sys, molpath_platform.methods.attention_mil, "
        "molpath_platform.methods.transformer_mil; print({'torch', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
