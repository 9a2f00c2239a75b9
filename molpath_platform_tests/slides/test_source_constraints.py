"""APIs and libraries that the slide-reading code must not use."""

import subprocess
import sys

from molpath_platform_tests.helpers.data import REPOSITORY_ROOT


def test_label_and_macro_images_are_never_read():
    source = "".join(
        path.read_text() for path in (REPOSITORY_ROOT / "molpath_platform").rglob("*.py")
    )
    assert "associated_images" not in source
    assert "get_thumbnail" not in source


def test_worker_modules_do_not_import_dagster_duckdb_or_polars():
    script = """
import sys
import molpath_platform.encoders.pretrained
import molpath_platform.slides.stain_fit
import molpath_platform.tasks.slides
assert not {"dagster", "duckdb", "polars"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
