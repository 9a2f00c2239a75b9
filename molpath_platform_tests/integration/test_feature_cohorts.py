"""`check` and `run` agree on which feature and annotation files are used, and name the others."""

import gzip
import re

import numpy as np
import pytest

from molpath_platform import open_project
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform_tests.helpers import feature_files
from molpath_platform_tests.helpers.feature_files import write_rectangles, write_trident
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")
GRID = np.mgrid[:3, :2].reshape(2, -1).T


def add_cohort(project, name, count, write=write_trident, extent_px=512, **options):
    """Add `count` patients with 6 tiles each, cut from slides of 0.25 µm/px."""
    project.config["cohorts"][name] = {"features": name, "clinical": f"{name}.csv"}
    for index in range(count):
        patient_id = f"{name}{index}"
        values = np.random.default_rng(list(patient_id.encode())).normal(index % 2, 1, (6, 4))
        write(project.root / name, patient_id, values, GRID * extent_px, extent_px, 0.25, **options)
        row = {"patient_id": patient_id, "kind": "ab"[index % 2]}
        project.tables.setdefault(name, {})[patient_id] = row
    return project.config["cohorts"][name]


def test_model_scores_only_features_of_its_encoder_and_scale(tmp_path):
    project = ProjectBuilder(tmp_path)
    add_cohort(project, "train", 8)
    add_cohort(project, "alias", 1, feature_files.write_stamp_2)["mpp"] = 0.25
    add_cohort(project, "no_mpp", 1, feature_files.write_stamp_1)
    add_cohort(project, "version_1", 1, feature_files.write_stamp_1)["mpp"] = 0.25
    add_cohort(project, "renamed", 1, encoder="mine")["feature_encoder"] = "UNI2-h"
    add_cohort(project, "prefix", 1, encoder="uni")
    add_cohort(project, "scale", 1, extent_px=1024)
    write_trident(tmp_path / "train", "huge", np.full((6, 4), 3e38), GRID, 512, 0.25)
    write_trident(tmp_path / "train", "coarse", np.ones((6, 4)), GRID, 1024, 0.25)
    project.add_study("kind", folds=2, apply=list(project.config["cohorts"])[1:])

    errors = project.run().errors
    assert errors.keys() == {f"studies/kind/predictions[{name}]" for name in ("prefix", "scale")}
    assert "encoder is uni, not uni_v2" in errors["studies/kind/predictions[prefix]"]
    assert "tile_um is 256.0, not 128.0" in errors["studies/kind/predictions[scale]"]
    query = "SELECT cohort, max(x), max(y) FROM tile_predictions GROUP BY cohort ORDER BY cohort"
    assert project.query_rows(query) == [
        ("alias", 1024, 512),
        ("no_mpp", None, None),
        ("renamed", 1024, 512),
        ("train", 1024, 512),
        ("version_1", 1024, 512),
    ]
    query = "SELECT slide_id, reason_code FROM slides WHERE status = 'set_aside'"
    assert dict(project.query_rows(query)) == {
        "coarse": "features_mismatch",
        "huge": "bad_features",
    }

    result = open_project(project.root).check()
    assert "10 slides, of which 8 can be used." in result.notes["Cohort train"]
    assert any("Set `mpp`" in note for note in result.notes["Cohort no_mpp"])
    (problem,) = result.problems
    assert re.findall(r"cohort (\w+) differs", problem) == ["prefix", "scale"]


def test_annotations_select_the_tiles_of_feature_files(tmp_path):
    project = ProjectBuilder(tmp_path)
    add_cohort(project, "train", 8)["annotations"] = "annotations"
    for name in project.tables["train"]:
        path = tmp_path / "annotations" / f"{name}.geojson"
        write_rectangles(path, Tumor=(0, 0, 1024, 1024), Necrosis=(0, 0, 512, 512))
    np.save(tmp_path / "train" / "no_coordinates.npy", np.ones((6, 4)))
    write_rectangles(tmp_path / "annotations" / "no_coordinates.geojson", Tumor=(0, 0, 9, 9))
    project.add_study("any", folds=2).add_study("tumour", folds=2, tiles={"regions": "tumor"})
    project.run_successfully()
    query = "SELECT DISTINCT study, n_tiles FROM slide_predictions"
    assert dict(project.query_rows(query)) == {"any": 4, "tumour": 3}
    reason = project.query_scalar("SELECT reason FROM slides WHERE status = 'set_aside'")
    assert reason == "Its annotations cannot be applied. The feature file has no coordinates."
    embeddings = open_project(project.root).load_embeddings("train", "train0", study="tumour")
    assert embeddings.xy.tolist() == [[0, 512], [512, 0], [512, 512]]


def test_every_file_is_used_or_named(tmp_path, tiny_encoder):
    cohort = {"slides": "slides", "annotations": "annotations", "slide_table": "slides.csv"}
    project = ProjectBuilder(tmp_path, cohorts={"main": cohort}, encoder=str(tiny_encoder))
    # A glass margin of 64 µm is too wide to count as a gap in the tissue.
    project.config["tiles"] = {"size_px": 64, "mpp": 1, "stain": "none"}
    for seed, name in enumerate(["a", "b", "c", "P0/HE", "P1/HE", "P2/HE"]):
        rgb, _ = feature_files.draw_grid([".....", ".sss.", ".sss.", "....."], 64, seed)
        (tmp_path / "slides" / name).parent.mkdir(parents=True, exist_ok=True)
        write_pyramid(tmp_path / "slides" / f"{name}.svs", rgb, 1, downsamples=(1,))
    (tmp_path / "slides.csv").write_text("slide,patient\nP0/HE.svs,p0\nP1/HE.svs,p1\nlost.svs,p9\n")
    directory = tmp_path / "annotations"
    path = write_rectangles(directory / "b_annotations.geojson", Tumor=(64, 64, 192, 128))
    (directory / "a.geojson.gz").write_bytes(gzip.compress(path.read_bytes()))
    vertices = "".join(f"ROI_0,{x},{y}\n" for x, y in [(64, 64), (192, 64), (192, 128), (64, 128)])
    (directory / "c.csv").write_text(f"ROI_Name,X_base,Y_base\n{vertices}")
    write_rectangles(directory / "P1" / "HE.geojson", Artefact=(64, 64, 128, 128))
    write_rectangles(directory / "no_such_slide.geojson", Tumor=(0, 0, 9, 9))
    write_rectangles(directory / "P0_HE.geojson", Line=(0, 0, 9, 0))
    for name in ("annotations/a.csv", "annotations/a.qpdata", "slides/d.tmap", "slides/e.svs.part"):
        (tmp_path / name).write_text("Image,Area\n")

    project.run_successfully()
    query = (
        "SELECT slide_id, patient_id, kept + blur FROM slides LEFT JOIN slide_quality "
        "USING (slide_id) ORDER BY slide_id"
    )
    assert project.query_rows(query) == [
        ("HE", "HE", None),
        ("P0_HE", "p0", 6),
        ("P1_HE", "p1", 5),
        *((name, name, 2) for name in "abc"),
    ]
    expected = {"no_such_slide.geojson", "P0_HE.geojson", "a.csv", "a.qpdata", "d.tmap", "HE", "4"}
    query = "SELECT item FROM unused_inputs WHERE asset = 'slides[main]'"
    assert {item for (item,) in project.query_rows(query)} == expected
    assert {row["item"] for row in open_project(project.root).check().unused} == expected
