"""Tests of the project's own definitions in `defs/`."""

import re
import subprocess
import sys

import pytest

from molpath_platform import open_project
from molpath_platform.api.run import run_project
from molpath_platform.assets.project import load_project
from molpath_platform.assets.user_definitions import load_index
from molpath_platform.defs.user_code import load_project_code
from molpath_platform_tests.defs.harness import (
    DagsterHarness,
    parse_stale_ids,
    parse_unpassed_checks,
)
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT
from molpath_platform_tests.integration.test_patient_privacy import find_mentions, withdraw_patient

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")

ASSET_EXAMPLE, HOOK_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs" / "dagster.md").read_text(), re.DOTALL
)
HEADER = "import dagster as dg\nimport polars as pl\n"
LEAST_CONFIDENT = (
    "SELECT patient_id FROM patient_predictions WHERE study = 'kind' "
    "ORDER BY confidence, patient_id LIMIT 5"
)
VARIED_DEFINITIONS = """
import duckdb
from molpath_platform.defs.resources import WarehouseResource


class Limits(dg.ConfigurableResource):
    min_age: int


@dg.asset(partitions_def=dg.StaticPartitionsDefinition(["train", "new"]), key_prefix="lab")
def ages(clinical: pl.DataFrame, limits: Limits):
    return clinical.select("cohort", "patient_id", pl.col("age").cast(int) - limits.min_age)


@dg.asset(code_version="1", ins={"tiles": dg.AssetIn(
    ["studies", "kind", "predictions"], metadata={"table": "tile_predictions"}
)})
def tile_count(tiles: pl.LazyFrame) -> int:
    return tiles.select(pl.len()).collect().item()


@dg.multi_asset(outs={"halved": dg.AssetOut(), "doubled": dg.AssetOut()})
def scale(tile_count: int):
    return pl.DataFrame({"n": [tile_count / 2]}), pl.DataFrame({"n": [tile_count * 2]})


@dg.asset_check(asset="patients")
def has_adults_only(patients: pl.DataFrame):
    return dg.AssetCheckResult(passed=False, description=f"{len(patients)} unchecked.")


@dg.asset_check(asset=tile_count, blocking=True)
def is_negative(tile_count: int):
    return dg.AssetCheckResult(passed=tile_count > 0)


@dg.asset
def vandal(warehouse: WarehouseResource):
    with warehouse.connect() as database:
        database.execute("DROP TABLE patients")


@dg.asset(partitions_def=dg.DailyPartitionsDefinition("2025-01-01"))
def daily():
    raise AssertionError


defs = dg.Definitions(assets=[ages], resources={"limits": Limits(min_age=18)})
"""


def write_definitions(project, text, name="review.py"):
    path = project.root / "defs" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def assert_current(harness):
    harness.tick_sensor()
    nodes = harness.fetch_nodes()
    assert (parse_stale_ids(nodes), parse_unpassed_checks(nodes)) == (set(), set())


