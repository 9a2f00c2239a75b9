"""The device feeder and its server. A CPU that is fed asynchronously runs the logic of a GPU."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from molpath_platform.devices import WorkerResources
from molpath_platform.errors import ConfigError, MolPathError
from molpath_platform.streaming import compilation
from molpath_platform.streaming.client import NetworkClient
from molpath_platform.streaming.compilation import CompilationPolicy
from molpath_platform.streaming.feeder import DeviceFeeder
from molpath_platform.streaming.network import Network
from molpath_platform_tests.streaming.helpers import serve_cpu

SIDE_PX = 4
BATCH_SIZE = 8


@pytest.fixture(params=["inline", "asynchronous", "cuda"])
def feeder(request):
    if request.param != "cuda":
        return DeviceFeeder("cpu", is_asynchronous=request.param == "asynchronous")
    if not torch.cuda.is_available():
        pytest.skip("requires CUDA")
    return DeviceFeeder("cuda")


def sum_channels(images):
    return images.float().sum((1, 2))


def build_network(forward=sum_channels, **options):
    return Network(forward, BATCH_SIZE * SIDE_PX**2, **options)


def draw_chunks(seed, count=25, sides_px=(SIDE_PX,)):
    rng = np.random.default_rng(seed)
    shapes = [(rng.integers(1, 20), *[rng.choice(sides_px)] * 2, 3) for _ in range(count)]
    return [rng.integers(256, size=shape, dtype=np.uint8) for shape in shapes]


def assert_sums_are_right(map_chunks, chunks):
    results = list(map_chunks(enumerate(chunks)))
    assert [key for key, _ in results] == list(range(len(chunks)))
    for (_, sums), chunk in zip(results, chunks, strict=True):
        np.testing.assert_array_equal(sums, chunk.sum((1, 2)))


def test_concurrent_callers_get_their_own_rows(feeder):
    networks = [build_network(), build_network()]

    def check_caller(seed):
        chunks = draw_chunks(seed, sides_px=(SIDE_PX, 6))
        assert_sums_are_right(lambda items: feeder.map_chunks(networks[seed % 2], items), chunks)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(check_caller, range(8)))


def test_chunks_share_full_batches_while_the_device_is_busy():
    is_released = threading.Event()
    batches = []

    def record_batch(images):
        is_released.wait(60)
        batches.append(images[:, 0, 0, 0].tolist())
        return sum_channels(images)

    feeder = DeviceFeeder("cpu", is_asynchronous=True)
    network = build_network(record_batch)
    futures = [
        feeder.submit_chunk(
            network,
            np.ones((3, SIDE_PX, SIDE_PX, 3), np.uint8),
            lambda images, factor=factor: images * factor,
        )
        for factor in range(1, 6)
    ]
    is_released.set()
    assert [future.result()[:, 0].tolist() for future in futures] == [
        [factor * SIDE_PX**2] * 3 for factor in range(1, 6)
    ]
    assert sorted(batches) == [
        [1, 1, 1, 0, 0, 0, 0, 0],
        [2, 2, 2, 3, 3, 3, 4, 4],
        [4, 5, 5, 5, 0, 0, 0, 0],
    ]


def test_only_rows_that_overflow_are_replaced(feeder):
    images = np.zeros((5, SIDE_PX, SIDE_PX, 3), np.uint8)
    images[[1, 3]] = 1
    network = build_network(
        lambda images: sum_channels(images).log(),
        forward_float32=lambda images: sum_channels(images) - 1,
    )
    output = feeder.submit_chunk(network, images).result()
    np.testing.assert_allclose(output[:, 0], [-1, np.log(16), -1, np.log(16), -1])


def test_batch_size_is_halved_until_it_fits(feeder):
    def sum_small_batch(images):
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return sum_channels(images)

    network = build_network(sum_small_batch)
    assert_sums_are_right(lambda items: feeder.map_chunks(network, items), draw_chunks(0))
    assert 2 <= network.compute_batch_size(SIDE_PX, SIDE_PX) <= 3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError])
def test_error_reaches_the_caller_and_spares_later_chunks(feeder, error):
    with pytest.raises(error):
        list(feeder.map_chunks(build_network(Mock(side_effect=error)), enumerate(draw_chunks(0))))
    assert_sums_are_right(lambda items: feeder.map_chunks(build_network(), items), draw_chunks(1))


def test_training_batches_are_uploaded_in_order(feeder):
    chunks = draw_chunks(0)
    batches = feeder.upload_batches(lambda key: (chunks[key], np.array([key])), range(25), 3)
    for key, (tiles, labels) in zip(range(25), batches, strict=True):
        assert tiles.device.type == feeder.device.type
        assert labels.tolist() == [key]
        np.testing.assert_array_equal(tiles.cpu(), chunks[key])


@pytest.mark.parametrize(
    ("image_count", "expected_image_count", "is_compiled"),
    [(256, 10_000_000, True), (256, 100_000, False), (100, 10_000_000, False)],
    ids=["long job", "short job", "readers are the limit"],
)
def test_compilation_needs_a_long_job_on_a_busy_device(
    image_count, expected_image_count, is_compiled
):
    policy = CompilationPolicy()
    decisions = [
        policy.record_batch(image_count, 256, expected_image_count, 1 + 0.1 * index)
        for index in range(50)
    ]
    assert any(decisions) == is_compiled


def test_results_are_right_without_a_compiler(monkeypatch):
    compiled = Mock(side_effect=RuntimeError("No working C++ compiler found"))
    monkeypatch.setattr(torch, "compile", Mock(return_value=compiled))
    monkeypatch.setattr(compilation, "COMPILATION_COST_S", 0)
    feeder = DeviceFeeder("cpu", is_asynchronous=True)
    images = np.concatenate(draw_chunks(0, 50))
    future = feeder.submit_chunk(build_network(is_compilable=True), images, None, 10**6)
    np.testing.assert_array_equal(future.result(), images.sum((1, 2)))
    assert compiled.call_count == 1


@dataclass(frozen=True)
class SumSpec:
    error: Exception | None = None

    def load_network(self, device):
        if self.error:
            raise self.error
        return build_network()


def test_server_returns_outputs_and_errors():
    chunks = draw_chunks(0)
    with serve_cpu() as resources:
        for error, error_type in ((ConfigError("no"), ConfigError), (KeyError("no"), RuntimeError)):
            with NetworkClient(SumSpec(error), resources) as client, pytest.raises(error_type):
                client.submit_chunk(chunks[0]).result()
        with NetworkClient(SumSpec(), resources) as client:
            assert_sums_are_right(client.map_chunks, chunks)


def test_client_reports_a_server_that_has_exited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("server")
    resources = WorkerResources("cuda:0", 1, "server")
    with NetworkClient(SumSpec(), resources) as client, pytest.raises(MolPathError, match="exited"):
        client.submit_chunk(draw_chunks(0)[0]).result()
