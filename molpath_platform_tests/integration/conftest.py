import shutil

import pytest

from molpath_platform_tests.helpers.project_builder import ProjectBuilder


@pytest.fixture(scope="session")
def published_template(tmp_path_factory):
    builder = ProjectBuilder(tmp_path_factory.mktemp("published") / "project")
    for index in range(50):
        builder.add_patient("a" if index < 40 else "b", f"PAT-{index:04}", index)
    builder.add_study("s", train=["a"], apply=["b"])
    builder.run_successfully()
    return builder


@pytest.fixture
def published_project(published_template, tmp_path):
    """A published project of feature files: 40 training patients in `a`, 10 applied in `b`."""
    builder = published_template.copy_inputs(tmp_path / "project")
    shutil.rmtree(builder.root)
    published_template.root.copy(builder.root, follow_symlinks=False, preserve_metadata=True)
    builder.run_successfully()
    return builder
