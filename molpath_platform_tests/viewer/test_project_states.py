"""The API while a project changes: files that go, runs, reviews and a withdrawn patient."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from molpath_platform.api.forget import forget_patient
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.engine import fingerprints
from molpath_platform.engine.locks import lock_project
from molpath_platform.methods.linear_probe import LinearProbe
from molpath_platform_tests.helpers import feature_files
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.slides.formats.test_colours import (
    apply_srgb_gamma,
    build_linear_profile,
)
from molpath_platform_tests.slides.formats.writers import write_tiff
from molpath_platform_tests.viewer.helpers import ApiClient, write_leica_slide

EXTENT_PX = 64
GRID = ["........", "....sTT.", "...ssTT.", "....sT..", "........"]
ORIGIN = (1024, 512)
BOUNDED = {"cohort": "train", "slide": "bounded"}
ODD_ID = "Ä 50% & <b>#?"


def add_slide(project, slide_id, patient_id, has_tumour):
    seed = len(project.tables["slides"])
    rows = GRID if has_tumour else [row.replace("T", "s") for row in GRID]
    rgb, xy = feature_files.draw_grid(rows, EXTENT_PX, seed)
    values = np.float32([rgb[y : y + EXTENT_PX, x : x + EXTENT_PX].mean((0, 1)) for x, y in xy])
    values += np.random.default_rng(seed).normal(0, 3, values.shape)
    path = project.root / "slides" / slide_id
    if slide_id == "bounded":
        write_leica_slide(path.with_suffix(".scn"), rgb, ORIGIN)
        xy = xy + ORIGIN
    elif slide_id.endswith("profile"):
        profile = build_linear_profile() if slide_id == "good_profile" else bytes(200)
        write_tiff(path.with_suffix(".ome.tif"), rgb, iccprofile=profile)
    else:
        write_pyramid(path.with_suffix(".svs"), rgb, 0.5, downsamples=(1,))
    feature_files.write_trident(project.root / "features", slide_id, values, xy, EXTENT_PX, 0.5)
    project.tables["slides"][slide_id] = {"slide_id": slide_id, "patient_id": patient_id}
    project.tables["train"][patient_id] = {"patient_id": patient_id, "kind": "ab"[has_tumour]}


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    """Slides with linked features. Patient `twice` has the slides `first` and `second`."""
    cohort = {"slides": "slides", "features": "features", "annotations": "regions"}
    cohort |= {"clinical": "train.csv", "slide_table": "slides.csv"}
    project = ProjectBuilder(tmp_path_factory.mktemp("viewer"), cohorts={"train": cohort})
    project.tables = {"train": {}, "slides": {}}
    (project.root / "slides").mkdir()
    for index, name in enumerate(["bounded", ODD_ID, "good_profile", "bad_profile", *"wxyz"]):
        add_slide(project, name, name, has_tumour=index % 2 == 0)
    for name in ("first", "second"):
        add_slide(project, name, "twice", has_tumour=True)
    label_rgb, _ = feature_files.draw_grid(GRID, EXTENT_PX, seed=99)
    cv2.imwrite(project.root / "slides" / "w_label.png", label_rgb)
    write_pyramid(project.root / "slides" / "photo.svs", label_rgb, None, downsamples=(1,))
    regions_path = project.root / "regions" / "bounded.geojson"
    feature_files.write_rectangles(regions_path, Tumor=(192, 64, 448, 256), Fold=(0, 0, 10, 20))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.02)
        monkeypatch.setattr(
            "molpath_platform.assets.studies.report.writer.render_formats",
            lambda figure, file_formats, simulated: dict.fromkeys(file_formats, b"<svg/>"),
        )
        project.add_study("kind", folds=2).run_successfully()
    return project


@pytest.fixture(scope="module")
def client(built_project):
    return ApiClient(built_project.root)


def test_layers_share_the_frame_of_a_slide_with_scan_bounds(client):
    assert client.get("slide", **BOUNDED)["image"]["bounds"] == [*ORIGIN, 1536, 832]
    layer = client.get("layers/predictions", **BOUNDED)
    assert (layer["extent_px"], layer["evidence_class"]) == (EXTENT_PX, "b")
    for indices, expected in (
        (layer["supporting"][:5], feature_files.TUMOUR_RGB),
        (layer["opposing"], feature_files.STROMA_RGB),
    ):
        assert len(indices) >= 4
        for x, y in zip(layer["x"][indices], layer["y"][indices], strict=True):
            crop = client.get("crop", x=x, y=y, extent=EXTENT_PX, size=32, **BOUNDED)
            assert crop.mean(axis=(0, 1)) == pytest.approx(expected, abs=3)
    tumour, fold = client.get("layers/annotations", **BOUNDED)["regions"]
    assert (tumour["name"], tumour["is_artefact"], fold["is_artefact"]) == ("Tumor", False, True)
    ((outline,),) = tumour["polygons"]
    assert (np.min(outline, axis=0) - ORIGIN).tolist() == [192, 64]


def test_icc_profile_is_applied_unless_it_is_invalid(client):
    stroma = np.array(feature_files.STROMA_RGB)
    for slide_id, expected in (("good_profile", apply_srgb_gamma(stroma)), ("bad_profile", stroma)):
        rgb = client.get("tile", cohort="train", slide=slide_id, level=9, column=0, row=0)
        assert rgb[136:184, 200:248].mean(axis=(0, 1)) == pytest.approx(expected, abs=3)


def test_slides_are_found_only_by_id(client, built_project):
    assert client.get("thumbnail", cohort="train", slide=ODD_ID).shape == (160, 256, 3)
    for slide_id in (
        "w.svs",
        "../slides/w",
        str(built_project.root / "slides" / "w.svs"),
        "' OR 1",
    ):
        assert client.get("thumbnail", 404, cohort="train", slide=slide_id)["code"] == "not_found"
    client.get("thumbnail", 404, cohort="train", slide="w_label")
    assert "no usable mpp" in client.get("thumbnail", 409, cohort="train", slide="photo")["message"]


@pytest.mark.parametrize(
    ("route", "parameters", "status", "expected_text"),
    [
        ("slide", {"study": "kinds"}, 404, "Did you mean 'kind'"),
        ("worklist", {"target": "age"}, 404, "no target age"),
        ("tile", {"level": 99, "column": 0, "row": 0}, 404, "no tile at level 99"),
        ("tile", {"level": 9, "column": -1, "row": 0}, 404, "column -1"),
        ("tile", {"level": "top"}, 400, "level: "),
        ("crop", {"x": 0, "y": 0, "extent": 900_000}, 400, "extent: "),
        ("thumbnail", {"size": 100_000}, 400, "size: "),
        ("similar", {"x": "nan", "y": 3}, 400, "both `x` and `y`"),
        ("layers/nuclei", {}, 409, "nuclei: {cohorts: [train]}"),
    ],
)
def test_bad_requests_name_their_cause(client, route, parameters, status, expected_text):
    assert expected_text in client.get(route, status, **BOUNDED, **parameters)["message"]


def test_neighbours_exclude_every_slide_of_the_patient(client):
    neighbours = client.find_neighbours(cohort="train", slide="first", x=330, y=70, count=100)[
        "neighbours"
    ]
    assert len(neighbours) == 8 * 9
    assert "twice" not in {tile["patient_id"] for tile in neighbours}
    assert {tile["label"] for tile in neighbours[:20]} == {"b"}
    slides = client.get("slide", cohort="train", slide="first")["slides"]
    assert [slide["slide_id"] for slide in slides] == ["first", "second"]


def test_missing_and_replaced_slides_keep_their_results(client, built_project):
    path = built_project.root / "slides" / "w.svs"
    content = path.read_bytes()
    slide = {"cohort": "train", "slide": "w"}
    client.get("thumbnail", **slide)
    try:
        path.unlink()
        details = client.get("slide", **slide)
        assert (details["image_error"]["code"], details["label"]) == ("slide_missing", "b")
        assert client.get("thumbnail", 410, **slide)
        shutil.copy(path.with_stem("x"), path)  # Another patient's scan, of the same size.
        assert client.get("thumbnail", 409, **slide)["code"] == "slide_changed"
        path.write_bytes(b"text")
        assert client.get("thumbnail", 422, **slide)["code"] == "unreadable"
    finally:
        path.write_bytes(content)
    assert client.get("slide", **slide)["image_error"] is None


def test_invalid_config_keeps_the_last_results(client, built_project):
    path = built_project.root / "molpath.yaml"
    text = path.read_text()
    try:
        path.write_text(text + "tiles: 3\n")
        assert "tiles" in client.get("project")["config_error"]
        assert "bounded" in client.get_rows("worklist")
    finally:
        path.write_text(text)
    assert client.get("project")["config_error"] is None


def test_results_are_served_while_a_run_holds_the_lock(client, built_project):
    with lock_project(built_project.root):
        assert client.get("project")["run"]["is_running"]
        assert client.get("layers/predictions", **BOUNDED)["count"] == 9
        assert client.post("run", 409)["code"] == "run_in_progress"
    assert not client.get("project")["run"]["is_running"]


def test_project_that_was_never_run_is_not_modified(tmp_path):
    root = ProjectBuilder(tmp_path).add_cohort("train", 2).add_study("kind").save().root
    paths = set(root.rglob("*"))
    client = ApiClient(root)
    assert client.get("project")["state"] == "never_run"
    for route in ("worklist", "map", "slide"):
        assert client.get(route, 409, **BOUNDED)["code"] == "never_run"
    assert client.get("reviews")["reviews"] == []
    assert client.http.get("/reports/kind.html").status_code == 404
    assert set(root.rglob("*")) == paths


def add_review(client, slide_id, action, status=201, **fields):
    body = {"cohort": "train", "slide_id": slide_id, "action": action, "reason": "A fold."}
    return client.post("reviews", status, **body | fields)


def list_review_states(client):
    reviews = client.get("reviews")["reviews"]
    return sorted((row["slide_id"], row["is_undone"], row["is_applied"]) for row in reviews)


def test_concurrent_reviews_are_all_kept_until_undone(client):
    version = client.get("project")["reviews_version"]
    with ThreadPoolExecutor(4) as pool:
        reviews = list(pool.map(lambda name: add_review(client, name, "flag_label"), "wwxx"))
    assert list_review_states(client) == [(name, False, False) for name in "wwxx"]
    assert client.get("project")["reviews_version"] != version
    assert len(client.get("reviews", cohort="train", slide="w")["reviews"]) == 2
    assert "reason" in add_review(client, "w", "flag_label", 400, reason=" ")["message"]
    assert "polygon" in add_review(client, "w", "keep_region", 400)["message"]
    for review in reviews:
        client.post("reviews/undo", 200, id=review["id"])
    assert list_review_states(client) == []


@pytest.mark.slow
@pytest.mark.usefixtures("stub_figure_rendering")
def test_every_answer_follows_a_review_and_its_undoing(client, built_project):
    version = client.get("project")["version"]
    polygon = np.add([(320, 0), (512, 0), (512, 128), (320, 128)], ORIGIN).tolist()
    exclusion = add_review(client, "second", "exclude_slide")
    region = add_review(client, "bounded", "exclude_region", polygon=polygon)
    assert region["polygon"] == polygon

    built_project.run_successfully()
    assert client.get("project")["version"] != version
    assert list_review_states(client) == [("bounded", False, True), ("second", False, True)]
    assert client.get("layers/predictions", **BOUNDED)["count"] == 7
    assert client.get_rows("worklist")["second"]["status"] == "set_aside"
    assert client.get("slide", cohort="train", slide="second")["image"]
    result = client.find_neighbours(cohort="train", slide="w", tile=0, count=100)
    slide_ids = [tile["slide_id"] for tile in result["neighbours"]]
    assert (slide_ids.count("second"), slide_ids.count("bounded")) == (0, 7)

    for review in (exclusion, region):
        client.post("reviews/undo", 200, id=review["id"])
    assert list_review_states(client) == [("bounded", True, False), ("second", True, False)]
    built_project.run_successfully()
    assert list_review_states(client) == []
    assert client.get("layers/predictions", **BOUNDED)["count"] == 9


@pytest.mark.slow
@pytest.mark.usefixtures("stub_figure_rendering")
def test_each_target_and_preparation_has_its_own_model(project, monkeypatch):
    monkeypatch.setattr(LinearProbe, "fits_per_preparation", True)
    project.tables["slides"] = {
        name: {
            "slide_id": name,
            "patient_id": name,
            "preparation": "frozen" if name > "0013" else "ffpe",
        }
        for name in project.tables["train"]
    }
    project.config["cohorts"]["train"]["slide_table"] = "slides.csv"
    project.add_study("kind", target=["kind", "other"], folds=2, slides="all").run_successfully()
    client = ApiClient(project.root)
    (study,) = client.get("project")["studies"]
    assert [target["classes"] for target in study["targets"]] == [["a", "b"], ["x", "y"]]
    expected = project.query_rows(
        "SELECT patient_id, variant, predicted, confidence FROM patient_predictions "
        "WHERE target = 'other' AND patient_id IN ('0000', '0020') ORDER BY ALL"
    )
    assert [row[1] for row in expected] == [None, "frozen"]
    worklist = client.get_rows("worklist", target="other")
    for name, variant, predicted, confidence in expected:
        details = client.get("slide", target="other", cohort="train", slide=name)
        assert (details["variant"], details["patient"]["confidence"]) == (variant, confidence)
        assert (worklist[name]["predicted"], worklist[name]["label"]) == (predicted, "x")
        layer = client.get("layers/predictions", target="other", cohort="train", slide=name)
        assert layer["evidence_class"] == predicted


@pytest.mark.slow
def test_run_starts_from_the_page_and_forget_reaches_the_index(project):
    client = ApiClient(project.save().root)
    assert client.post("run", 202)["started_here"]
    client.post("run", 409)
    while (state := client.get("project"))["run"]["is_running"]:
        time.sleep(1)
    assert (state["state"], state["run"]["exit_status"]) == ("ready", 0)
    assert "updated, 0 failed" in state["run"]["log"][-1]

    query = {"cohort": "train", "slide": "0000", "tile": 0, "count": 100}
    slide_id = client.find_neighbours(**query)["neighbours"][0]["slide_id"]
    index_directory = project.root / ".molpath" / "cache" / "similar_tiles"
    assert len(list(index_directory.glob("*/*.tiles"))) == 38
    cohort = "train" if slide_id in project.tables["train"] else "new"
    del project.tables[cohort][slide_id]
    (project.save().root / cohort / f"{slide_id}.h5").unlink()
    forget_patient(project.root, slide_id, confirm=True)
    assert not list(index_directory.glob("*/*"))
    assert slide_id not in client.get_rows("worklist")
    assert slide_id not in {
        tile["slide_id"] for tile in client.find_neighbours(**query)["neighbours"]
    }
