"""The API against SQL, for each method and kind of target, in a project of release 0.1.0."""

import shutil
import tarfile

import cv2
import numpy as np
import pytest
import yaml
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import cosine_similarity

from molpath_platform import open_project
from molpath_platform.slides.features import read_features
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.integration.test_format_upgrade import ARCHIVE_PATH
from molpath_platform_tests.viewer.helpers import ApiClient

SLIDE = {"cohort": "new", "slide": "new-00"}
SCORED_STUDIES = (
    "linear",
    "risk",
    "number",
    "attention",
    "transfer",
    "gated",
    "multiscale",
    "cascade",
)


@pytest.fixture(scope="module")
def released_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory)
    root = directory / "project"
    return ProjectBuilder(root, **yaml.safe_load((root / "molpath.yaml").read_bytes()))


@pytest.fixture(scope="module")
def client(released_project):
    return ApiClient(released_project.root)


def test_worklist_has_the_calls_of_the_mart(released_project, client):
    calls = released_project.query_rows(
        "SELECT study, patient_id, label, predicted, round(confidence, 4), prediction_set, "
        "coalesce(NOT is_correct, false), coalesce(unsure, false), unfamiliar FROM patient_calls "
        "WHERE study IN ('linear', 'morphometric', 'cascade')"
    )
    worklists = {study: client.get_rows("worklist", study=study) for study, *_ in calls[::26]}
    columns = ("label", "predicted", "confidence", "prediction_set")
    columns += ("is_wrong", "is_unsure", "is_unfamiliar")
    assert len(worklists) == 3
    for study, patient_id, *expected in calls:
        row = worklists[study][patient_id]
        assert [row[column] for column in columns] == expected
    for row in worklists["linear"].values():
        assert row["in_study"] == row["has_image"] == (row["cohort"] in ("train", "new"))
        if row["in_study"]:
            assert row["scores"]["ab".index(row["predicted"])] == row["confidence"]


def test_worklist_of_numeric_and_survival_targets(released_project, client):
    for study, column in (("number", "value"), ("risk", "risk")):
        expected = released_project.query_rows(
            f"SELECT {column}, labels.label, time, event FROM patient_predictions JOIN labels "
            "USING (study, cohort, patient_id) WHERE study = ? AND patient_id = 'train-03'",
            study,
        )
        row = client.get_rows("worklist", study=study)["train-03"]
        assert [(row[column], row["label"], row["time"], row["event"])] == expected
        assert not row["is_wrong"]


@pytest.mark.parametrize("study", SCORED_STUDIES)
def test_prediction_layer_has_the_rows_of_the_main_model(released_project, client, study):
    layer = client.get("layers/predictions", study=study, **SLIDE)
    rows = released_project.query_rows(
        "SELECT x, y, coalesce(scores, [coalesce(value, risk)]), attention, predicted "
        "FROM tile_predictions WHERE study = ? AND slide_id = 'new-00' AND variant IS NULL "
        "ORDER BY tile",
        study,
    )
    x, y, scores, attention, calls = map(np.array, zip(*rows, strict=True))
    assert (layer["x"] == x).all() and (layer["y"] == y).all()
    assert layer["extent_px"] == (128 if study == "multiscale" else 96)
    details = client.get("slide", study=study, **SLIDE)
    assert details["layers"]["attention"] == ("attention" in layer) == (attention[0] is not None)
    if "attention" in layer:
        assert layer["relative_attention"].mean() == pytest.approx(1)
        assert attention[layer["supporting"] + layer["opposing"]].min() > 0
    if layer["classes"]:
        np.testing.assert_allclose(layer["scores"], scores)
        assert np.array(layer["classes"])[layer["call"]].tolist() == calls.tolist()
        assert set(calls[layer["supporting"]]) == {details["patient"]["predicted"]}
        assert details["patient"]["predicted"] not in calls[layer["opposing"]]
    else:
        np.testing.assert_allclose(layer["value"], scores[:, 0], rtol=1e-6)
        assert (layer["supporting"][0], layer["opposing"][0]) == (scores.argmax(), scores.argmin())
        other_layer = client.get("layers/predictions", study=study, cohort="new", slide="new-01")
        assert layer["value_range"] == other_layer["value_range"]


