"""Finding, importing and reloading users' modules."""

import os
import py_compile
import sys

import pytest

from molpath_platform.errors import ConfigError, MolPathError, StudyError
from molpath_platform.plugins import Plugin


def write_files(directory, files):
    """Write source files with a constant modification time, as edits within one second have."""
    for name, text in ({"molpath.yaml": ""} | files).items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))
    return directory


def test_edit_of_equal_size_and_time_is_loaded_despite_bytecode(tmp_path):
    plugin = Plugin("lab:value", write_files(tmp_path, {"lab.py": "value = [1]"}))
    py_compile.compile(tmp_path / "lab.py")
    digest = plugin.compute_source_digest()
    assert "lab" not in sys.modules or sys.modules["lab"].__file__ != str(tmp_path / "lab.py")
    assert plugin.load_object() == [1]
    assert plugin.load_object() is plugin.load_object()
    write_files(tmp_path, {"lab.py": "value = [2]"})
    assert plugin.load_object() == [2]
    assert plugin.compute_source_digest() != digest


def test_edit_of_shared_sibling_reloads_every_plugin(tmp_path):
    source = "from lab_shared import value"
    write_files(tmp_path, {"lab_a.py": source, "lab_b.py": source, "lab_shared.py": "value = 1"})
    plugins = [Plugin("lab_a:value", tmp_path), Plugin("lab_b:value", tmp_path)]
    assert [plugin.load_object() for plugin in plugins] == [1, 1]
    digest = plugins[0].compute_source_digest()
    write_files(tmp_path, {"lab_b.py": source + "\n"})
    assert plugins[0].compute_source_digest() == digest
    write_files(tmp_path, {"lab_shared.py": "value = 2"})
    assert [plugin.load_object() for plugin in plugins] == [2, 2]
    assert plugins[0].compute_source_digest() != digest


@pytest.mark.parametrize("initializer", [{"lab/__init__.py": ""}, {}], ids=["regular", "namespace"])
def test_package_with_lazy_relative_import_is_reloaded(tmp_path, initializer):
    source = "def get_value():\n    from .inner.constants import value\n    return value"
    write_files(tmp_path, initializer | {"lab/heads.py": source})
    plugin = Plugin("lab.heads:get_value", tmp_path)
    for value in (1, 2):
        write_files(tmp_path, {"lab/inner/constants.py": f"value = {value}"})
        assert plugin.load_object()() == value


def test_projects_do_not_share_modules(tmp_path):
    first = write_files(tmp_path / "first", {"lab.py": "value = 1"})
    second = write_files(tmp_path / "second", {"lab.py": "value = 2"})
    assert [Plugin("lab:value", root).load_object() for root in (first, second, first)] == [1, 2, 1]
    with pytest.raises(ConfigError, match=r"No module named 'lab'.*project's directory"):
        Plugin("lab:value", write_files(tmp_path / "third", {})).load_object()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nvalue = 1 / 0", r"lab:value cannot be loaded at .*lab.py, line 2: ZeroDivisionError"),
        ("\n\nvalue = = 1", r"lab.py, line 3: SyntaxError"),
        ("import lab_missing", r"lab.py, line 1: ModuleNotFoundError"),
        ("raise SystemExit(3)", r"lab.py, line 1: SystemExit"),
        ("other = 1", "has no attribute 'value'"),
    ],
)
def test_import_error_names_the_line_and_clears_after_a_fix(tmp_path, source, message):
    plugin = Plugin("lab:value", write_files(tmp_path, {"lab.py": source}))
    with pytest.raises(ConfigError, match=message):
        plugin.load_object()
    write_files(tmp_path, {"lab.py": "value = 1"})
    assert plugin.load_object() == 1


@pytest.mark.parametrize("name", ["json", "numpy", "colorsys"])
def test_module_named_like_a_library_is_refused(tmp_path, name):
    library = sys.modules.get(name)
    with pytest.raises(ConfigError, match=f"hides the installed module {name}. Rename it"):
        Plugin(f"{name}:value", write_files(tmp_path, {f"{name}.py": "value = 1"})).load_object()
    assert sys.modules.get(name) is library


def test_directory_named_like_a_library_is_ignored(tmp_path):
    write_files(tmp_path, {"json/convert.py": "", "lab.py": "import json\nvalue = json.dumps(1)"})
    assert Plugin("lab:value", tmp_path).load_object() == "1"


def test_installed_module_is_reloaded_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_files(tmp_path, {"lab_installed.py": "value = 1"}))
    plugin = Plugin("lab_installed:value")
    assert plugin.load_object() == 1
    write_files(tmp_path, {"lab_installed.py": "value = 22"})
    assert plugin.load_object() == 22


def test_runtime_error_names_the_innermost_plugin_line(tmp_path):
    source = "import json\ndef parse():\n    return json.loads('')"
    plugin = Plugin("lab:parse", write_files(tmp_path, {"lab.py": source}))
    message = r"lab:parse failed at .*lab.py, line 3: JSONDecodeError"
    with pytest.raises(MolPathError, match=message), plugin.locate_errors():
        plugin.load_object()()
    with pytest.raises(StudyError, match=r"^Too few\.$"), plugin.locate_errors():
        raise StudyError("Too few.")
