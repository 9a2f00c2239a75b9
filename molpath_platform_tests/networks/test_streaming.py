"""Reading training batches from the tile store, and scoring streams of tiles."""

import gc
import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from molpath_platform.methods.base import Bag, Method
from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.networks import scoring, tile_dataset
from molpath_platform.networks.classifier import build_classifier, deserialize_classifier
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.slides.features import Features
from molpath_platform.slides.tile_store import StoredTiles, store_tiles
from molpath_platform.streaming.feeder import DeviceFeeder

PIXELS = np.random.default_rng(0).integers(256, size=(60, 16, 16, 3), dtype=np.uint8)


@pytest.mark.parametrize(("max_open_count", "expected_open_count"), [(100, 3), (2, 2)])
def test_each_file_is_opened_once(tmp_path, monkeypatch, max_open_count, expected_open_count):
    stores = np.split(PIXELS, [0, 7, 8, 30])
    for index in (0, 1, 3):
        store_tiles(tmp_path / str(index), [stores[index]])
        stores[index] = StoredTiles(tmp_path / str(index), 16)
    monkeypatch.setattr(tile_dataset, "_raise_descriptor_limit", lambda _: max_open_count)
    open_spy = Mock(wraps=os.open)
    monkeypatch.setattr(os, "open", open_spy)
    indices = np.random.default_rng(0).permutation(60)
    with TileDataset(stores, np.arange(60)).open_reader() as read_batch:
        for index in range(min(max_open_count, 4)):
            (tmp_path / str(index)).unlink(missing_ok=True)
        tiles, labels = read_batch(indices)
    assert open_spy.call_count == expected_open_count
    np.testing.assert_array_equal(tiles, PIXELS[indices])
    np.testing.assert_array_equal(labels, indices)


@pytest.mark.parametrize(("hard_limit", "expected"), [(100_000, 3000), (1024, 512)])
def test_descriptor_limit_is_raised_up_to_the_hard_limit(monkeypatch, hard_limit, expected):
    monkeypatch.setattr(tile_dataset.resource, "getrlimit", lambda _: (256, hard_limit))
    monkeypatch.setattr(tile_dataset.resource, "setrlimit", set_limit := Mock())
    assert tile_dataset._raise_descriptor_limit(3000) == expected
    assert set_limit.call_args.args[1] == (expected + 512, hard_limit)


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_streamed_slide_has_the_logits_of_each_model(monkeypatch, is_asynchronous):
    feeder = DeviceFeeder("cpu", is_asynchronous=is_asynchronous)
    monkeypatch.setattr(scoring, "get_feeder", lambda _: feeder)
    monkeypatch.setattr(scoring, "get_default_device", lambda: "cpu")
    monkeypatch.setattr("molpath_platform.networks.classifier.get_default_device", lambda: "cpu")
    monkeypatch.setattr("molpath_platform.networks.classifier._CPU_BATCH_PX", 8 * 16**2)
    torch.manual_seed(0)
    models = [build_classifier("small_cnn", "linear", count, 16).to_arrays() for count in (2, 3)]
    xy = np.arange(120).reshape(60, 2)

    def stream_features():
        return map(Features, np.split(PIXELS, 20), np.split(xy, 20), strict=True)

    bag = Bag("slide", "", 60, np.zeros(1), None, stream_features)
    for encode_slide in (TransferCnn.encode_slide, Method.encode_slide):
        for arrays, tiles in zip(models, encode_slide(TransferCnn(), models, bag), strict=True):
            expected = deserialize_classifier(arrays).compute_logits(PIXELS)
            np.testing.assert_allclose(tiles.values, expected, atol=1e-5)
            np.testing.assert_array_equal(tiles.xy, xy)


def test_network_is_loaded_once_and_released_with_its_arrays():
    arrays = build_classifier("small_cnn", "linear", 2, 16).to_arrays()
    gc.collect()
    network_count = len(scoring._networks_by_spec_id)
    assert scoring._load_network(arrays) is scoring._load_network(arrays | {"other": PIXELS})
    del arrays
    assert len(scoring._networks_by_spec_id) == network_count
