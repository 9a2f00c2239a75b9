"""Tests of running a project from Python, and of the effects on the calling process."""

import os
import signal
import subprocess
import sys
import warnings

import pytest

from molpath_platform import open_project
from molpath_platform.engine.store import Store

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def snapshot_process_state():
    return (
        dict(os.environ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        list(warnings.filters),
        sys.modules["__main__"].__spec__,
        list(sys.path),
        os.getcwd(),  # noqa: PTH109
    )


def test_runs_follow_config_edits_and_leave_no_global_state(project, tmp_path, monkeypatch):
    project.run_successfully(cohorts=["new"])  # Libraries set variables when first imported.
    monkeypatch.chdir(tmp_path)
    handle = open_project("project")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    state = snapshot_process_state()
    assert handle.run().is_success
    assert handle.run().materialized == []

    project.add_study("second", target="other").add_study("typo", target="kinds").save()
    assert "studies/second/model" in handle.run(dry_run=True).materialized
    result = handle.run(studies=["second", "typo"])
    assert (result.models_trained, result.failed) == (1, ["studies/typo/model"])
    assert result.exit_status == 2 and "studies/typo/metrics" in result.warnings[0]
    assert "kinds" in result.step_warnings["labels[train]"][0]
    assert handle.query("SELECT study FROM models ORDER BY 1")["study"].to_list() == [
        "kind",
        "second",
    ]
    assert snapshot_process_state() == state
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_check_lists_a_label_error_once(project):
    result = open_project(project.add_study("typo", target="kinds").save().root).check()
    (problem,) = result.problems
    assert "Did you mean 'kind'" in problem and result.exit_status == 2
    assert not any("kinds" in note for notes in result.notes.values() for note in notes)


def test_interrupted_run_raises_keyboard_interrupt(project, monkeypatch):
    def interrupt_commit(*arguments):
        signal.raise_signal(signal.SIGINT)

    handle = open_project(project.save().root)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "commit_outcome", interrupt_commit)
        with pytest.raises(KeyboardInterrupt):
            handle.run()
    assert project.run_successfully().models_trained == 1


def test_api_prints_nothing(project):
    script = """
from molpath_platform import open_project
project = open_project()
assert project.check().exit_status == 0 and project.run().models_trained == 1
model = project.load_model("kind")
assert len(model.predict("new")) == 8
model.export("../export")
project.prune()
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=project.save().root, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
