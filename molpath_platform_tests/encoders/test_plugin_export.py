"""Tests that an exported model imports only an encoder plugin that its recipient names."""

import json
import shutil
import sys

import pytest
from click.testing import CliRunner

from molpath_platform import plugins
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.assets.project import load_project
from molpath_platform.cli.app import molpath
from molpath_platform.encoders.weights import Weights
from molpath_platform.errors import ConfigError, MolPathError
from molpath_platform_tests.encoders.test_plugin import REFERENCE, write_documented_plugin
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

PREDICTIONS_QUERY = "SELECT confidence FROM patient_predictions WHERE cohort = 'new'"


def invoke_command(project, *arguments):
    arguments = [*map(str, arguments), "--project", str(project.save().root)]
    return CliRunner().invoke(molpath, arguments, catch_exceptions=False)


def test_export_applies_only_where_its_plugin_is_named(tmp_path, monkeypatch):
    author = ProjectBuilder(
        tmp_path / "author", encoder=REFERENCE, tiles={"size_px": 112, "stain": "none"}
    )
    write_documented_plugin(author.root)
    author.add_cohort("train", 12, "slides").add_cohort("new", 1, "slides", first_seed=100)
    author.add_study("kind", apply=["new"]).run_successfully()
    expected = pytest.approx(author.query_scalar(PREDICTIONS_QUERY), abs=1e-5)
    export_directory = tmp_path / "export"
    assert invoke_command(author, "export", "model", "kind", export_directory).exit_code == 0
    manifest_path = export_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_bytes())
    assert manifest["encoder"] == REFERENCE
    assert not [path for path in export_directory.rglob("*") if path.suffix in (".py", ".pt")]

    recipient = ProjectBuilder(tmp_path / "recipient", cohorts={"new": {"slides": "../author/new"}})
    for name in ("my_encoders.py", "weights.pt"):
        shutil.copy(author.root / name, recipient.root)
    advice = f'add `encoder: "{REFERENCE}"`'
    predict_arguments = ("predict", export_directory, author.root / "new", "--json")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "my_encoders")
        with pytest.raises(MolPathError, match=advice):
            invoke_command(recipient, *predict_arguments)
        study = {"model": "../export", "apply": ["new"]}
        recipient.config["studies"] = {"imported": study}
        with pytest.raises(ConfigError, match=advice):
            recipient.run()
        assert "my_encoders" not in sys.modules

    study["encoder"] = REFERENCE
    recipient.run_successfully()
    assert recipient.query_scalar(PREDICTIONS_QUERY) == expected
    (row,) = json.loads(invoke_command(recipient, *predict_arguments).stdout)
    assert row["confidence"] == expected

    # A model name in an export does not select an installed entry point.
    del study["encoder"]
    manifest_path.write_text(json.dumps(manifest | {"encoder": "mine"}))
    monkeypatch.setattr(plugins, "list_entry_points", lambda group: {"mine": REFERENCE})
    assert AssetPlan(load_project(recipient.save().root)).encoders == {"mine": Weights("mine")}
