"""Compare presets and image-text models, on small stand-ins, with their makers' computation."""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms

from molpath_platform.encoders.plugin import find_encoder_plugin
from molpath_platform.encoders.pretrained import Encoder
from molpath_platform.encoders.settings import resolve_settings
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import ConfigError
from molpath_platform_tests.encoders.stand_ins import (
    SWIGLU,
    compute_hibou_embeddings,
    randomize_parameters,
    save_hibou,
    save_timm_model,
)
from molpath_platform_tests.encoders.test_encoder import (
    TILES,
    assert_embeddings_match,
    normalize_tiles,
)
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT

BIOPTIMUS = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
CLIP = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = TOWER | {"image_size": 224, "patch_size": 32}
TEXT = TOWER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}


def test_uni(tmp_path):
    arguments = {"init_values": 1e-5, "dynamic_img_size": True}
    network = save_timm_model(tmp_path, "vit_large_patch16_224", {}, arguments)
    assert_embeddings_match(Weights("MahmoodLab/UNI", tmp_path), network(normalize_tiles()))
    with pytest.raises(ConfigError, match=r"ls1\.gamma.*name it in `encoder_preset`"):
        Encoder(Weights("weights", tmp_path))


def test_virchow(tmp_path):
    stored = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True}
    tokens = save_timm_model(tmp_path, "vit_huge_patch14_224", stored, SWIGLU)(normalize_tiles())
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], -1)
    assert_embeddings_match(Weights("weights", tmp_path, preset="virchow"), expected)


def test_h0_mini(tmp_path):
    stored = {"img_size": 224, "mlp_ratio": 5.33334, "global_pool": ""}
    network = save_timm_model(tmp_path, "vit_base_patch14_reg4_dinov2", stored, SWIGLU)
    expected = network(normalize_tiles(*BIOPTIMUS))[:, 0]
    assert_embeddings_match(Weights("bioptimus/H0-mini", tmp_path), expected)


def test_h_optimus_1(tmp_path):
    arguments = {"init_values": 1e-5, "dynamic_img_size": False}
    network = save_timm_model(
        tmp_path, "vit_giant_patch14_reg4_dinov2", {"img_size": 224}, arguments
    )
    expected = network(normalize_tiles(*BIOPTIMUS))
    assert_embeddings_match(Weights("bioptimus/H-optimus-1", tmp_path), expected)


@pytest.mark.parametrize(("side_px", "tolerance"), [(256, 1e-4), (224, 1e-2)])
def test_prov_gigapath_resizes_and_crops(tmp_path, side_px, tolerance):
    stored = {"img_size": 224, "patch_size": 16}
    network = save_timm_model(tmp_path, "vit_giant_patch14_dinov2", stored, {})
    images = [Image.fromarray(tile).resize((side_px, side_px)) for tile in TILES]
    transform = transforms.Compose(
        [
            transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    expected = network(torch.stack([transform(image) for image in images])).detach().numpy()
    actual = Encoder(Weights("prov-gigapath", tmp_path)).embed(np.stack(images))
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


def test_hibou_keeps_its_registers_without_its_code(tmp_path):
    images = normalize_tiles((0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816))
    expected = compute_hibou_embeddings(save_hibou(tmp_path), images)
    assert_embeddings_match(Weights("histai/hibou-L", tmp_path), expected)
    with pytest.raises(ConfigError, match=r"auto_map.*encoder_preset"):
        Encoder(Weights("weights", tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["auto_map"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=r"would ignore the tensor embeddings\.register_tokens"):
        Encoder(Weights("weights", tmp_path))


@pytest.mark.parametrize(
    ("family", "normalization", "pooling"),
    [("CLIP", CLIP, "projection"), ("Siglip", (0.5, 0.5), "pooler")],
)
def test_image_text_model_returns_its_image_features(tmp_path, family, normalization, pooling):
    config = getattr(transformers, f"{family}Config")(vision_config=VISION, text_config=TEXT)
    network = randomize_parameters(getattr(transformers, f"{family}Model")(config))
    network.save_pretrained(tmp_path)
    expected = network.get_image_features(normalize_tiles(*normalization)).pooler_output
    weights = Weights("plip", tmp_path)
    assert_embeddings_match(weights, expected)
    assert resolve_settings(weights, tmp_path).format_version("digest") == f"digest+{pooling}"

    processor = {"image_processor": {"image_mean": BIOPTIMUS[0], "image_std": BIOPTIMUS[1]}}
    (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    expected = network.get_image_features(normalize_tiles(*BIOPTIMUS)).pooler_output
    assert_embeddings_match(weights, expected)


@pytest.mark.parametrize(
    ("class_name", "normalization", "output_name"),
    [
        ("CLIPVisionModel", CLIP, "pooler_output"),
        ("CLIPVisionModelWithProjection", CLIP, "image_embeds"),
        ("SiglipVisionModel", (0.5, 0.5), "pooler_output"),
    ],
)
def test_vision_tower_alone(tmp_path, class_name, normalization, output_name):
    model_class = getattr(transformers, class_name)
    network = randomize_parameters(model_class(model_class.config_class(**VISION)))
    network.save_pretrained(tmp_path)
    expected = network(normalize_tiles(*normalization))[output_name]
    assert_embeddings_match(Weights("tower", tmp_path), expected)


def test_classifier_is_dropped_but_missing_backbone_tensor_is_refused(tmp_path):
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)).eval()
    network.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false}')
    expected = network.vit(normalize_tiles(0, 1)).last_hidden_state[:, 0]
    assert_embeddings_match(Weights("vit", tmp_path), expected)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["vit.layernorm.bias"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=r"has no tensor layernorm\.bias"):
        Encoder(Weights("vit", tmp_path))


@pytest.mark.parametrize(
    ("stored", "loading", "message"),
    [
        ({}, {"init_values": 1.0}, r"would ignore the tensor blocks\.0\.ls1\.gamma"),
        ({"init_values": 1.0}, {"init_values": None}, r"has no tensor blocks\.0\.ls1\.gamma"),
    ],
)
def test_timm_model_with_a_classifier_is_loaded_strictly(tmp_path, stored, loading, message):
    save_timm_model(tmp_path, "vit_tiny_patch16_224", stored, loading, num_classes=3)
    with pytest.raises(ConfigError, match=message):
        Encoder(Weights("vit", tmp_path))


def test_documented_conch_plugin_makes_the_makers_calls(tmp_path, monkeypatch):
    class Conch(torch.nn.Module):
        visual = SimpleNamespace(image_mean=CLIP[0], image_std=CLIP[1])

        def encode_image(self, images, normalize=True, proj_contrast=True):
            assert (images.shape[-1], normalize, proj_contrast) == (448, False, False)
            return images.mean((2, 3))

    def create_model_from_pretrained(name, checkpoint_path):
        assert name == "conch_ViT-B-16"
        assert checkpoint_path.endswith("pytorch_model.bin")
        return Conch(), None

    library = SimpleNamespace(create_model_from_pretrained=create_model_from_pretrained)
    monkeypatch.setitem(sys.modules, "conch.open_clip_custom", library)
    section = (REPOSITORY_ROOT / "docs/encoders.md").read_text().split("### CONCH")[1]
    source = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    (tmp_path / "conch_encoder.py").write_text(source)
    (tmp_path / "pytorch_model.bin").touch()
    actual = Encoder(find_encoder_plugin("conch_encoder:build_conch", tmp_path)).embed(TILES)
    np.testing.assert_allclose(actual, normalize_tiles(*CLIP).mean((2, 3)), atol=1e-2)