def test_deciding_stage_is_reported(released_project, client):
    routes = released_project.query_rows(
        "SELECT stage, min(patient_id) FROM cascade_routes WHERE cohort = 'train' GROUP BY stage"
    )
    assert len(routes) > 1
    for stage, patient_id in routes:
        decision = client.get("slide", study="cascade", cohort="train", slide=patient_id)[
            "decision"
        ]
        assert decision["stage"].lower() == stage
        assert decision["uses_tile_scores"] == (stage == "cnn") == (not decision["regions"])
        assert {region["extent_px"] for region in decision["regions"]} <= {192}
    details = client.get("slide", study="morphometric", **SLIDE)
    assert (details["decision"], details["layers"]["predictions"]) == (None, False)


def test_rejected_tiles_are_those_of_the_study(released_project, client):
    slide_id, tiling = released_project.query_rows(
        "SELECT slide_id, tiling FROM slide_quality WHERE gate > 0 AND kept > 0 ORDER BY ALL"
    )[0]
    expected = released_project.query_rows(
        "SELECT x, y, rejected FROM patches WHERE slide_id = ? AND tiling = ? AND rejected NOTNULL",
        slide_id,
        tiling,
    )
    slide = {"cohort": slide_id.partition("-")[0], "slide": slide_id}
    layer = client.get("layers/rejected", study="gated", **slide)
    codes = [layer["reasons"][index]["code"] for index in layer["reason"]]
    assert set(zip(layer["x"], layer["y"], codes, strict=True)) == set(expected)
    assert "gate" not in client.get("slide", study="linear", **slide)["quality"]


@pytest.mark.parametrize("study", ["linear", "number"])
def test_normalized_layer_shows_the_pixels_that_the_encoder_received(
    released_project, client, study
):
    tiles = open_project(released_project.root).load_tiles("new", "new-00", study=study)
    x, y = tiles.xy[5]
    errors = {}
    for stain in ("", "normalized"):
        rgb = client.get("tile", level=9, column=0, row=0, stain=stain, study=study, **SLIDE)
        difference = cv2.blur(np.float32(rgb[y : y + 96, x : x + 96]) - tiles.pixels[5], (5, 5))
        errors[stain] = np.abs(difference).mean()
    assert errors["normalized"] < 2 < errors[""]
    assert client.get(
        "tile", 409, level=9, column=0, row=0, stain="normalized", study="multiscale", **SLIDE
    )


def test_neighbours_and_map_match_the_embeddings(released_project, client):
    slides = client.get_rows("map", study="linear")
    files = dict(
        released_project.query_rows(
            "SELECT slide_id, file FROM embeddings WHERE tiling = '96px_0p5mpp_macenko'"
        )
    )
    assert slides.keys() == files.keys()
    embeddings = {name: read_features(released_project.root / files[name]) for name in slides}
    means = [features.values.mean(axis=0) for features in embeddings.values()]
    for axis, expected in zip("xy", PCA(2).fit_transform(means).T, strict=True):
        actual = [row[axis] for row in slides.values()]
        assert abs(np.corrcoef(actual, expected)[0, 1]) > 0.999
        assert 0 <= min(actual) < max(actual) <= 1

    query = embeddings.pop("new-00")
    x, y = query.xy[4] + (95, 0)
    result = client.find_neighbours(study="linear", x=x, y=y, count=5, **SLIDE)
    assert result["query"]["tile"] == 4
    similarities = {
        (slide_id, *xy): similarity
        for slide_id, features in embeddings.items()
        for xy, similarity in zip(
            features.xy.tolist(),
            cosine_similarity(query.values[4:5], features.values)[0],
            strict=True,
        )
    }
    actual = [similarities[tile["slide_id"], tile["x"], tile["y"]] for tile in result["neighbours"]]
    assert actual == pytest.approx(sorted(similarities.values())[:-6:-1], abs=1e-3)
    labels = dict(released_project.query_rows("SELECT patient_id, kind FROM patients"))
    assert all(tile["label"] == labels[tile["patient_id"]] for tile in result["neighbours"])
    assert client.get("similar", 409, study="linear", x=-5, y=0, **SLIDE)["code"] == "unavailable"

    shutil.rmtree(released_project.root / ".molpath" / "cache" / "similar_tiles")
    assert client.find_neighbours(study="linear", tile=4, count=5, **SLIDE) == result


def test_feature_only_slide_has_results_and_no_image(client):
    slide = {"study": "features", "cohort": "train_features", "slide": "train_features-00"}
    details = client.get("slide", **slide)
    assert (details["image"], details["image_error"]["code"]) == (None, "no_image")
    assert details["patient"]["split"] == "cv"
    assert client.get("thumbnail", 409, **slide)["code"] == "no_image"
    assert not client.get("layers/predictions", **slide)["has_positions"]
    assert len(client.get_rows("map", study="features")) == 18
