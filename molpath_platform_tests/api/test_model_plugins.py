"""Tests of naming the plugins of an exported model."""

import json
import sys

import pytest

from molpath_platform import MolPathError, load_model, open_project
from molpath_platform_tests.helpers.commands import invoke_cli

METHOD_NAME = "lab_probe:LabProbe"
METHOD_SOURCE = """
from molpath_platform.methods.linear_probe import LinearProbe

class LabProbe(LinearProbe):
    pass
"""


def test_method_plugin_is_imported_only_when_named(project, tmp_path, monkeypatch, capsys):
    (project.root / "lab_probe.py").write_text(METHOD_SOURCE)
    project.add_study("kind", method=METHOD_NAME).run_successfully()
    path = project.root / "new" / "0100.h5"
    model = open_project(project.root).load_model("kind")
    expected = model.predict(path)[0].scores
    model.export(tmp_path / "export")
    exported = load_model(tmp_path / "export", project_directory=project.root)
    assert exported.predict(path)[0].scores == expected

    (project.root / "lab_probe.py").copy_into(tmp_path)
    monkeypatch.chdir(tmp_path)
    del sys.modules["lab_probe"]
    with pytest.raises(MolPathError, match=f"^method: .*{METHOD_NAME}"):
        invoke_cli("predict", "export", path)
    assert "lab_probe" not in sys.modules
    assert invoke_cli("predict", "export", path, "--method", METHOD_NAME, "--json") == 0
    assert json.loads(capsys.readouterr().out)[0]["scores"] == expected
