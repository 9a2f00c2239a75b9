import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

_NOTEBOOK_ASSERTIONS = """
assert plan.slides_processed == result.slides_processed == 14
assert len(leaderboard) and len(nuclei) and len(sample.pixels) == 4
assert tile_count == len(embeddings.values)
assert frame["confidence"].to_list() == [predictions[0].confidence]
"""


@pytest.fixture(scope="session")
def notebook_run(tmp_path_factory, tiny_encoder):
    """The Python blocks of docs/python.md, executed as a script without a main guard."""
    directory = tmp_path_factory.mktemp("notebook")
    builder = ProjectBuilder(
        directory / "my-study", encoder="tiny", tiles={"size_px": 112}, nuclei={"cohorts": ["new"]}
    )
    shutil.copytree(tiny_encoder, builder.root / "tiny")
    builder.config["compute"] = {"workers": 1}
    builder.add_cohort("train", 12, "slides").add_cohort("new", 2, "slides", first_seed=100)
    builder.add_study("subtype", apply=["new"]).save()
    (directory / "incoming").mkdir()
    shutil.copy(builder.root / "new" / "0100.svs", directory / "incoming" / "case.svs")
    page = (REPOSITORY_ROOT / "docs" / "python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (directory / "notebook.py").write_text("\n".join([*blocks, _NOTEBOOK_ASSERTIONS]))
    process = subprocess.run(
        [sys.executable, "notebook.py"], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(directory=directory, builder=builder, output=process.stdout)
