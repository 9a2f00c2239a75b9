"""Tests of model export, standalone prediction, sequential sampling and file exports."""

import csv
import json
import shutil

import numpy as np
import polars as pl
import pytest
import shapely
from PIL import Image

from molpath_platform import open_project, read_tiles
from molpath_platform.cohorts.annotations import read_annotations
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.errors import ConfigError
from molpath_platform.slides.sampling import compute_sampling_order
from molpath_platform.slides.slide import Slide
from molpath_platform.stats.sequential_sampling import (
    INITIAL_SAMPLE_SIZE,
    compute_next_sample_size,
    compute_standard_error,
)
from molpath_platform.studies.fitted_model import FittedModel
from molpath_platform.studies.outputs import estimate_tile_std
from molpath_platform_tests.helpers.commands import predict_rows
from molpath_platform_tests.helpers.encoders import save_encoder
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue

SMALL_CNN_OPTIONS = {
    "architecture": "small_cnn",
    "pretrained": False,
    "input_px": 16,
    "batch_size": 16,
    "epochs": 2,
}
STUDIES = {
    "linear": {},
    "risk": {"target": {"time": "months", "event": "died"}},
    "attention": {"method": "attention_mil", "options": {"epochs": 2, "hidden": 8}},
    "transfer": {
        "method": "transfer_cnn",
        "options": SMALL_CNN_OPTIONS,
        "tiles": {"size_px": 112, "mpp": 0.5},
    },
    "gated": {
        "method": "gated_cnn",
        "options": SMALL_CNN_OPTIONS,
        "tiles": {"size_px": 112},
        "gates": ["tumour"],
    },
    "svm": {
        "method": "multiscale_svm",
        "options": {"clusters": 2},
        "tiles": {"size_px": 128},
        "encoder": "tiny",
    },
}


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    project = ProjectBuilder(
        tmp_path_factory.mktemp("trained"), encoder="tiny", tiles={"size_px": 112}
    )
    save_encoder(project.root / "tiny")
    project.add_cohort("train", 12, "slides").add_cohort("new", 2, "slides", first_seed=100)
    for index in range(16):
        directory = project.root / "tiles" / ("tumor", "other")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_test_tissue(index, (224, 224), atypia=index % 2)).save(
            directory / f"{index}.png"
        )
    project.config["cohorts"]["tiles"] = {"labelled_tiles": "tiles", "mpp": 0.5}
    gate = {"kind": "tumour", "train": "tiles", "size_px": 112, "folds": 2, "threshold": 0.01}
    project.config["gates"] = {"tumour": gate | {"options": SMALL_CNN_OPTIONS}}
    for name, settings in STUDIES.items():
        project.add_study(name, apply=["new"], **settings | {"folds": 2})
    project.run_successfully()
    return project


def query_prediction(project, study, patient):
    return project.query_rows(
        "SELECT predicted, prediction_set, coalesce(confidence, risk), model_version FROM "
        "patient_predictions WHERE study = ? AND patient_id = ? AND variant IS NULL",
        study,
        patient,
    )[0]


def assert_prediction_matches(row, expected):
    predicted, classes, expected_score, version = expected
    assert (row["predicted"], row["prediction_set"], row["model_version"]) == (
        predicted,
        classes,
        version,
    )
    assert (row["confidence"] or row["risk"]) == pytest.approx(expected_score, rel=1e-5)


def test_exported_models_reproduce_pipeline_predictions(trained_project, tmp_path):
    importing_project = ProjectBuilder(tmp_path / "other", tiles={"size_px": 300, "stain": "none"})
    importing_project.add_cohort("new", 2, "slides", first_seed=100).add_patient(
        "new", "renamed", 3
    )
    slides = [
        trained_project.root / "new" / "0100.svs",
        trained_project.root / "train" / "0003.svs",
    ]
    for study in STUDIES:
        for row in predict_rows(trained_project.root, study, slides):
            assert_prediction_matches(
                row, query_prediction(trained_project, study, row["slide_id"])
            )
        open_project(trained_project.root).load_model(study).export(tmp_path / "away")
        (tmp_path / "away").rename(importing_project.root / study)
        assert_prediction_matches(
            predict_rows(tmp_path, str(importing_project.root / study), slides[:1])[0],
            query_prediction(trained_project, study, "0100"),
        )
        importing_project.config.setdefault("studies", {})[study] = {"model": study, "apply": "new"}
        for file in (importing_project.root / study).glob("*.*"):
            assert b'0003"' not in file.read_bytes() and not file.name.endswith(".parquet")
    assert importing_project.run_successfully().models_trained == 0
    for study in STUDIES:
        assert query_prediction(importing_project, study, "0101") == query_prediction(
            trained_project, study, "0101"
        )
    assert importing_project.query_rows(
        "SELECT DISTINCT n FROM metrics WHERE level = 'patient' AND study = 'linear'"
    ) == [(2,)]
    card = (importing_project.root / "linear" / "MODEL_CARD.md").read_text()
    assert all(
        expected_text in card
        for expected_text in ("## Limits", "| AUC |", "| mpp | 0.5 |", "| train | 12 |")
    )


