"""Formats, decoding choices and ICC profiles in a project's runs."""

from dataclasses import replace

import numpy as np
import pytest
import zarr

from molpath_platform import open_project, read_tiles
from molpath_platform.assets.cohorts import slides
from molpath_platform.devices import get_default_device
from molpath_platform.encoders.pretrained import Encoder
from molpath_platform.encoders.weights import Weights
from molpath_platform.slides.probe import probe_slide
from molpath_platform_tests.helpers.project_builder import ProjectBuilder, draw_test_tissue
from molpath_platform_tests.slides.formats.test_colours import build_linear_profile
from molpath_platform_tests.slides.formats.writers import (
    blur_image,
    describe_ome,
    write_ome_scenes,
    write_tiff,
    write_zarr,
)

MEANS_QUERY = "SELECT slide_id, n_tiles, mean FROM embeddings ORDER BY slide_id"


@pytest.fixture
def project(tmp_path, tiny_encoder):
    (tmp_path / "project" / "slides").mkdir(parents=True)
    return ProjectBuilder(
        tmp_path / "project",
        cohorts={"main": {"slides": "slides"}},
        encoder=str(tiny_encoder),
        tiles={"size_px": 112, "stain": "none"},
    )


def test_only_slides_whose_pixels_change_are_reprocessed(project, tmp_path, monkeypatch):
    directory = project.root / "slides"
    sections = [draw_test_tissue(seed) for seed in range(5)]
    planes = np.stack([blur_image(sections[0], 0.5), sections[0]])
    write_tiff(directory / "stack.ome.tif", planes, metadata=describe_ome("ZYXS"))
    scenes = [("A", sections[1], 0.5), ("B", sections[2], 0.5), ("detail", sections[3], 0.25)]
    write_ome_scenes(directory / "scenes.ome.tif", scenes)
    zarr_path = write_zarr(directory / "chunks.ome.zarr", sections[4].transpose(2, 0, 1))

    def probe_without_decoding(path):
        header = probe_slide(path)
        return replace(header, decoding=None) if path.name == "stack.ome.tif" else header

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(slides, "ASSET", replace(slides.ASSET, code_version="0"))
        earlier_release.setattr("molpath_platform.tasks.slides.probe_slide", probe_without_decoding)
        earlier_release.setattr("molpath_platform.slides.scenes.find_sharpest_plane", lambda *_: 0)
        project.run_successfully()
    first_means = project.query_rows(MEANS_QUERY)
    assert [row[:2] for row in first_means[:2]] == [("chunks", 12), ("scenes", 24)]
    assert project.query_rows("SELECT item FROM unused_inputs WHERE kind = 'file'") == [
        ("scenes.ome.tif: detail",)
    ]

    zarr.open_array(zarr_path / "0")[:, :100, :100] = sections[0][:100, :100].transpose(2, 0, 1)
    project.run_successfully()
    means = project.query_rows(MEANS_QUERY)
    assert [row == first for row, first in zip(means, first_means, strict=True)] == [
        False,
        True,
        False,
    ]
    assert len(list(project.root.glob(".molpath/cache/embeddings/*/*.h5"))) == 5
    clean_project = project.copy_inputs(tmp_path / "clean")
    clean_project.run_successfully()
    assert clean_project.query_rows(MEANS_QUERY) == means


@pytest.mark.parametrize("stain", ["none", pytest.param("macenko", marks=pytest.mark.slow)])
def test_icc_profile_reaches_tiles_and_embeddings(project, tiny_encoder, stain):
    path = project.root / "slides" / "a.ome.tif"
    linear_rgb = np.rint(255 * (draw_test_tissue(0) / 255) ** 2.2).astype(np.uint8)
    write_tiff(path, linear_rgb, iccprofile=build_linear_profile())
    project.config["tiles"]["stain"] = stain
    project.run_successfully()
    project.config["tiles"]["apply_icc"] = True
    project.run_successfully()
    results = open_project(project.root)
    embeddings = results.load_embeddings("main", "a")
    tiles = read_tiles(path, embeddings.xy, 112, 0.5, stain, apply_icc=True)
    assert (tiles != read_tiles(path, embeddings.xy, 112, 0.5, stain)).any()
    assert (results.load_tiles("main", "a").pixels == tiles).all()
    encoder = Encoder(Weights("tiny", tiny_encoder), get_default_device())
    np.testing.assert_allclose(embeddings.values, encoder.embed(tiles), atol=1e-5)
