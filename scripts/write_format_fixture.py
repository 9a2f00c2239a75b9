"""Archive a project and exports that a released MolPath wrote, for the upgrade tests.

The inputs are simulated here. Everything else is written by the `molpath` executable of the
release, which also records the results that later releases must reproduce.

    python scripts/write_format_fixture.py RELEASE/.venv/bin/molpath format_1.tar.zst
"""

import argparse
import json
import subprocess
import tarfile
import tempfile
from compression.zstd import CompressionParameter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import polars as pl
import yaml
from PIL import Image

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform_tests.helpers.encoders import save_encoder

_SLIDE_SIZE_PX = (384, 288)
_MPP = 0.5
_VIEW_TILE_COUNT = 301_000
"""A table with this many rows is published as a view of Parquet files."""
_NETWORK_OPTIONS = {
    "architecture": "small_cnn",
    "pretrained": False,
    "input_px": 16,
    "batch_size": 16,
    "epochs": 4,
}
_SLIDE_STUDY = {"target": "kind", "train": "train", "apply": "new", "folds": 2}
_STUDIES: dict[str, dict[str, Any]] = {
    "features": _SLIDE_STUDY | {"train": "train_features", "apply": "new_features"},
    "linear": _SLIDE_STUDY,
    "risk": _SLIDE_STUDY | {"target": {"time": "months", "event": "died"}},
    "number": _SLIDE_STUDY
    | {
        "target": {"numeric": "atypia"},
        "tiles": {"stain": "reinhard", "stain_reference": "reference.png"},
    },
    "attention": _SLIDE_STUDY | {"method": "attention_mil", "options": {"epochs": 4, "hidden": 8}},
    "transfer": _SLIDE_STUDY
    | {
        "method": "transfer_cnn",
        "options": _NETWORK_OPTIONS,
        "tiles": {"size_px": 96, "mpp": 0.5},
        "folds": None,
        "held_out": "patient_id LIKE 'train-2%'",
    },
    "gated": _SLIDE_STUDY
    | {
        "method": "gated_cnn",
        "options": _NETWORK_OPTIONS,
        "tiles": {"size_px": 96},
        "gates": ["tumour"],
    },
    "multiscale": _SLIDE_STUDY
    | {
        "method": "multiscale_svm",
        "options": {"clusters": 2},
        "tiles": {"size_px": 128},
        "encoder": "encoder",
    },
    "morphometric": {"method": "morphometric_subtypes", "train": "train", "apply": "new"},
    "cascade": _SLIDE_STUDY
    | {
        "method": "response_cascade",
        "tiles": {"size_px": 96, "mpp": 0.5},
        "options": _NETWORK_OPTIONS
        | {
            "learning_rate": 0.03,
            "epochs": 10,
            "trees": 10,
            "min_nuclei": 10,
            "region_px": 192,
            "region_mpp": 0.5,
        },
    },
}
_CONFIG: dict[str, Any] = {
    "version": 1,
    "simulated": True,
    "encoder": "encoder",
    "tiles": {"size_px": 96},
    "cohorts": {
        "train": {"slides": "train", "clinical": "patients.csv", "annotations": "regions"},
        "new": {"slides": "new", "clinical": "patients.csv"},
        "train_features": {"features": "train_features", "clinical": "patients.csv"},
        "new_features": {"features": "new_features", "clinical": "patients.csv"},
    },
    "gates": {
        "tumour": {
            "kind": "tumour",
            "train": "train",
            "size_px": 96,
            "folds": 2,
            "threshold": 0.2,
            "options": _NETWORK_OPTIONS,
        }
    },
    "studies": _STUDIES,
    "survival": {"overall": {"cohort": "train", "time": "months", "event": "died", "by": "linear"}},
}
_PATIENT_COUNTS = {"train": 24, "new": 2, "train_features": 16, "new_features": 2}


@dataclass(frozen=True)
class Release:
    """The command line of a released MolPath, applied to one project."""

    executable: Path
    project_directory: Path

    def run_command(self, *arguments: str | Path) -> str:
        """Return the standard output of `molpath` with `arguments`."""
        command = [self.executable, *arguments, "--project", self.project_directory]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def query_rows(self, query: str) -> list[dict[str, Any]]:
        """Return the rows of `query` in the project's warehouse."""
        return json.loads(self.run_command("sql", query, "--format", "json"))


