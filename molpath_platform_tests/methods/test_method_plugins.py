"""Method plugins in a project, starting from the example in docs/plugins.md."""

import json
import re
import sys

import pytest
import yaml
from click.testing import CliRunner

from molpath_platform.api.method_check import check_method
from molpath_platform.assets.graph import build_steps, load_results
from molpath_platform.assets.project import load_project
from molpath_platform.cli.app import molpath
from molpath_platform.engine.freshness import make_plan
from molpath_platform.errors import ConfigError
from molpath_platform.exports.model import export_model
from molpath_platform.methods.registry import METHODS, load_method
from molpath_platform.plugins import list_entry_points
from molpath_platform.studies import scoring
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

PAGE = (REPOSITORY_ROOT / "docs" / "plugins.md").read_text()
EXAMPLE_SOURCE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
EXAMPLE_CONFIG = re.search(r"```\n(cohorts:.*?)```", PAGE, re.DOTALL)[1]
EXAMPLE_NAME = "centroids:NearestCentroid"
ENSEMBLE_SOURCE = """
from dataclasses import replace

from molpath_platform.methods.base import PATIENT_COLUMNS
from molpath_platform.methods.linear_probe import LinearProbe, LinearProbeOptions
from molpath_platform.warehouse.schema import Table


class EnsembleOptions(LinearProbeOptions):
    group: str = "other"
    covariates: tuple[str, ...] = ()


class Ensemble(LinearProbe):
    Options = EnsembleOptions
    parts = ("copy",)
    patient_column_options = ("group", "covariates")
    patient_tables = {"seen_columns": Table("Inputs.", PATIENT_COLUMNS + "\\nseen VARCHAR Text.")}

    def predict(self, arrays, patient, tiles, options):
        prediction = super().predict(arrays, patient, tiles, options)
        rows = {"seen_columns": [{"seen": repr(tuple(patient.columns.values()))}]}
        return replace(prediction, rows=rows, parts={"copy": prediction})
"""


@pytest.fixture(autouse=True)
def unregister_plugins():
    names = set(METHODS)
    yield
    for name in METHODS.keys() - names:
        del METHODS[name]


@pytest.fixture
def example_project(project):
    (project.root / "centroids.py").write_text(EXAMPLE_SOURCE)
    project.config = yaml.safe_load(EXAMPLE_CONFIG)
    return project.save()


@pytest.fixture
def cache_all_scores(monkeypatch):
    monkeypatch.setattr(scoring, "_MIN_VALUES_TO_CACHE", 0)


def list_pending_steps(root):
    """Return the ids of the steps that are not current, as the sensor evaluates them."""
    project = load_project(root)
    plan = make_plan(build_steps(project), project.store)
    return {step_id for step_id, status in plan.items() if status.is_pending}


def query_calls(project, study):
    return project.query_rows(
        "SELECT patient_id, predicted FROM patient_predictions "
        "WHERE study = ? AND cohort = 'new' ORDER BY 1",
        study,
    )


def invert_example_predictions(root):
    source = EXAMPLE_SOURCE.replace("Prediction(*(compute", "Prediction(*(-compute")
    (root / "centroids.py").write_text(source)


def test_example_passes_check_method(example_project):
    assert len(EXAMPLE_SOURCE.splitlines()) < 40
    check_method(load_method(EXAMPLE_NAME, example_project.root), {"shrinkage": 2})


def test_example_runs_exports_and_is_stale_after_an_edit(example_project, cache_all_scores):
    project = example_project
    root = project.root
    assert project.run_successfully().models_trained == 1
    assert project.get_metric("centroid") > 0.95
    assert "nearest mean embedding" in (root / "reports" / "centroid.html").read_text()
    calls = query_calls(project, "centroid")
    assert [predicted for _, predicted in calls] == ["a", "b"] * 4

    version = export_model(load_results(load_project(root)), "centroid", root / "export")
    arguments = [
        "predict",
        str(root / "export"),
        str(root / "new"),
        "--json",
        "--project",
        str(root),
    ]
    result = CliRunner().invoke(molpath, arguments, catch_exceptions=False)
    assert [(row["slide_id"], row["predicted"]) for row in json.loads(result.stdout)] == calls
    assert list_pending_steps(root) == set()

    invert_example_predictions(root)
    step_names = ("model", "predictions[train]", "predictions[new]", "metrics", "report")
    assert list_pending_steps(root) >= {f"studies/centroid/{name}" for name in step_names}
    assert project.run_successfully().models_trained == 1
    assert project.get_metric("centroid") < 0.05

    # The pinned and the imported model keep their arrays, and are scored with the edited code.
    studies = project.config["studies"]
    studies["centroid"]["model"] = version
    studies["imported"] = {"model": "./export", "method": EXAMPLE_NAME, "apply": "new"}
    project.run_successfully()
    assert query_calls(project, "imported") == query_calls(project, "centroid") != calls
    (root / "centroids.py").write_text(EXAMPLE_SOURCE)
    assert project.run_successfully().models_trained == 0
    assert query_calls(project, "imported") == query_calls(project, "centroid") == calls


