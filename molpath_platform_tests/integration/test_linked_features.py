"""A cohort with `slides` and `features` scores the features, and draws the scores on the slides."""

import base64
import io
import json
import re

import numpy as np
import pytest
import shapely
from PIL import Image

from molpath_platform import open_project
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.assets.project import load_project
from molpath_platform.assets.studies.report import slide_section
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.engine import fingerprints
from molpath_platform.errors import MolPathError
from molpath_platform_tests.helpers import feature_files
from molpath_platform_tests.helpers.project_builder import ProjectBuilder

EXTENT_PX = 64
MPP = 0.5
TUMOUR_ROWS = ["........", "....sTT.", "...ssTT.", "....sT..", "........"]
STROMA_ROWS = [row.replace("T", "s") for row in TUMOUR_ROWS]
TUMOUR_XY = {(320, 64), (384, 64), (320, 128), (384, 128), (320, 192)}
TUMOUR_IDS = [f"tumour{index}" for index in range(4)]


def add_patient(project, name, rows, write):
    """Add a slide, and features that are the mean colours of its tissue tiles."""
    seed = len(project.tables.setdefault("train", {}))
    rgb, xy = feature_files.draw_grid(rows, EXTENT_PX, seed)
    (project.root / "slides").mkdir(exist_ok=True)
    write_pyramid(project.root / "slides" / f"{name}.svs", rgb, MPP, downsamples=(1,))
    colours = [rgb[y : y + EXTENT_PX, x : x + EXTENT_PX].mean(axis=(0, 1)) for x, y in xy]
    values = np.float32(colours + np.random.default_rng(seed).normal(0, 3, (len(xy), 3)))
    kind = "tumour" if "T" in "".join(rows) else "stroma"
    project.tables["train"][name] = {"patient_id": name, "kind": kind}
    return write(project.root / "features", name, values, xy, EXTENT_PX, MPP)


@pytest.fixture(scope="module")
def linked_project(tmp_path_factory):
    """Patients with tumour have the files of TRIDENT, STAMP 2, CLAM and STAMP 1, in this order."""
    cohort = {"slides": "slides", "features": "features", "clinical": "train.csv"}
    project = ProjectBuilder(tmp_path_factory.mktemp("linked"), cohorts={"train": cohort})
    for name, write in zip(TUMOUR_IDS, feature_files.WRITERS, strict=False):
        add_patient(project, name, TUMOUR_ROWS, write)
    for name in ("stroma0", "stroma1", "no_slide", "damaged", "no_features", "other_scan"):
        add_patient(project, name, STROMA_ROWS, feature_files.write_trident)
    (project.root / "slides" / "no_slide.svs").unlink()
    (project.root / "slides" / "damaged.svs").write_bytes(b"")
    (project.root / "features" / "features_uni_v2" / "no_features.h5").unlink()
    mirrored_rgb, _ = feature_files.draw_grid([row[::-1] for row in STROMA_ROWS], EXTENT_PX)
    write_pyramid(project.root / "slides" / "other_scan.svs", mirrored_rgb, MPP, downsamples=(1,))
    project.add_study("kind", folds=2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fingerprints, "_SETTLE_S", 0.02)
        monkeypatch.setattr(slide_section, "_PAIR_COUNT", len(TUMOUR_IDS))
        project.run_successfully()
    return project


def test_scores_are_highest_on_the_tumour(linked_project):
    for slide_id in TUMOUR_IDS:
        rows = linked_project.query_rows(
            "SELECT x, y FROM tile_predictions WHERE slide_id = ? ORDER BY scores[2] DESC", slide_id
        )
        assert set(rows[: len(TUMOUR_XY)]) == TUMOUR_XY, slide_id
    assert linked_project.query_scalar("SELECT count(*) FROM slide_quality") == 0, (
        "nothing is tiled"
    )


def test_unpaired_files_are_named(linked_project):
    query = "SELECT slide_id, reason_code FROM slides WHERE status = 'set_aside'"
    assert dict(linked_project.query_rows(query)) == {
        "no_features": "features_missing",
        "other_scan": "features_misaligned",
    }
    query = "SELECT slide_id FROM slide_predictions JOIN slides USING (slide_id) WHERE image_reason"
    assert sorted(linked_project.query_rows(f"{query} IS NOT NULL")) == [
        ("damaged",),
        ("no_slide",),
    ]
    notes = "\n".join(open_project(linked_project.root).check().notes["Cohort train"])
    for text in (
        "10 slides, of which 8 can be used",
        "8 have usable features, of which 6 can be drawn",
        "Only the features of no_slide are used",
        "Set aside no_features: No file in `features`",
        "Set aside other_scan: The feature file does not fit the slide",
        "Check the heat maps of tumour3: The coordinates are in the order (y, x)",
    ):
        assert text in notes


