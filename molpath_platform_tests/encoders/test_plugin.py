"""Tests of encoder plugins."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from molpath_platform import plugins
from molpath_platform.encoders.plugin import ENCODER_GROUP, find_encoder_plugin
from molpath_platform.encoders.pretrained import Encoder
from molpath_platform.errors import ConfigError
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

REFERENCE = "my_encoders:build_encoder"
TILES = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
MODULE_TEMPLATE = """
import torch
from molpath_platform.encoders.plugin import EncoderModel
from molpath_platform.errors import SlideError

def raise_error(error):
    raise error

class Network(torch.nn.Module):
    def forward(self, images):
        return {output}

def build_encoder():
    return {model}
"""
IDLE_RUN_SCRIPT = """
import sys
from molpath_platform.cli.app import molpath
try:
    molpath(["run", "--json", "--project", sys.argv[1]])
finally:
    assert not {"torch", "my_encoders"} & sys.modules.keys()
"""


def write_plugin(directory, output="images.mean((2, 3))", model="Network()"):
    (directory / "my_encoders.py").write_text(MODULE_TEMPLATE.format(output=output, model=model))
    return find_encoder_plugin(REFERENCE, directory)


def write_weights(directory, seed):
    generator = torch.Generator().manual_seed(seed)
    state = {"0.weight": torch.randn(16, 3, 8, 8, generator=generator), "0.bias": torch.zeros(16)}
    torch.save(state, directory / "weights.pt")


def write_documented_plugin(directory):
    section = (REPOSITORY_ROOT / "docs/encoders.md").read_text().split("## Your own encoder")[1]
    source = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    (directory / "my_encoders.py").write_text(source)
    write_weights(directory, seed=0)


@pytest.fixture
def plugin_project(tmp_path):
    write_documented_plugin(tmp_path)
    project = ProjectBuilder(tmp_path, encoder=REFERENCE, tiles={"size_px": 112, "stain": "none"})
    return project.add_cohort("new", 1, "slides")


def test_documented_plugin_runs_in_a_worker_and_is_not_imported_when_idle(plugin_project):
    plugin_project.run_cli("run")
    rows = plugin_project.query_rows("SELECT encoder, n_features, reason FROM embeddings")
    assert rows == [(REFERENCE, 16, None)]
    command = [sys.executable, "-c", IDLE_RUN_SCRIPT, str(plugin_project.root)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_edited_source_or_weights_make_embeddings_stale(plugin_project):
    def compute_content():
        plugin_project.run_successfully()
        return plugin_project.query_scalar("SELECT content FROM embeddings")

    contents = [compute_content()]
    assert plugin_project.run_successfully().slides_processed == 0
    write_weights(plugin_project.root, seed=1)
    contents.append(compute_content())
    path = plugin_project.root / "my_encoders.py"
    path.write_text(path.read_text().replace("nn.ReLU", "nn.Tanh"))
    contents.append(compute_content())
    assert len(set(contents)) == 3


def test_exception_fails_the_step_and_caches_no_failure(plugin_project):
    write_plugin(plugin_project.root, output="raise_error(SlideError('no way'))")
    ((step_id, message),) = plugin_project.run().errors.items()
    assert step_id.endswith("/embeddings[new]")
    assert f"plugin {REFERENCE} failed on a batch" in message
    assert "SlideError: no way" in message
    assert not list(plugin_project.root.glob(".molpath/cache/embeddings/*/*"))
    assert plugin_project.query_scalar("SELECT status FROM slides") == "ok"


def test_bare_module_receives_contiguous_pixels_from_0_to_1(tmp_path):
    encoder = Encoder(write_plugin(tmp_path, output="images.view(len(images), -1)"))
    expected = TILES.transpose(0, 3, 1, 2).reshape(3, -1) / 255
    np.testing.assert_allclose(encoder.embed(TILES), expected, atol=1e-6)


def test_encoder_model_sets_normalisation_and_input_size(tmp_path):
    model = "EncoderModel(Network(), mean=(1, 1, 1), std=(2, 2, 2), input_px=4)"
    encoder = Encoder(write_plugin(tmp_path, "images.flatten(1)", model))
    np.testing.assert_allclose(encoder.embed(np.zeros_like(TILES)), np.full((3, 48), -0.5))


def test_batch_size_is_reduced_when_out_of_memory(tmp_path):
    output = "images.mean((2, 3)) if len(images) == 1 else raise_error(torch.OutOfMemoryError())"
    embeddings = Encoder(write_plugin(tmp_path, output)).embed(TILES)
    np.testing.assert_allclose(embeddings, TILES.mean((1, 2)) / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "images"}, r"returned shape \(3, 3, 16, 16\).*shape \(3, features\)"),
        ({"output": "images.mean((2, 3))[:1]"}, r"returned shape \(1, 3\).*shape \(3, 3\)"),
        ({"output": "{}"}, "returned dict for a batch"),
        ({"model": "None"}, "returned NoneType"),
        ({"model": "1 / 0"}, "raised ZeroDivisionError"),
        ({"model": "EncoderModel(Network(), std=(0, 1, 1))"}, "raised .*std must be positive"),
        ({"model": "EncoderModel(Network(), files=['a.pt'])"}, "declares .*no such file"),
    ],
)
def test_invalid_plugin_is_named_in_the_error(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=f"plugin {REFERENCE} {message}"):
        Encoder(write_plugin(tmp_path, **arguments)).embed(TILES)


def test_weights_that_differ_between_calls_are_refused(tmp_path):
    plugin = write_plugin(tmp_path, model="torch.nn.Conv2d(3, 4, 1)")
    pinned_plugin = replace(plugin, version=plugin.compute_version(plugin.load_model()))
    with pytest.raises(ConfigError, match="same weights in every call"):
        pinned_plugin.load_model()


def test_entry_point_is_found_unless_it_has_the_name_of_a_preset(tmp_path, monkeypatch):
    entry_points = {ENCODER_GROUP: {"mine": "lab.encoders:build", "midnight": "lab.other:build"}}
    monkeypatch.setattr(plugins, "list_entry_points", entry_points.get)
    assert find_encoder_plugin("mine", tmp_path).name == "lab.encoders:build"
    for name in ("midnight", "resnet18", "hf-hub:timm/resnet18"):
        assert find_encoder_plugin(name, tmp_path) is None
