"""Which preset and stain a config selects, and what stored and exported models keep."""

import json
import shutil

import pytest
from transformers import Dinov2Config, Dinov2Model

from molpath_platform.api.scaffold import create_project
from molpath_platform.assets import encoder_defaults
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.assets.project import load_project
from molpath_platform.encoders import presets
from molpath_platform.encoders.selection import select_weights
from molpath_platform.encoders.settings import EncoderSettings
from molpath_platform.errors import ConfigError
from molpath_platform_tests.encoders.stand_ins import save_timm_model
from molpath_platform_tests.encoders.test_plugin_export import PREDICTIONS_QUERY, invoke_command
from molpath_platform_tests.helpers.project_builder import ProjectBuilder


def plan_study(root, study=None, **config):
    """Return the preset and the stain of a project's study, or of its cohort if it has none."""
    project = ProjectBuilder(root, cohorts={"train": {"slides": "."}}, **config)
    if study is not None:
        project.add_study("kind", **study)
    plan = AssetPlan(load_project(project.save().root))
    (spec,) = plan.input_specs.values()
    weights = plan.encoders.get(getattr(spec, "encoder", None))
    return weights and weights.preset_name, plan.tilings[spec.tiling].stain


@pytest.mark.parametrize(
    ("config", "study", "expected"),
    [
        ({}, {}, (None, "macenko")),
        ({"encoder": "uni"}, None, ("uni", "none")),
        ({"encoder": "kaiko-ai/midnight@abc"}, {}, ("midnight", "none")),
        ({}, {"encoder": "hf-hub:paige-ai/Virchow"}, ("virchow", "none")),
        ({"encoder": "uni", "tiles": {"stain": "macenko"}}, None, ("uni", "macenko")),
        ({"encoder": "uni", "tiles": {"stain": "macenko"}}, {}, ("uni", "macenko")),
        ({"encoder": "uni"}, {"tiles": {"stain": "reinhard"}}, ("uni", "reinhard")),
        ({"encoder": "uni"}, {"method": "morphometric_subtypes", "target": []}, (None, "macenko")),
        ({"encoder": "./weights", "encoder_preset": "virchow2"}, {}, ("virchow2", "none")),
        ({"encoder": "./weights"}, {"encoder_preset": "hibou-b"}, ("hibou-b", "none")),
        ({"encoder": "./a", "encoder_preset": "uni"}, {"encoder": "./b"}, (None, "macenko")),
        ({"encoder": "./uni", "encoder_preset": "none"}, {}, (None, "macenko")),
    ],
)
def test_preset_and_stain(tmp_path, config, study, expected):
    assert plan_study(tmp_path, study, **config) == expected


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ({"stain": "macenko", "weights": "a+prov-gigapath"}, ("prov-gigapath", "macenko")),
        ({"stain": "reinhard", "weights": "a"}, (None, "reinhard")),
    ],
)
def test_pinned_model_keeps_its_stain_and_preset(tmp_path, monkeypatch, signature, expected):
    monkeypatch.setattr(encoder_defaults, "_load_signature", lambda directory: signature)
    assert plan_study(tmp_path, {"model": "abc"}, encoder="prov-gigapath") == expected


def test_preset_follows_a_link_or_the_hub_cache(tmp_path):
    snapshot = tmp_path / "models--owkin--phikon-v2" / "snapshots" / "2ae989a"
    snapshot.mkdir(parents=True)
    (tmp_path / "weights").mkdir()
    (tmp_path / "uni").symlink_to(tmp_path / "weights")
    assert select_weights(tmp_path, str(snapshot)).preset_name == "phikon-v2"
    assert select_weights(tmp_path, "uni").preset_name == "uni"
    assert select_weights(tmp_path, "weights", "none") == select_weights(tmp_path, "weights")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"encoder_preset": "vircow2"}, "no preset 'vircow2'.*virchow2"),
        ({"encoder": "lab:build", "encoder_preset": "uni"}, "is a plugin"),
        ({"encoder": "card"}, "Set this key to h-optimus-1, or to none"),
        ({"encoder": "giant"}, "Set this key to midnight, or to none"),
    ],
)
def test_wrong_or_missing_preset_is_a_config_error(tmp_path, config, message):
    for name, file_name, text in (
        ("card", "README.md", 'timm.create_model("hf-hub:bioptimus/H-optimus-1")'),
        ("giant", "config.json", '{"model_type": "dinov2", "use_swiglu_ffn": true}'),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / file_name).write_text(text)
    with pytest.raises(ConfigError, match=f"encoder_preset: .*{message}"):
        plan_study(tmp_path, {}, **config)