def test_report_draws_heat_maps_on_the_tumour(linked_project):
    page = (linked_project.root / "reports" / "kind.html").read_text()
    heat_maps = re.findall(r"Right · tumour\d.*?base64,.*?base64,([^\"]+)", page, re.DOTALL)
    assert len(heat_maps) == len(TUMOUR_IDS)
    for content in heat_maps:
        image = Image.open(io.BytesIO(base64.b64decode(content)))
        without_legend = image.crop((0, 0, image.width, image.width * 5 // 8))
        cells = np.asarray(without_legend.resize((8, 5), Image.Resampling.BOX), int)
        is_orange = cells[..., 0] - cells[..., 2] > 60
        assert set(map(tuple, np.argwhere(is_orange)[:, ::-1] * EXTENT_PX)) == TUMOUR_XY


def test_api_and_exports_use_level_0_pixels(linked_project, tmp_path):
    project = open_project(linked_project.root)
    result = project.export_scores("kind", tmp_path)
    assert "no_features, other_scan have no features" in result.warnings[-1]
    assert project.export_tiles(tmp_path, max_per_slide=1).item_count == 6
    for slide_id in TUMOUR_IDS:
        embeddings = project.load_embeddings("train", slide_id)
        tiles = project.load_tiles("train", slide_id, study="kind")
        np.testing.assert_array_equal(tiles.xy, embeddings.xy)
        np.testing.assert_allclose(tiles.pixels.mean(axis=(1, 2)), embeddings.values, atol=15)
        path = tmp_path / "train" / f"{slide_id}.kind.kind.geojson"
        features = json.loads(path.read_text())["features"]
        features.sort(key=lambda feature: -feature["properties"]["measurements"]["P(tumour)"])
        bounds = {shapely.geometry.shape(feature["geometry"]).bounds for feature in features[:5]}
        assert bounds == {(x, y, x + EXTENT_PX, y + EXTENT_PX) for x, y in TUMOUR_XY}
    assert len(project.load_embeddings("train", "no_slide").xy) == 9
    with pytest.raises(MolPathError, match="no_slide has only features"):
        project.load_tiles("train", "no_slide")


def test_studies_read_slides_only_if_they_must(linked_project, tmp_path):
    project = linked_project.copy_inputs(tmp_path / "copy")
    project.config["cohorts"] |= {"scans": {"slides": "slides"}, "files": {"features": "features"}}
    project.add_study("with_files", apply=["files"]).add_study("with_scans", apply=["scans"])
    project.add_study("network", method="transfer_cnn").add_study("encoded", encoder="./weights")
    project.add_study("nuclei", method="morphometric_subtypes", target="none")
    plan = AssetPlan(load_project(project.save().root))
    assert plan.feature_spec_by_study.keys() == {"kind", "with_files"}
    assert plan.input_spec_by_study.keys() == {"with_scans", "network", "encoded", "nuclei"}


@pytest.mark.slow
def test_annotations_nuclei_and_losses_of_a_linked_cohort(linked_project, tmp_path, tiny_encoder):
    project = linked_project.copy_inputs(tmp_path / "copy")
    project.run_successfully()
    project.config["cohorts"]["train"]["annotations"] = "annotations"
    project.config["tiles"] = {"size_px": 64, "stain": "none"}
    project.config["nuclei"] = {"cohorts": ["train"], "tiles": {"size_px": 64}}
    project.add_study("embedded", folds=2, encoder=str(tiny_encoder))
    for slide_id in TUMOUR_IDS:
        path = project.root / "annotations" / f"{slide_id}.geojson"
        feature_files.write_rectangles(path, Tumor=(320, 0, 512, 320), Fold=(384, 64, 448, 128))
    project.run_successfully()
    for study in ("kind", "embedded"):
        query = (
            "SELECT DISTINCT x, y FROM tile_predictions WHERE slide_id ^@ 'tumour' AND study = ?"
        )
        assert set(project.query_rows(query, study)) == TUMOUR_XY - {(384, 64)}
    assert project.query_scalar("SELECT count(*) FROM slide_nuclei") == 8
    clean_project = project.copy_inputs(tmp_path / "clean")
    clean_project.run_successfully()
    assert clean_project.snapshot_tables() == project.snapshot_tables()

    for directory, message in (("features", "feature files are"), ("slides", "slides are")):
        (project.root / directory).rename(tmp_path / directory)
        (project.root / directory).mkdir()
        assert f"{message} missing" in project.run().errors["slides[train]"]
        (tmp_path / directory).replace(project.root / directory)