def test_predict_handles_invalid_slides_heat_maps_and_sampling(trained_project, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "broken.svs").write_bytes(b"II*\0")
    shutil.copy(trained_project.root / "new" / "0100.svs", tmp_path / "a" / "big.svs")
    shutil.copy(trained_project.root / "new" / "0100.svs", tmp_path / "copy.svs")
    write_pyramid(tmp_path / "bare.svs", draw_test_tissue(100, atypia=0), None, downsamples=(1,))
    write_pyramid(
        tmp_path / "big.svs", draw_test_tissue(7, (1000, 1000)), 0.5, size_px=(3360, 3360)
    )
    rows = {
        row["slide_id"]: row
        for row in predict_rows(
            trained_project.root, "linear", [tmp_path], heat_map_directory=tmp_path / "a"
        )
    }
    assert "Unreadable" in rows["broken"]["reason"] and "--mpp" in rows["bare"]["reason"]
    full_prediction = rows["big~2"]
    assert rows["copy"]["scores"] == rows["big"]["scores"] != full_prediction["scores"]
    assert (
        Image.open(full_prediction["heat_map"]).width > 1000
        and full_prediction["standard_error"] == 0
    )
    (mpp_prediction,) = predict_rows(
        trained_project.root, "linear", [tmp_path / "bare.svs"], mpp=0.5
    )
    assert_prediction_matches(mpp_prediction, query_prediction(trained_project, "linear", "0100"))

    (initial_sample,) = predict_rows(
        trained_project.root, "linear", [tmp_path / "big.svs"], tolerance=1
    )
    (early_prediction,) = predict_rows(
        trained_project.root,
        "linear",
        [tmp_path / "big.svs"],
        tolerance=initial_sample["standard_error"] * 0.6,
    )
    assert (
        INITIAL_SAMPLE_SIZE
        == initial_sample["n_tiles"]
        < early_prediction["n_tiles"]
        < full_prediction["n_tiles"]
    )
    assert early_prediction["share_read"] == pytest.approx(
        early_prediction["n_tiles"] / full_prediction["n_tiles"], rel=0.02
    )
    assert early_prediction["standard_error"] <= initial_sample["standard_error"] * 0.6
    assert early_prediction["scores"] == pytest.approx(
        full_prediction["scores"], abs=4 * early_prediction["standard_error"]
    )
    with pytest.raises(ConfigError, match="averages over tiles"):
        predict_rows(trained_project.root, "attention", [tmp_path / "big.svs"], tolerance=0.1)


def test_exported_tiles_and_geojson_have_correct_coordinates(
    trained_project, tmp_path, monkeypatch
):
    project = open_project(trained_project.root)
    project.export_tiles(tmp_path, slide_ids="0100", tiling="112px_0p5mpp_macenko", max_per_slide=3)
    files = list((tmp_path / "new" / "0100").iterdir())
    for file in files:
        corner = [list(map(int, file.stem.split("_")))]
        assert (
            np.asarray(Image.open(file))
            == read_tiles(trained_project.root / "new" / "0100.svs", corner, 112, 0.5, "macenko")[0]
        ).all()
    assert len(files) == 3

    def initialize_with_bounds(slide, *arguments, initialize=Slide.__init__, **keywords):
        initialize(slide, *arguments, **keywords)
        slide.bounds = (112, 56, *slide.bounds[2:])

    monkeypatch.setattr(Slide, "__init__", initialize_with_bounds)
    project.export_scores("linear", tmp_path, slide_ids="0100")
    project.export_tissue(tmp_path, slide_ids="0100")
    features = json.loads((tmp_path / "new" / "0100.linear.kind.geojson").read_text())["features"]
    exported_scores = {
        tuple(np.add(feature["geometry"]["coordinates"][0][0], (112, 56))): feature["properties"][
            "measurements"
        ]["P(b)"]
        for feature in features
    }
    rows = trained_project.query_rows(
        "SELECT x, y, scores[2] FROM tile_predictions WHERE study = 'linear' AND slide_id = '0100'"
    )
    assert exported_scores == {(x, y): compute_probability for x, y, compute_probability in rows}
    area = read_annotations(tmp_path / "new" / "0100.tissue.geojson", (112, 56)).compute_areas()[
        ("Tissue",)
    ]
    assert shapely.bounds(area) == pytest.approx((112, 56, 448, 336), abs=8)
    with pytest.raises(ConfigError, match="inputs are never written to"):
        project.export_tissue(trained_project.root / "new" / "out")


