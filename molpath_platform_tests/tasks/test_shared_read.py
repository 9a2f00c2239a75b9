"""One read of a slide gives every job the result that it has alone."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform.devices import WorkerResources
from molpath_platform.encoders.weights import Weights
from molpath_platform.engine.cache import CacheEntry, SlideJob, run_job
from molpath_platform.integrity import get_stamp
from molpath_platform.networks.classifier import build_classifier
from molpath_platform.slides import masks, spool, tiles
from molpath_platform.slides.features import read_features
from molpath_platform.slides.tiled_level import TiledLevel
from molpath_platform.tasks.embeddings import embed_tiles
from molpath_platform.tasks.gates import apply_trained_gate
from molpath_platform.tasks.pixels import store_tile_sample
from molpath_platform.tasks.shared_read import run_shared_read
from molpath_platform.tasks.slides import build_candidates_job, fit_stain, tile_slide
from molpath_platform_tests.helpers.project_builder import draw_test_tissue
from molpath_platform_tests.streaming.helpers import serve_cpu

SIZE_PX = 64
STORED_SIZE_PX = 48


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A 40x slide of 8 by 6 tiles, of which 12 are blurred, and a gate."""
    directory = tmp_path_factory.mktemp("inputs")
    rgb = draw_test_tissue(0, (1024, 768), 0.25)
    rgb[128:512, 256:768] = cv2.GaussianBlur(rgb, (0, 0), 8)[128:512, 256:768]
    write_pyramid(directory / "slide.svs", rgb, 0.25, downsamples=(1,))
    gate = build_classifier("small_cnn", "linear", 2, SIZE_PX)
    save_file(gate.to_arrays(), directory / "gate.safetensors")
    return directory


@pytest.fixture(autouse=True)
def shrink_batches(monkeypatch):
    monkeypatch.setattr(tiles, "_PIXELS_PER_BATCH", 7 * SIZE_PX**2)


@pytest.fixture
def read_counts(monkeypatch):
    """Count the reads of each (x, y, size) from a slide, at the sizes of the tiles."""
    counts = Counter()
    read_region = TiledLevel.read_region

    def count_read(level, x, y, side_px, size_px):
        if size_px in (SIZE_PX, STORED_SIZE_PX):
            counts[x, y, size_px] += 1
        return read_region(level, x, y, side_px, size_px)

    monkeypatch.setattr(TiledLevel, "read_region", count_read)
    return counts


def build_jobs(cache_directory, inputs, encoder_directory, max_tiles=None):
    cache_directory.mkdir()
    path = inputs / "slide.svs"

    def build_job(name, function, **arguments):
        entry = CacheEntry(cache_directory / name, "key-0")
        return SlideJob(name, path, entry, function, arguments, get_stamp(path))

    grid = {"slide_mpp": 0.25, "size_px": SIZE_PX, "mpp": 0.5}
    tiling = build_job(
        "patches",
        tile_slide,
        **grid,
        annotations=None,
        regions=(),
        gates=[],
        refusals=[],
        pen_circles="ignore",
        max_tiles=max_tiles,
    )
    stain = build_job(
        "stain", fit_stain, slide_mpp=0.25, method="macenko", reference=None, white_balance=True
    )
    grid["patches"] = tiling.entry
    encoder = grid | {"weights": Weights("tiny", encoder_directory), "weights_version": "1"}
    return [
        tiling,
        stain,
        build_job("normalized", embed_tiles, **encoder, stain=stain.entry, scales=(1,)),
        build_job("raw", embed_tiles, **encoder, stain=None, scales=(1,)),
        build_job("multiscale", embed_tiles, **encoder, stain=stain.entry, scales=(1, 2)),
        build_job(
            "gate",
            apply_trained_gate,
            **grid,
            model=inputs / "gate.safetensors",
            input_px=SIZE_PX,
            threshold=0.5,
        ),
        build_job(
            "store",
            store_tile_sample,
            **grid,
            stain=stain.entry,
            input_px=STORED_SIZE_PX,
            stored_tiles=30,
        ),
    ]


