"""The index of tile embeddings, against an exact search."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from molpath_platform.viewer import tile_index
from molpath_platform.viewer.tile_index import SlideShard, search_shards, write_shard


def build_shards(directory, slides):
    for index, values in enumerate(slides):
        write_shard(directory / str(index), values, None)
    return [SlideShard(directory / str(index), slides[0].shape[1]) for index in range(len(slides))]


def search_other_slides(shards, slide_index, count):
    """Return the neighbours of the first tile of a slide."""
    shard = shards[slide_index]
    query = shard.decode_vector(shard.map_tiles()["tile"].argmin())
    return search_shards(shards, query, np.arange(len(shards)) != slide_index, count)


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.integers(1, 9),
    st.sampled_from([1e-6, 1, 1e9]),
    st.booleans(),
)
def test_small_search_is_exact(tmp_path_factory, tile_counts, feature_count, scale, has_ties):
    rng = np.random.default_rng(sum(tile_counts))
    slides = [rng.normal(size=(count, feature_count)) for count in tile_counts]
    # Rounding makes zero vectors and duplicates.
    slides = [np.float32(scale * (values.round() if has_ties else values)) for values in slides]
    neighbours = search_other_slides(build_shards(tmp_path_factory.mktemp("index"), slides), 0, 5)
    exact = [cosine_similarity(slides[0][:1] / scale, values / scale)[0] for values in slides]
    expected = np.sort(np.concatenate([[], *exact[1:]]))[::-1][:5]
    actual = [exact[tile.slide_index][tile.tile] for tile in neighbours]
    assert actual == pytest.approx(expected, abs=0.02)
    assert [tile.similarity for tile in neighbours] == pytest.approx(actual, abs=0.02)
    assert len({(tile.slide_index, tile.tile) for tile in neighbours}) == len(neighbours)


def test_recall_when_a_fifth_of_the_tiles_is_read(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    axes = rng.normal(size=(24, 64)) / np.arange(1, 25)[:, None] ** 0.5
    slides = [
        np.float32(3 + (rng.normal(size=(900, 24)) + rng.normal(size=24) / 2) @ axes)
        for _ in range(12)
    ]
    shards = build_shards(tmp_path, slides)
    monkeypatch.setattr(tile_index, "MAX_SCAN_BYTES", 12 * 900 * 64 // 5)
    match_count = 0
    for index, values in enumerate(slides):
        similarities = cosine_similarity(values[:1], np.vstack(slides)).reshape(12, 900)
        similarities[index] = -1
        expected = set(np.argsort(-similarities, axis=None)[:10])
        neighbours = search_other_slides(shards, index, 10)
        match_count += len(expected & {900 * tile.slide_index + tile.tile for tile in neighbours})
    assert match_count / 120 >= 0.9


def test_truncated_shard_is_detected(tmp_path):
    build_shards(tmp_path, [np.eye(9, dtype=np.float32)])
    path = tmp_path / "0.tiles"
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(ValueError, match="does not have"):
        SlideShard(tmp_path / "0", 9)