@pytest.mark.parametrize(
    ("accelerators", "expected"),
    [
        ([], ("timm/vit_small_patch16_224.dino", "macenko")),
        (["cuda:0"], ("kaiko-ai/midnight", "none")),
    ],
)
def test_init_pairs_its_encoder_with_its_stain(tmp_path, monkeypatch, accelerators, expected):
    monkeypatch.setattr("molpath_platform.api.scaffold.list_accelerators", lambda: accelerators)
    create_project(tmp_path)
    project = load_project(tmp_path)
    (tiles,) = AssetPlan(project).tilings.values()
    assert (project.config.encoder, tiles.stain) == expected


def test_only_embeddings_that_release_0_1_0_did_not_compute_have_a_tag():
    def format_version(pooling, preset=None):
        mean_and_std = (presets.IMAGENET_MEAN, presets.IMAGENET_STD)
        return EncoderSettings(pooling, *mean_and_std, 224, preset=preset).format_version("a")

    assert format_version("head") == format_version("class") == format_version("mean") == "a"
    assert format_version("class_and_mean", "midnight") == "a"
    assert format_version("class", "hibou-b") == "a+hibou-b"


def build_study_project(root, **config):
    project = ProjectBuilder(root, tiles={"size_px": 112, "max_per_slide": 2}, **config)
    project.add_cohort("train", 12, "slides").add_cohort("new", 1, "slides", first_seed=100)
    return project.add_study("kind", apply=["new"])


@pytest.mark.slow
@pytest.mark.usefixtures("stub_figure_rendering")
def test_explicit_preset_is_recorded_pinned_and_guarded_on_export(tmp_path):
    author = build_study_project(tmp_path / "author", encoder="weights", encoder_preset="phikon-v2")
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    Dinov2Model(config).save_pretrained(author.root / "weights")
    author.config["tiles"]["stain"] = "macenko"
    author.run_successfully()
    assert author.query_rows("SELECT preset, input_px, mean, pooling FROM encoders") == [
        ("phikon-v2", 224, list(presets.IMAGENET_MEAN), "class")
    ]
    expected = pytest.approx(author.query_scalar(PREDICTIONS_QUERY), abs=1e-5)

    # The study now has the preset's default, but its pinned model was trained with Macenko.
    del author.config["tiles"]["stain"]
    version = author.query_scalar("SELECT DISTINCT model_version FROM models")
    author.config["studies"]["kind"]["model"] = version
    assert author.run_successfully().slides_processed == 0
    assert author.query_scalar(PREDICTIONS_QUERY) == expected

    export_directory = tmp_path / "export"
    assert invoke_command(author, "export", "model", "kind", export_directory).exit_code == 0
    manifest = json.loads((export_directory / "manifest.json").read_bytes())
    assert (manifest["encoder"], manifest["tiles"]["stain"]) == ("owkin/phikon-v2", "macenko")
    assert not (export_directory / "encoder").exists()
    recipient = ProjectBuilder(
        tmp_path / "recipient",
        cohorts={"new": {"slides": "../author/new"}},
        studies={"theirs": {"model": "../export", "apply": "new", "encoder": "./copy"}},
    )
    shutil.copytree(author.root / "weights", recipient.root / "copy")
    recipient.run_successfully()
    assert recipient.query_scalar(PREDICTIONS_QUERY) == expected


@pytest.mark.slow
def test_model_trained_without_a_preset_is_never_fed_its_embeddings(tmp_path):
    project = build_study_project(
        tmp_path / "project", encoder="prov-gigapath", encoder_preset="none"
    )
    stored_arguments = {"img_size": 224, "patch_size": 16}
    save_timm_model(
        project.root / "prov-gigapath", "vit_giant_patch14_dinov2", stored_arguments, {}
    )
    project.run_successfully()
    expected = pytest.approx(project.query_scalar(PREDICTIONS_QUERY), abs=1e-5)
    export_directory = tmp_path / "export"
    assert invoke_command(project, "export", "model", "kind", export_directory).exit_code == 0

    del project.config["encoder_preset"]
    version = project.query_scalar("SELECT DISTINCT model_version FROM models")
    project.config["studies"]["kind"]["model"] = version
    assert project.run_successfully().slides_processed == 0
    assert project.query_scalar(PREDICTIONS_QUERY) == expected

    manifest_path = export_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_bytes())
    del manifest["encoder_preset"]  # As release 0.1.0 wrote it.
    manifest_path.write_text(json.dumps(manifest))
    result = invoke_command(project, "predict", export_directory, project.root / "new", "--json")
    assert json.loads(result.stdout)[0]["confidence"] == expected

    project.config["encoder_preset"] = "prov-gigapath"
    assert "+prov-gigapath, not " in " ".join(project.run().errors.values())