def run_jobs_alone(jobs):
    summaries = {}
    for job in jobs:
        if job.arguments.get("stain"):
            job = replace(job, arguments=job.arguments | {"stain": summaries["stain"]["fit"]})
        summaries[job.slide_id] = run_job(job, WorkerResources())
    return summaries


def run_jobs_together(jobs, resources):
    outcomes = run_shared_read(jobs, resources)
    return {job.slide_id: outcomes[job.entry] for job in jobs if job.entry in outcomes}


@pytest.mark.parametrize(
    ("max_tiles", "is_tiled"), [(None, False), (None, True), (20, False), (100, False)]
)
def test_each_tile_is_read_once_with_identical_results(
    tmp_path, inputs, tiny_encoder, read_counts, max_tiles, is_tiled
):
    expected = run_jobs_alone(build_jobs(tmp_path / "alone", inputs, tiny_encoder, max_tiles))
    assert expected["patches"]["counts"]["blur"] >= 4
    assert max(read_counts.values()) >= 5
    jobs = build_jobs(tmp_path / "shared", inputs, tiny_encoder, max_tiles)
    actual = run_jobs_alone([jobs.pop(0)]) if is_tiled else {}
    if is_tiled:
        jobs.append(jobs.pop(0))
    read_counts.clear()
    actual |= run_jobs_together(jobs, WorkerResources())
    assert set(read_counts.values()) == {1}
    assert actual == expected, "the summaries include a digest of every file"


def test_results_are_identical_with_threads_and_a_full_spool(
    tmp_path, inputs, tiny_encoder, monkeypatch
):
    monkeypatch.setattr(spool, "MAX_SPOOL_BYTES", 100_000)
    monkeypatch.setattr("torch.set_num_threads", lambda thread_count: None)
    expected = run_jobs_alone(build_jobs(tmp_path / "alone", inputs, tiny_encoder, 20))
    jobs = build_jobs(tmp_path / "shared", inputs, tiny_encoder, 20)
    assert run_jobs_together(jobs, WorkerResources("cpu", 3)) == expected


def test_prepared_jobs_compute_no_mask_again(tmp_path, inputs, tiny_encoder, monkeypatch):
    expected = run_jobs_alone(build_jobs(tmp_path / "alone", inputs, tiny_encoder)[:3])
    jobs = build_jobs(tmp_path / "shared", inputs, tiny_encoder)[:3]
    stain_summary = run_jobs_alone([build_candidates_job(jobs[0]), jobs[1]])["stain"]
    monkeypatch.setattr(masks, "compute_masks", Mock(side_effect=AssertionError))
    assert run_jobs_together(jobs, WorkerResources()) | {"stain": stain_summary} == expected
    assert not list(tmp_path.glob("shared/candidates/*/*"))


def test_server_gives_the_embeddings_of_a_local_network(
    tmp_path, inputs, tiny_encoder, monkeypatch
):
    """The worker takes the server for a GPU, and so leaves stain normalisation to it."""
    local_jobs = build_jobs(tmp_path / "local", inputs, tiny_encoder)
    run_jobs_alone(local_jobs)
    jobs = build_jobs(tmp_path / "served", inputs, tiny_encoder)
    with serve_cpu() as resources:
        run_jobs_together(jobs, replace(resources, device="cuda:0"))
    for job, local_job in zip(jobs[2:5], local_jobs[2:5], strict=True):
        actual, expected = (read_features(item.entry.get_path(".h5")) for item in (job, local_job))
        np.testing.assert_array_equal(actual.xy, expected.xy)
        errors = np.linalg.norm(actual.values - expected.values, axis=1)
        assert (errors < 1e-4 * np.linalg.norm(expected.values, axis=1)).all()


def test_slide_without_usable_tiles_has_no_other_results(tmp_path, inputs, tiny_encoder):
    jobs = build_jobs(tmp_path / "cache", inputs, tiny_encoder)
    jobs[0].arguments["min_colour_variance"] = 1e9
    summaries = run_jobs_together(jobs, WorkerResources())
    assert summaries.keys() == {"patches", "stain"}
    assert summaries["patches"]["reason_code"] == "no_tissue"
