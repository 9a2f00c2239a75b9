"""Tests of predicting with, and exporting, a loaded model."""

import json
import sys

import polars as pl
import pytest

from molpath_platform import MolPathError, load_model, open_project
from molpath_platform.methods.registry import METHODS
from molpath_platform_tests.helpers.commands import invoke_cli

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


@pytest.fixture
def model(project):
    project.run_successfully()
    return open_project(project.root).load_model("kind")


def test_rows_match_the_warehouse_and_convert_to_polars(project, model, tmp_path):
    (tmp_path / "broken.h5").write_bytes(b"truncated")
    result = model.predict([tmp_path / "broken.h5", str(project.root / "new" / "0100.h5")])
    expected_scores = dict(
        project.query_rows("SELECT class, score FROM patient_scores WHERE patient_id = '0100'")
    )
    assert result[1].scores == pytest.approx(expected_scores) and result.warnings == []
    assert list(result[0].to_dict()) == ["slide", "slide_id", "reason", "simulated"]
    frame = result.to_polars()
    assert frame["score_b"].to_list() == [None, result[1].scores["b"]]
    assert frame["reason"].is_null().to_list() == [False, True]
    assert frame.schema["risk"] == pl.Float64


def test_stale_model_has_a_warning_and_replaced_model_is_not_exported(project, model, tmp_path):
    project.tables["train"]["0000"]["kind"] = "b"
    stale_model = open_project(project.save().root).load_model("kind")
    (warning,) = stale_model.predict(project.root / "new").warnings
    assert "studies/kind/model is not current" in warning
    project.run_successfully()
    with pytest.raises(MolPathError, match="Load its model again"):
        model.export(tmp_path / "export")


def test_invalid_arguments_are_named(project, model):
    for arguments, message in (
        ({"paths": []}, "^paths: is empty"),
        ({"paths": "absent.h5"}, "^paths: .*absent.h5 does not exist"),
        ({"mpp": 500}, "^mpp: "),
        ({"preparation": "frozn"}, "^preparation: .*Did you mean 'frozen'"),
        ({"tolerance": 0.1}, "^tolerance: needs a model of slides"),
        ({"patient_values": {"subtype": "HER2"}}, "^patient_values: .*linear_probe"),
        ({"heat_map_directory": "maps"}, "^heat_map_directory: "),
    ):
        with pytest.raises(MolPathError, match=message):
            model.predict(**{"paths": project.root / "new"} | arguments)


def test_details_of_any_method_with_parts_are_printed(project, model, monkeypatch, capsys):
    method = METHODS["linear_probe"]
    monkeypatch.setattr(method, "parts", ("member",))
    monkeypatch.setattr(method, "get_prediction_details", lambda rows: {"margin": 0.25})
    path = project.root / "new" / "0100.h5"
    assert model.predict(path).to_polars()["margin"].to_list() == [0.25]
    assert invoke_cli("predict", "kind", path, "--project", project.root) == 0
    assert "  margin          0.25\n" in capsys.readouterr().out


@pytest.mark.parametrize("file_name", ["manifest.json", "model.json"])
def test_export_causes_no_import(project, model, tmp_path, monkeypatch, file_name):
    model.export(tmp_path / "export")
    (tmp_path / "unnamed_plugin.py").write_text("class Method: ...")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "export" / file_name
    path.write_text(path.read_text().replace('"linear_probe"', json.dumps("unnamed_plugin:Method")))
    with pytest.raises(MolPathError, match=r"unnamed_plugin:Method|model\.json"):
        load_model(tmp_path / "export", project_directory=tmp_path).predict(project.root / "new")
    assert "unnamed_plugin" not in sys.modules
