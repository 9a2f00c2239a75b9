"""Tests that documented examples run and that every config key and table is documented."""

import re

import pytest

from molpath_platform.assets.graph import build_steps
from molpath_platform.assets.project import load_project
from molpath_platform.config import analyses, cohorts, schema, studies, tiles
from molpath_platform.config.loading import load_config
from molpath_platform.methods.registry import METHODS
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.helpers.project_builder import BUILTIN_TABLES

PAGES = {
    path.name: path.read_text()
    for path in (REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md")))
}


def extract_code_blocks(language):
    return [
        block
        for text in PAGES.values()
        for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    ]


@pytest.mark.parametrize("config", extract_code_blocks("yaml"), ids=lambda text: str(len(text)))
def test_example_config_builds_step_graph(tmp_path, config):
    (tmp_path / "molpath.yaml").write_text(config)
    steps = build_steps(load_project(tmp_path))
    assert all(f"studies/{name}/report" in steps for name in load_config(tmp_path).studies)


def test_example_queries_run(project):
    project.run_successfully()
    assert sum(len(project.query_rows(query)) for query in extract_code_blocks("sql")) > 0


def test_every_key_option_and_table_is_documented():
    sections = [
        schema.Config,
        cohorts.Cohort,
        tiles.Tiles,
        tiles.Gate,
        studies.Study,
        analyses.Analysis,
        analyses.Association,
        tiles.Nuclei,
    ]
    keys = {
        key
        for model in (*sections, *(method.Options for method in METHODS.values()))
        for key in model.model_fields
    }
    text = "".join(PAGES.values())
    assert [name for name in sorted(keys | BUILTIN_TABLES.keys()) if f"`{name}" not in text] == []
