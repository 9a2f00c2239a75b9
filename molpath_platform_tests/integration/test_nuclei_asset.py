"""The `nuclei` asset with users' label images, its export, and fine-tuning of the segmenter."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from scipy.spatial import KDTree

from molpath_platform import open_project
from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.demo.tissue import Morphology
from molpath_platform.errors import InputError
from molpath_platform_tests.helpers.commands import invoke_cli
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.methods.helpers import draw_labelled_tissue


def test_label_images_are_measured_exported_and_sampled(tmp_path):
    project = ProjectBuilder(
        tmp_path / "project",
        cohorts={"cohort": {"slides": "slides", "nucleus_labels": "labels"}},
        nuclei={"cohorts": "cohort", "per_slide": "all"},
    )
    label_directory = project.root / "labels"
    label_directory.mkdir()
    label_images = {}
    for seed, slide_id in enumerate(("png", "tif", "npy", "none", "square")):
        rgb, label_images[slide_id] = draw_labelled_tissue(seed)
        write_pyramid(project.root / "slides" / f"{slide_id}.svs", rgb, 0.5, downsamples=(1,))
    Image.fromarray(label_images["png"].astype(np.uint16)).save(label_directory / "png.png")
    tifffile.imwrite(
        label_directory / "tif.svs.tif",
        label_images["tif"].repeat(2, 0).repeat(2, 1),
        tile=(128, 256),
        compression="zlib",
    )
    np.save(label_directory / "npy.npy", label_images["npy"])
    np.save(label_directory / "square.npy", label_images["square"][:, :512])
    project.run_successfully()

    for slide_id in ("png", "tif", "npy"):
        ((nucleus_count, area_um2),) = project.query_rows(
            "SELECT count(*), sum(area_um2) FROM nuclei WHERE slide_id = ?", slide_id
        )
        labels = label_images[slide_id]
        assert nucleus_count == pytest.approx(len(np.unique(labels)) - 1, rel=0.01)
        assert area_um2 == pytest.approx((labels > 0).sum() / 4, rel=0.01)
    reasons = dict(
        project.query_rows("SELECT slide_id, reason FROM slides WHERE status = 'set_aside'")
    )
    assert "no label image" in reasons["none"]
    assert "cover the whole slide" in reasons["square"]

    open_project(project.root).export_nuclei(tmp_path / "output", slide_ids=["tif"])
    geojson = (tmp_path / "output" / "cohort" / "tif.nuclei.geojson").read_text()
    polygons = shapely.get_parts(shapely.from_geojson(geojson))
    exported_xy = shapely.get_coordinates(shapely.centroid(polygons))
    stored_xy = np.array(project.query_rows("SELECT x, y FROM nuclei WHERE slide_id = 'tif'"))
    assert len(exported_xy) == len(stored_xy)
    assert np.median(KDTree(stored_xy).query(exported_xy)[0]) < 0.1
    assert len(json.loads(geojson)["features"][0]["properties"]["measurements"]) == 15

    project.config["nuclei"]["per_slide"] = 100
    project.run_successfully()
    assert project.query_rows("SELECT DISTINCT count(*) FROM nuclei GROUP BY slide_id") == [(100,)]


def test_fine_tuning_adapts_to_masks_that_omit_small_nuclei(tmp_path, capsys):
    image_directory = tmp_path / "images"
    mask_directory = tmp_path / "masks"
    weights_path = tmp_path / "weights.safetensors"
    image_directory.mkdir()
    mask_directory.mkdir()
    for seed in range(5):
        rgb, labels = draw_labelled_tissue(seed, (256, 256), Morphology(0.9, 1, 2))
        is_small = np.bincount(labels.ravel()) < 110
        Image.fromarray(rgb).save(image_directory / f"{seed}.png")
        np.save(mask_directory / f"{seed}.npy", np.where(is_small[labels], 0, labels))
    invoke_cli(
        "tune-nuclei", image_directory, mask_directory, weights_path, "--mpp=0.5", "--steps=40"
    )
    output_lines = capsys.readouterr().out.splitlines()
    default_score, tuned_score = (float(line.split()[2][:-1]) for line in output_lines)
    assert tuned_score > default_score

    (mask_directory / "3.npy").unlink()
    with pytest.raises(InputError, match="no mask for 3"):
        invoke_cli(
            "tune-nuclei", image_directory, mask_directory, weights_path, "--mpp=0.5", "--steps=1"
        )
