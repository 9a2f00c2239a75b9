"""Compare encoders with the libraries that define their models."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from molpath_platform import read_tiles
from molpath_platform.config.schema import SMALL_ENCODER
from molpath_platform.devices import get_default_device
from molpath_platform.encoders import presets
from molpath_platform.encoders.pretrained import Encoder
from molpath_platform.encoders.weights import Weights
from molpath_platform.slides.features import read_features
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import draw_test_tissue

TILES = np.stack([draw_test_tissue(seed, (224, 224)) for seed in range(3)])


def normalize_tiles(mean=presets.IMAGENET_MEAN, std=presets.IMAGENET_STD):
    return torch.from_numpy((TILES / 255 - mean) / std).float().permute(0, 3, 1, 2)


def assert_embeddings_match(weights, expected):
    actual = Encoder(weights).embed(TILES)
    expected = expected.detach().numpy()
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


def test_timm_hub_model_matches_timm():
    weights = Weights(SMALL_ENCODER)
    reference = timm.create_model(
        f"local-dir:{weights.fetch_directory()}", pretrained=True, num_classes=0
    )
    assert_embeddings_match(weights, reference.eval()(normalize_tiles()))


def test_transformers_model_returns_class_token():
    from transformers import AutoModel

    weights = Weights("facebook/dinov2-small")
    reference = AutoModel.from_pretrained(weights.fetch_directory())
    assert_embeddings_match(weights, reference(normalize_tiles()).pooler_output)


def test_midnight_preset_on_reduced_model(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=518,
        use_swiglu_ffn=True,
    )
    network = Dinov2Model(config).eval()
    network.save_pretrained(tmp_path)
    tokens = network(normalize_tiles(0.5, 0.5)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    assert_embeddings_match(Weights("kaiko-ai/midnight", tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "register_count"), [("virchow2", 4), ("uni2-h", 8), ("h-optimus-0", 4)]
)
def test_timm_preset_on_reduced_model(tmp_path, monkeypatch, name, register_count):
    architecture = "vit_huge_patch14_224"
    preset = presets.PRESETS[name]
    reduced_size = {"depth": 1, "embed_dim": 48, "num_heads": 2, "reg_tokens": register_count}
    arguments = preset.timm_arguments | reduced_size
    monkeypatch.setitem(presets.PRESETS, name, replace(preset, timm_arguments=arguments))
    layers = {}
    if preset.uses_swiglu:
        layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    network = timm.create_model(architecture, num_classes=0, **arguments, **layers).eval()
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "pretrained_cfg": {"input_size": [3, 224, 224], "num_classes": 0},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = network.forward_features(normalize_tiles(preset.mean, preset.std))
    expected = tokens[:, 0]
    if name == "virchow2":
        expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    assert_embeddings_match(Weights(preset.hub_id, tmp_path), expected)


def test_tiles_are_resized_to_fixed_input_size(tmp_path):
    encoder = Encoder(Weights("vit", save_encoder(tmp_path, "test_vit")))
    assert encoder.embed(TILES).shape == (3, 64)


def test_batch_size_is_reduced_when_out_of_memory(tiny_encoder, monkeypatch):
    encoder = Encoder(Weights("tiny", tiny_encoder))
    expected = encoder.embed(TILES)
    embed_batch = encoder.network.forward

    def embed_single_tile(pixels):
        if len(pixels) > 1:
            raise torch.OutOfMemoryError
        return embed_batch(pixels)

    monkeypatch.setattr(encoder.network, "forward", embed_single_tile)
    np.testing.assert_allclose(encoder.embed(TILES), expected, atol=1e-5)


def test_pipeline_embeds_the_pixels_of_read_tiles(slide_project):
    slide_project.config |= {"studies": {}, "survival": {}, "cohorts": {"new": {"slides": "new"}}}
    slide_project.run_successfully()
    relative_path = slide_project.query_scalar(
        "SELECT file FROM embeddings WHERE slide_id = '0100'"
    )
    features = read_features(slide_project.root / relative_path)
    tiles = read_tiles(slide_project.root / "new" / "0100.svs", features.xy, 112, 0.5, "macenko")
    encoder = Encoder(Weights("tiny", slide_project.root / "tiny"), get_default_device())
    np.testing.assert_allclose(features.values, encoder.embed(tiles), atol=1e-5)