def test_documented_assets_are_kept_current(built_project):
    project = built_project
    write_definitions(project, ASSET_EXAMPLE.replace('"subtype"', '"kind"'))
    assert {"review_queue", "slide_counts"} <= set(project.dry_run().materialized)
    assert run_project(project.root).errors == {}
    queue_query = "SELECT patient_id FROM review_queue"
    assert project.query_rows(queue_query) == project.query_rows(LEAST_CONFIDENT)
    script = (
        "import sys, molpath_platform\n"
        f"result = molpath_platform.open_project({str(project.root)!r}).run()\n"
        "assert not result.materialized and 'dagster' not in sys.modules, result"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

    with DagsterHarness(project.root) as harness:
        assert_current(harness)
        assert harness.fetch_metadata("slide_counts")[0] == {"train": 18, "new": 4}
        project.add_patient("new", "0200", 200)
        project.write_features("new", "0200", [[0.75, 0.75, 0, 0, 0, 0, 0, 0]] * 4)
        project.save()
        harness.tick_sensor()
        assert {"review_queue", "slide_counts"} <= parse_stale_ids(harness.fetch_nodes())
        # From the UI, the asset first updates what it loads, and is not executed a second time.
        assert harness.materialize("review_queue").success
        assert harness.execute_request(harness.tick_schedule("new")).success
        assert len(harness.fetch_metadata("review_queue")[0]["preview"]["records"]) == 5
        runs = harness.instance.get_runs()
        assert [run.job_name for run in runs].count("__ephemeral_asset_job__") == 3
        assert ("0200",) in project.query_rows(queue_query)
        assert project.query_rows(queue_query) == project.query_rows(LEAST_CONFIDENT)
        assert harness.fetch_metadata("slide_counts")[0] == {"train": 18, "new": 5}
        assert_current(harness)


def test_exception_fails_one_step_and_calls_the_documented_hook(built_project):
    write_definitions(built_project, HOOK_EXAMPLE, "hooks.py")
    write_definitions(built_project, f"{HEADER}@dg.asset\ndef ratio(patients):\n    return 1 / 0")
    errors = run_project(built_project.root).errors
    assert errors.keys() == {"ratio"}
    assert re.fullmatch(r"ZeroDivisionError: .*review.py\", line 5.*", errors["ratio"])
    assert "ratio failed." in (built_project.root / "defs" / "failures.log").read_text()


@pytest.mark.slow
def test_syntax_error_fails_one_step_until_it_is_fixed(built_project):
    project = built_project
    write_definitions(project, HOOK_EXAMPLE, "hooks.py")
    good_code = (
        f"{HEADER}@dg.asset\ndef ratio(patients):\n    return pl.DataFrame({{'n': [1 / 1]}})"
    )
    write_definitions(project, good_code)
    assert run_project(project.root).is_success
    assert not (project.root / "defs" / "failures.log").exists()

    write_definitions(project, good_code.replace("def ratio", "df ratio"))
    project.add_patient("new", "0200", 200)
    result = run_project(project.save().root)
    assert result.exit_status == 1 and result.errors.keys() == {"defs"}
    assert "review.py, line 4: SyntaxError" in result.errors["defs"]
    assert project.query_scalar("SELECT count(*) FROM patient_calls WHERE patient_id = '0200'") == 1
    assert project.query_scalar("FROM ratio") == 1
    with DagsterHarness(project.root) as harness:
        assert "review.py, line 4" in harness.fetch_check("defs")["description"]
        assert parse_stale_ids(harness.fetch_nodes()) == {"defs", "ratio"}
        write_definitions(project, good_code)
        assert harness.execute_request(harness.tick_sensor("keep_current")).success
        assert "being reloaded" in harness.tick_sensor().skip_message
        harness.reload()
        assert_current(harness)


@pytest.mark.slow
def test_partitions_checks_resources_and_erasure(built_project):
    project = built_project
    project.add_patient("new", "PAT-7", 7)
    write_definitions(project.save(), HEADER + VARIED_DEFINITIONS, "lab/varied.py")
    result = run_project(project.root)
    assert result.errors.keys() == {"vandal"} and "read-only" in result.errors["vandal"]
    assert (
        "Check has_adults_only on checks/patients_has_adults_only: 23 unchecked." in result.warnings
    )
    assert sorted(project.query_rows("FROM lab_ages")) == sorted(
        project.query_rows("SELECT cohort, patient_id, age::BIGINT - 18 FROM patients")
    )
    tile_count = project.query_scalar("SELECT count(*) FROM tile_predictions WHERE study = 'kind'")
    assert project.query_rows("FROM halved, doubled") == [(tile_count / 2, tile_count * 2)]
    assert project.query_rows(
        "SELECT asset, status FROM asset_status WHERE status != 'current'"
    ) == [("vandal", "failed")]

    code = VARIED_DEFINITIONS.replace("DROP TABLE", "FROM").replace("count > 0", "count < 0")
    write_definitions(project, HEADER + code, "lab/varied.py")
    assert "tile_count" not in project.dry_run().materialized
    with DagsterHarness(project.root) as harness:
        harness.tick_sensor()
    assert any("dagster" in path for path in find_mentions(project.root, "PAT-7"))
    withdraw_patient(project, "new", "PAT-7")
    result = open_project(project.root).forget("PAT-7", confirm=True).run
    assert result.errors.keys() == {"checks/tile_count_is_negative"}
    assert (
        project.query_scalar("SELECT status FROM asset_status WHERE asset = 'halved'") == "blocked"
    )
    assert find_mentions(project.root, "PAT-7") == []
    assert project.query_scalar("SELECT count(*) FROM lab_ages") == 22


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import absent_library", "review.py, line 3: ModuleNotFoundError"),
        (
            "@dg.asset(deps=['labls'])\ndef a(): ...",
            "undefined asset 'labls'. Did you mean 'labels'",
        ),
        ("@dg.asset\ndef metrics(): ...", "another asset or table has the name of metrics"),
        ("@dg.asset\ndef a(b): ...\n@dg.asset\ndef b(a): ...", "form a cycle"),
        ("@dg.job\ndef refresh(): ...", "MolPath uses the name `refresh`"),
        ("@dg.asset(required_resource_keys={'s3'})\ndef a(): ...", "resource with key 's3'"),
        (
            "@dg.asset(deps=[['studies', 'other', 'predictions']],\n"
            "partitions_def=dg.StaticPartitionsDefinition(['new']))\ndef a(): ...",
            "reads the partition 'new', which studies/other/predictions does not have",
        ),
    ],
)
def test_invalid_definitions_have_a_clear_error(built_project, code, message):
    write_definitions(built_project, HEADER + code)
    assert load_project_code(load_project(built_project.root)).user_assets == []
    assert message in load_index(built_project.root).error
