"""A builder of small test projects, run in-process or through the `molpath` executable."""

import copy
import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import yaml

from molpath_platform import connect
from molpath_platform.api.run import plan_run, run_project
from molpath_platform.assets.project import collect_tables
from molpath_platform.config.schema import Config
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.engine.runner import StepFailed
from molpath_platform.engine.workers import InlineWorkers

BUILTIN_TABLES = collect_tables(Config.model_construct())
MOLPATH_EXECUTABLE = str(Path(sys.executable).with_name("molpath"))


def draw_test_tissue(seed, size_px=(448, 336), mpp=0.5, atypia=0.5):
    """Draw a simulated RGB image that is entirely tissue."""
    rng = np.random.default_rng(seed)
    return draw_tissue(
        size_px, mpp, Morphology(atypia, tumour_density=2), Stain(), rng, has_edge=False
    )


def create_inline_launcher(runner):
    """Return a launcher that executes steps in this process, avoiding worker start-up time."""
    if not runner.project.config.compute.scheduler:
        runner.workers = InlineWorkers()

    def launch(batch):
        with suppress(StepFailed):
            for step in batch:
                runner.execute_step(step)

    return launch


class ProjectBuilder:
    """Builds a project in `root` from `config` and `tables`, runs it and queries its results."""

    def __init__(self, root, **config):
        self.root = Path(root)
        self.config = {"cohorts": {}, **config}
        self.tables = {}
        self.root.mkdir(parents=True, exist_ok=True)

    def add_patient(self, cohort, patient_id, seed, kind=None, **columns):
        """Add a patient. An odd `seed` gives class `b`: shifted inputs and shorter survival."""
        rng = np.random.default_rng(seed)
        is_class_b = bool(seed % 2)
        source = kind or (
            "slides" if "slides" in self.config["cohorts"].get(cohort, {}) else "features"
        )
        self.config["cohorts"].setdefault(cohort, {source: cohort, "clinical": f"{cohort}.csv"})
        (self.root / cohort).mkdir(exist_ok=True)
        if source == "slides":
            write_pyramid(
                self.root / cohort / f"{patient_id}.svs",
                draw_test_tissue(seed, atypia=is_class_b),
                0.5,
                downsamples=(1,),
            )
        else:
            values = rng.normal(size=(rng.integers(4, 12), 8)) + 1.5 * is_class_b * (
                np.arange(8) < 2
            )
            self.write_features(cohort, patient_id, values)
        row = {"patient_id": patient_id, "kind": "ab"[is_class_b], "other": "xy"[seed // 2 % 2]}
        row |= {"age": int(rng.integers(30, 90)), "site": f"H{seed // 2 % 5}", "note": "-"}
        row |= {
            "months": round(rng.exponential(15 if is_class_b else 60), 1),
            "died": int(rng.random() < 0.8),
        }
        self.tables.setdefault(cohort, {})[patient_id] = row | columns

    def add_cohort(self, cohort, count, kind="features", first_seed=0):
        for seed in range(first_seed, first_seed + count):
            self.add_patient(cohort, f"{seed:04}", seed, kind)
        return self

    def write_features(self, cohort, name, values):
        with h5py.File(self.root / cohort / f"{name}.h5", "w") as file:
            file["features"] = np.asarray(values, np.float32)

    def add_study(self, name, **settings):
        self.config.setdefault("studies", {})[name] = {
            "target": "kind",
            "train": ["train"],
            "folds": 3,
        } | settings
        if "held_out" in settings:
            del self.config["studies"][name]["folds"]
        return self

    def save(self):
        """Write the patient tables and the config, skipping files whose content is unchanged."""
        contents = {}
        for name, rows in self.tables.items():
            table = pl.DataFrame(list(rows.values()), strict=False, infer_schema_length=None)
            contents[f"{name}.csv"] = table.write_csv()
        contents["molpath.yaml"] = yaml.safe_dump(self.config, sort_keys=False)
        for name, text in contents.items():
            path = self.root / name
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
        return self

    def run(self, **selection):
        return run_project(self.save().root, launcher=create_inline_launcher, **selection)

    def run_successfully(self, **selection):
        summary = self.run(**selection)
        assert summary.errors == {}, summary.errors
        return summary

    def dry_run(self, **options):
        return plan_run(self.save().root, **options)

    def build_command(self, *arguments):
        return [MOLPATH_EXECUTABLE, *arguments, "--project", str(self.save().root)]

    def run_cli(self, *arguments, status=0, **options):
        """Run `molpath` as a subprocess and assert that it exits with `status`."""
        process = subprocess.run(
            self.build_command(*arguments), capture_output=True, text=True, **options
        )
        assert "Traceback" not in process.stderr, process.stderr
        assert process.returncode == status, process.stderr
        return process

    def run_pipeline_cli(self, *arguments, **options):
        """Run `molpath run --json` and return its parsed summary."""
        return json.loads(
            self.run_cli("run", "--json", *arguments, **options).stdout.splitlines()[-1]
        )

    def query_rows(self, query, *parameters):
        with connect(self.root) as database:
            return database.execute(query, list(parameters)).fetchall()

    def query_scalar(self, query, *parameters):
        ((value,),) = self.query_rows(query, *parameters)
        return value

    def get_metric(self, study, metric="auc", cohort="train", name=None):
        """Return a patient-level metric, for the class `name` if given."""
        return self.query_scalar(
            "SELECT value FROM metrics WHERE study = ? AND metric = ? "
            "AND cohort IS NOT DISTINCT FROM ? AND class IS NOT DISTINCT FROM ? "
            "AND level = 'patient' AND fold IS NULL",
            study,
            metric,
            cohort,
            name,
        )

    def snapshot_tables(self):
        """Return the sorted rows of every current table, without the `trained_at` column."""
        with connect(self.root) as database:
            names = [
                *BUILTIN_TABLES,
                "asset_status",
                "leaderboard",
                "patient_calls",
                "quality_by_site",
                "discordant_patients",
            ]
            existing_names = {name for (name,) in database.execute("SHOW TABLES").fetchall()}
            return {
                name: database.execute(
                    f"SELECT COLUMNS(lambda c: c != 'trained_at') FROM {name} ORDER BY ALL"
                ).fetchall()
                for name in names
                if name in existing_names
            }

    def copy_inputs(self, root):
        """Copy the inputs, but no results, to `root` and return a builder for the copy."""
        ignored = shutil.ignore_patterns(".molpath", "warehouse.duckdb", "reports")
        shutil.copytree(self.save().root, root, ignore=ignored)
        builder = ProjectBuilder(root, **copy.deepcopy(self.config))
        builder.tables = copy.deepcopy(self.tables)
        return builder