def write_slide(directory: Path, patient_id: str, atypia: float, rng: np.random.Generator) -> None:
    """Write a simulated slide whose left three quarters are tumour, and their outline."""
    morphology = Morphology(atypia, tumour_density=3, tumour_span=(0, 0.75))
    rgb = draw_tissue(_SLIDE_SIZE_PX, _MPP, morphology, Stain(), rng, has_edge=False)
    write_pyramid(directory / f"{patient_id}.svs", rgb, _MPP, downsamples=(1,))
    outline = {
        "geometry": {"type": "Polygon", "coordinates": [[[0, 0], [288, 0], [288, 288], [0, 288]]]},
        "properties": {"name": "Tumor"},
    }
    (directory.parent / "regions" / f"{patient_id}.json").write_text(json.dumps(outline))


def write_inputs(project_directory: Path) -> pl.DataFrame:
    """Write the simulated cohorts, the encoder and the config. Return the patient table."""
    rng = np.random.default_rng(0)
    (project_directory / "regions").mkdir(parents=True)
    rows = []
    for cohort, patient_count in _PATIENT_COUNTS.items():
        directory = project_directory / cohort
        directory.mkdir()
        for index in range(patient_count):
            patient_id = f"{cohort}-{index:02}"
            is_positive = index % 2
            atypia = round(rng.normal(0.2 + 0.6 * is_positive, 0.05), 2)
            if "slides" in _CONFIG["cohorts"][cohort]:
                write_slide(directory, patient_id, atypia, rng)
            else:
                features = rng.normal(is_positive, size=(8, 4))
                if patient_id == "new_features-00":
                    features = np.resize(features[0], (_VIEW_TILE_COUNT, 4))
                with h5py.File(directory / f"{patient_id}.h5", "w") as file:
                    file["features"] = features.astype(np.float32)
            rows.append(
                {
                    "patient_id": patient_id,
                    "kind": "ab"[is_positive],
                    "atypia": atypia,
                    "months": round(rng.exponential(15 if is_positive else 60), 1),
                    "died": int(rng.random() < 0.8),
                }
            )
    reference = draw_tissue((96, 96), _MPP, Morphology(), Stain(strength=1.2), rng, has_edge=False)
    Image.fromarray(reference).save(project_directory / "reference.png")
    save_encoder(project_directory / "encoder", channels=(8, 8, 8, 16))
    (project_directory / "molpath.yaml").write_text(yaml.safe_dump(_CONFIG, sort_keys=False))
    return pl.DataFrame(rows)


def write_release_outputs(executable: Path, directory: Path) -> None:
    """Fill `directory` with `project/`, `exports/` and `expected.json`."""
    release = Release(executable, directory / "project")
    patients = write_inputs(release.project_directory)
    table_path = release.project_directory / "patients.csv"
    # One label is corrected between two runs, so that the history holds a superseded model.
    is_mislabelled = pl.col("patient_id") == "train_features-00"
    mislabelled = patients.with_columns(
        kind=pl.when(is_mislabelled).then(pl.lit("b")).otherwise("kind")
    )
    for table in (mislabelled, patients):
        table.write_csv(table_path)
        release.run_command("run")
    release.run_command("prune")

    predictions = {}
    for name, study in _STUDIES.items():
        export_directory = directory / "exports" / name
        release.run_command("export", "model", name, export_directory)
        slide_directory = release.project_directory / study["apply"]
        output = release.run_command("predict", export_directory, slide_directory, "--json")
        predictions[name] = [row | {"slide": None} for row in json.loads(output)]
    row_counts = {
        row["name"]: release.query_rows(f"SELECT count(*) AS n FROM {row['name']}")[0]["n"]
        for row in release.query_rows("SHOW TABLES")
    }
    tables = {
        name: release.query_rows(f"FROM {name}_history")
        for name in ("models", "patient_predictions", "patient_scores", "metrics")
    }
    expected = {"row_counts": row_counts, "history": tables, "predictions": predictions}
    (directory / "expected.json").write_text(json.dumps(expected))


def write_archive(directory: Path, archive_path: Path) -> None:
    """Archive `directory` without Dagster's run log, the reports and the UI's images."""

    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        is_excluded = member.name.endswith((".molpath/dagster", "/reports", ".picture"))
        return None if is_excluded else member

    # A long window lets the copies of one file in several exports share their bytes.
    options = {CompressionParameter.compression_level: 17, CompressionParameter.window_log: 27}
    with tarfile.open(archive_path, "w:zst", options=options) as archive:
        archive.add(directory, ".", filter=filter_member)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", type=Path, help="The release's `molpath` executable.")
    parser.add_argument("archive_path", type=Path, help="The .tar.zst file to write.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="molpath-fixture-") as directory:
        write_release_outputs(arguments.executable, Path(directory))
        write_archive(Path(directory), arguments.archive_path)


if __name__ == "__main__":
    main()
