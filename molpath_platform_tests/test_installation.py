"""`make` finds the required Python, and CI cannot pass without the real test data."""

import os
import subprocess
import sys

import pytest

from molpath_platform_tests.helpers import data
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT


def run_venv_script(directory):
    """Run the script where `python3` is of another version, and PATH has only `directory/bin`."""
    (REPOSITORY_ROOT / ".python-version").copy_into(directory)
    (directory / "bin").mkdir(exist_ok=True)
    (directory / "bin" / "cat").symlink_to("/bin/cat")
    (directory / "bin" / "python3").symlink_to("/bin/false")
    return subprocess.run(
        [REPOSITORY_ROOT / "scripts" / "create_venv.sh"],
        cwd=directory,
        env={"PATH": str(directory / "bin")},
        capture_output=True,
        text=True,
    )


def test_missing_interpreter_is_explained_in_one_line(tmp_path):
    completed = run_venv_script(tmp_path)
    assert completed.returncode == 1
    (line,) = completed.stderr.splitlines()
    assert "uv python install 3.14" in line


def test_environment_of_another_version_is_replaced(tmp_path):
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    (tmp_path / ".venv" / "bin" / "python").symlink_to("/bin/false")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python3.14").symlink_to(os.path.realpath(sys.executable))
    assert run_venv_script(tmp_path).returncode == 0
    version = subprocess.check_output([tmp_path / ".venv" / "bin" / "python", "-V"], text=True)
    assert version.startswith("Python 3.14.")


@pytest.mark.parametrize(
    ("ci_value", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)]
)
def test_missing_data_fails_only_in_ci(monkeypatch, ci_value, outcome):
    monkeypatch.setenv("CI", ci_value)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        data.require_data_file("no-such-file")
    assert raised.type is outcome