def test_export_imports_only_a_method_that_the_study_names(example_project, tmp_path):
    example_project.run_successfully(studies=["centroid"])
    recipient = ProjectBuilder(tmp_path / "recipient").add_cohort("new", 2)
    export_directory = recipient.root / "export"
    export_model(load_results(load_project(example_project.root)), "centroid", export_directory)
    marker_path = recipient.root / "imported.txt"
    source = f"{EXAMPLE_SOURCE}\nopen({str(marker_path)!r}, 'w').close()"
    (recipient.root / "centroids.py").write_text(source)
    recipient.config["studies"] = {"theirs": {"model": "./export", "apply": "new"}}
    with pytest.raises(ConfigError, match=f'add `method: "{EXAMPLE_NAME}"` to the study'):
        recipient.run()

    # Only model.json names the plugin, which another project of this process has loaded.
    manifest_path = export_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["study"] |= {"method": "linear_probe", "options": {}}
    manifest_path.write_text(json.dumps(manifest))
    assert f"the model uses {EXAMPLE_NAME}" in recipient.run().errors["studies/theirs/model"]
    del METHODS[EXAMPLE_NAME]
    assert "a model cannot import code" in recipient.run().errors["studies/theirs/model"]
    assert not marker_path.exists()


def test_plugin_with_parts_table_and_patient_columns(project, cache_all_scores):
    (project.root / "ensemble.py").write_text(ENSEMBLE_SOURCE)
    (project.root / "dbt_like_sql").mkdir()
    (project.root / "dbt_like_sql" / "seen_copy.sql").write_text("SELECT * FROM seen_columns")
    options = {"covariates": ["site", "note"]}
    project.config["studies"]["kind"] |= {"method": "ensemble:Ensemble", "options": options}
    project.run_successfully()
    query = "SELECT seen FROM seen_copy WHERE patient_id = ?"
    assert project.query_scalar(query, "0002") == "('y', ('H1', None))"
    assert (
        project.query_scalar("SELECT count(*) FROM patient_predictions WHERE variant = 'copy'")
        == 38
    )

    project.tables["new"]["0100"]["note"] = "edited"
    assert project.run_successfully().models_trained == 0
    assert "edited" in project.query_scalar(query, "0100")
    project.tables["train"]["0002"]["other"] = "z"
    assert project.run_successfully().models_trained == 1
    assert project.query_scalar(query, "0002") == "('z', ('H1', None))"


def test_error_in_fit_names_the_plugin_and_line(example_project):
    lines = EXAMPLE_SOURCE.replace("np.eye(", "np.eyes(").splitlines()
    line_number = next(index for index, line in enumerate(lines, 1) if "np.eyes" in line)
    (example_project.root / "centroids.py").write_text("\n".join(lines))
    message = example_project.run().errors["studies/centroid/model"]
    assert re.match(f"Plugin {EXAMPLE_NAME} failed at .*centroids.py, line {line_number}", message)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Ensemble = 3", "must be a subclass or an instance of Method, not 3"),
        ("Ensemble = LinearProbe.__base__", "abstract"),
        ("Ensemble.describe = lambda *_: 1 / 0", r"ensemble.py, line \d+: ZeroDivisionError"),
        ("Ensemble.check_study = lambda *_: ['needs 40x.']", "studies.kind: needs 40x."),
        ("Ensemble.inputs = 'embeddings'", "`inputs` must be a tuple"),
        ("Ensemble.patient_column_options = ('age',)", "lists 'age'"),
        ("Ensemble.tables = {'fits': Table('', 'n INTEGER N.')}", "must start with FIT_COLUMNS"),
        ("Ensemble.tables = {'fits': Table('', 'n TEXT N.')}", "an SQL type"),
        *(
            (
                f"Ensemble.patient_tables = {{'{name}': Table('', PATIENT_COLUMNS)}}",
                f"table `{name}`",
            )
            for name in ("metrics", "heterogeneity", "leaderboard", "models_history")
        ),
    ],
)
def test_invalid_plugin_is_listed_with_other_config_errors(project, source, message):
    (project.root / "ensemble.py").write_text(ENSEMBLE_SOURCE + source)
    project.config["studies"]["kind"] |= {"method": "ensemble:Ensemble", "apply": "missing"}
    with pytest.raises(ConfigError, match=f"(?s)no cohort 'missing'.*{message}"):
        load_project(project.save().root)


def test_entry_point_of_an_instance_is_imported_only_on_request(tmp_path, monkeypatch, request):
    (tmp_path / "lab_package.py").write_text(f"{EXAMPLE_SOURCE}\ninstance = NearestCentroid()")
    metadata_directory = tmp_path / "lab_package-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: lab-package\nVersion: 1")
    entry_points = "[molpath.methods]\ncentroid = lab_package:instance"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    list_entry_points.cache_clear()
    request.addfinalizer(list_entry_points.cache_clear)
    with pytest.raises(ConfigError, match="Did you mean 'centroid'"):
        load_method("centriod", None)
    assert "centroid" not in METHODS
    assert "lab_package" not in sys.modules
    assert load_method("centroid", None) is METHODS["centroid"]
    assert "nearest mean" in METHODS["centroid"].describe(None)