def test_replacing_imported_model_refreshes_predictions(project, tmp_path):
    importing_project = ProjectBuilder(tmp_path / "other").add_cohort("new", 8, first_seed=100)
    importing_project.config["studies"] = {
        "imported": {"model": "../model", "apply": "new", "target": "other"}
    }
    versions = []
    for relabelled_id in ("0000", "0002"):
        project.tables["train"][relabelled_id]["kind"] = "b"
        # Typical features of class a, so that the call is discordant in any fold.
        noise = np.random.default_rng(int(relabelled_id)).normal(0, 0.01, (4, 8))
        project.write_features("train", relabelled_id, noise)
        project.run_successfully()
        open_project(project.root).load_model("kind").export(tmp_path / "model")
        importing_project.run_successfully()
        assert query_prediction(importing_project, "imported", "0100") == query_prediction(
            project, "kind", "0100"
        )
        versions.append(query_prediction(project, "kind", "0100")[-1])
    assert not importing_project.run_successfully().materialized
    assert project.query_rows(
        "SELECT DISTINCT previous_version, model_version FROM version_changes"
    ) == [tuple(versions)]
    assert (
        project.query_scalar(
            "SELECT count(*) FROM version_changes WHERE previous_confidence != confidence"
        )
        == 38
    )
    assert {"0000", "0002"} <= {
        patient_id
        for (patient_id,) in project.query_rows("SELECT patient_id FROM discordant_patients")
    }
    assert project.query_scalar("SELECT min(second_share) FROM heterogeneous_tumours") >= 0.25
    assert not project.query_rows(
        "SELECT table_name, column_name FROM duckdb_columns() WHERE NOT internal AND comment IS "
        "NULL AND table_name != 'patients'"
    )

    predictions = json.loads(
        project.run_cli(
            "predict", str(tmp_path / "model"), str(project.root / "new"), "--json"
        ).stdout
    )
    assert_prediction_matches(predictions[0], query_prediction(project, "kind", "0100"))
    (tmp_path / "model" / "0-final.safetensors").write_bytes(b"truncated")
    assert "not as it was exported" in importing_project.run().errors["studies/imported/model"]
    (tmp_path / "model" / "notes.txt").touch()
    with pytest.raises(ConfigError, match="holds other files"):
        open_project(project.root).load_model("kind").export(tmp_path / "model")


def test_formulas_are_escaped_in_csv_and_unchanged_in_parquet(project, tmp_path):
    project.run_successfully()
    texts = ["=1+1", "@x", " =a", "-2+3", "+x", "\tx", "-1.5", "a=b", "line\nbreak"]
    literals = ", ".join(f"$${text}$$" for text in texts)
    sql = f'SELECT t AS "=h", -2 AS n FROM unnest([{literals}]) AS u(t)'
    open_project(project.root).export_query(sql, tmp_path / "out.csv")
    open_project(project.root).export_query(sql, tmp_path / "out.parquet")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=h", "n"],
            *([f"'{text}", "-2"] for text in texts[:6]),
            *([text, "-2"] for text in texts[6:]),
        ]
    assert pl.read_parquet(tmp_path / "out.parquet")["=h"].to_list() == texts
    with pytest.raises(ConfigError, match="never written"):
        open_project(project.root).export_query(sql, project.root / "train.csv")


@pytest.mark.parametrize("averages", ["outputs", "probabilities"])
@pytest.mark.parametrize("pattern", ["scattered", "regions", "small_focus", "saturated"])
def test_sequential_sampling_interval_has_nominal_coverage(pattern, averages):
    rng = np.random.default_rng(0)
    cells = np.indices((100, 100)).reshape(2, -1).T
    logit_offsets = {
        "scattered": 0,
        "saturated": rng.normal(4, 9, len(cells)),
        "regions": 4 * np.sin(cells[:, 0] / 9),
        "small_focus": 8 * (np.hypot(*(cells - 30).T) < 10),
    }
    logits = np.column_stack(
        [np.zeros(len(cells)), logit_offsets[pattern] + rng.normal(0, 2, len(cells))]
    )
    fitted_model = FittedModel("classes", ["a", "b"], 0.8, [0, 0], None, [], 1, {}, {})

    def compute_probability(rows):
        mean = (
            logits[rows].mean(axis=0)
            if averages == "outputs"
            else np.log(fitted_model.apply_softmax(logits[rows]).mean(axis=0))
        )
        return fitted_model.calibrate_outputs(mean)[1]

    full_probability = compute_probability(slice(None))
    covered = []
    for seed in range(300):
        order = compute_sampling_order(cells, seed)
        sample_size = INITIAL_SAMPLE_SIZE
        while sample_size:
            rows = order[:sample_size]
            tile_std = estimate_tile_std(fitted_model, logits[rows], averages)
            sample_size = compute_next_sample_size(tile_std, len(rows), len(cells), 0.015)
        covered.append(
            abs(compute_probability(rows) - full_probability)
            <= 1.96 * compute_standard_error(tile_std, len(rows), len(cells))
        )
    assert np.mean(covered) >= 0.92  # 95%, less 2.4 standard errors of this trial.
