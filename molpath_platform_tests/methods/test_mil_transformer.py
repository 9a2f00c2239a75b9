"""The `transformer_mil` method: spatial signal, invariances, windows and large slides."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from molpath_platform.methods.attention_mil import AttentionMil
from molpath_platform.methods.base import EncodedTiles
from molpath_platform.methods.common.spill import SpillFile, concatenate_rows
from molpath_platform.methods.mil import prediction
from molpath_platform.methods.mil.heads.transformer import TransformerHead
from molpath_platform.methods.mil.tiles import TileSet, sample_tiles
from molpath_platform.methods.transformer_mil import TransformerMil
from molpath_platform.stats.roc import compute_auc
from molpath_platform_tests.methods.mil_helpers import (
    build_grid,
    build_patient,
    build_training_data,
    predict_slides,
    simulate_noise_slide,
)

OPTIONS = TransformerMil.Options(hidden=16, epochs=12, window_tiles=36, max_tiles=72)


def simulate_arranged_slide(seed):
    """Simulate 8 by 12 tiles, half of them marked: in blocks for an odd `seed`, else scattered."""
    rng = np.random.default_rng(seed)
    xy = build_grid(8, 12)
    is_marked = (xy // (4 * 224)).sum(axis=1) % 2 == rng.integers(2)
    if seed % 2 == 0:
        is_marked = rng.permutation(is_marked)
    values = rng.normal(size=(len(xy), 4))
    values[:, :2] += 4 * is_marked[:, None]
    order = rng.permutation(len(xy))
    return EncodedTiles(values[order].astype(np.float32), xy[order])


def fit_arrangement(method, options):
    slides = [simulate_arranged_slide(seed) for seed in range(64)]
    return method.fit(build_training_data(slides), options).arrays


def compute_test_auc(method, arrays, options):
    slides = [simulate_arranged_slide(seed) for seed in range(1000, 1100)]
    logits = np.array(
        [predict_slides(method, arrays, [slide], options).patient for slide in slides]
    )
    return compute_auc(np.arange(100) % 2 == 1, logits[:, 1] - logits[:, 0])


@pytest.fixture(scope="module")
def arrays():
    return fit_arrangement(TransformerMil(), OPTIONS)


@pytest.fixture
def predict(arrays):
    return lambda *slides: predict_slides(TransformerMil(), arrays, slides, OPTIONS)


@pytest.fixture
def slide():
    """A slide of several windows, with holes in its grid."""
    grid = simulate_noise_slide(0, 15, 15)
    is_tissue = np.random.default_rng(1).random(225) < 0.8
    return EncodedTiles(2 * grid.values[is_tissue] + 1, grid.xy[is_tissue])


def assert_same_prediction(actual, expected, tile_order=slice(None)):
    np.testing.assert_allclose(actual.patient, expected.patient, atol=1e-4)
    np.testing.assert_allclose(actual.slides, expected.slides, atol=1e-4)
    np.testing.assert_allclose(actual.tiles, expected.tiles[tile_order], atol=1e-4)
    np.testing.assert_allclose(actual.attention, expected.attention[tile_order], rtol=1e-3)


def test_transformer_learns_spatial_arrangement(arrays):
    assert compute_test_auc(TransformerMil(), arrays, OPTIONS) > 0.95


def test_attention_cannot_learn_spatial_arrangement():
    options = AttentionMil.Options(hidden=16, epochs=12)
    arrays = fit_arrangement(AttentionMil(), options)
    assert 0.35 < compute_test_auc(AttentionMil(), arrays, options) < 0.65


def test_prediction_depends_on_coordinates(predict, slide):
    shuffled = replace(slide, xy=np.random.default_rng(0).permutation(slide.xy))
    assert np.abs(predict(shuffled).tiles - predict(slide).tiles).max() > 0.1


@pytest.mark.parametrize(("spacing_px", "origin_px"), [(224, 10**8), (448, 0), (443, -5000)])
def test_prediction_is_invariant_to_translation_and_resolution(
    predict, slide, spacing_px, origin_px
):
    transformed = replace(slide, xy=slide.xy // 224 * spacing_px + [origin_px, 17])
    assert_same_prediction(predict(transformed), predict(slide))


def test_windows_are_invariant_to_coordinate_rounding(slide):
    rounded = replace(slide, xy=np.round(slide.xy / 224 * 443.4).astype(int))
    actual = TileSet.from_slide(rounded, 16)
    expected = TileSet.from_slide(slide, 16)
    np.testing.assert_array_equal(actual.window_index, expected.window_index)
    np.testing.assert_allclose(actual.positions, expected.positions, atol=0.02)


@pytest.mark.parametrize("coordinates", ["grid", "none", "duplicated", "constant"])
def test_prediction_is_invariant_to_tile_order(predict, slide, coordinates):
    xy = {
        "grid": slide.xy,
        "none": None,
        "duplicated": slide.xy // 448,
        "constant": np.zeros_like(slide.xy),
    }[coordinates]
    order = np.random.default_rng(0).permutation(len(slide.values))
    reordered = EncodedTiles(slide.values[order], None if xy is None else xy[order])
    expected = predict(replace(slide, xy=xy))
    assert np.isfinite(expected.tiles).all()
    assert_same_prediction(predict(reordered), expected, order)


def test_slides_do_not_interact(predict, slide):
    slides = [
        slide,
        simulate_noise_slide(1),
        replace(simulate_noise_slide(2), xy=None),
        simulate_noise_slide(3, 1, 1),
    ]
    combined = predict(*slides)
    separate = [predict(single_slide) for single_slide in slides]
    np.testing.assert_allclose(combined.tiles, np.vstack([result.tiles for result in separate]))
    np.testing.assert_allclose(combined.slides, [result.patient for result in separate])
    assert combined.attention.sum() == pytest.approx(1, abs=1e-5)


def test_windows_are_compact():
    tiles = TileSet.from_slide(simulate_noise_slide(0, 50, 37), 64)
    sizes = np.bincount(tiles.window_index)
    assert (sizes.min(), sizes.max()) == (63, 64)
    for window_index in range(len(sizes)):
        assert np.ptp(tiles.positions[tiles.window_index == window_index], axis=0).max() <= 14


def test_training_samples_the_windows_of_prediction():
    large_slide = simulate_noise_slide(0, 32, 32)
    (sample,) = sample_tiles(build_patient([large_slide]), 200, 64, 0, SpillFile())
    tiles = TileSet.from_slide(large_slide, 64)
    expected = tiles[np.isin(tiles.window_index, sample.window_index)]
    assert len(sample) == 3 * 64
    np.testing.assert_array_equal(concatenate_rows([sample.features]), expected.features)
    np.testing.assert_array_equal(sample.positions, expected.positions)


def test_chunk_size_does_not_affect_prediction(predict, slide, monkeypatch):
    expected = predict(slide)
    monkeypatch.setattr(prediction, "_CHUNK_TILES", 80)
    assert_same_prediction(predict(slide), expected)


def test_large_slide_is_scored_in_bounded_batches(predict, monkeypatch):
    batch_shapes = []
    forward = TransformerHead.forward

    def record_forward(head, batch):
        batch_shapes.append(batch.windows.mask.shape)
        return forward(head, batch)

    monkeypatch.setattr(TransformerHead, "forward", record_forward)
    result = predict(simulate_noise_slide(0, 250, 400))
    assert result.tiles.shape == (100_000, 2)
    assert np.isfinite(result.tiles).all()
    assert result.attention.min() > 0
    assert result.attention.sum() == pytest.approx(1, abs=1e-4)
    padded_tile_counts = [shape.numel() for shape in batch_shapes]
    assert max(shape[1] for shape in batch_shapes) <= OPTIONS.window_tiles
    assert max(padded_tile_counts) <= 8192
    member_count = 2
    assert sum(padded_tile_counts) < 1.05 * member_count * 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hidden": 30}, "multiple of heads"), ({"max_tiles": 32}, "must not exceed max_tiles")],
)
def test_inconsistent_options_are_rejected(options, message):
    with pytest.raises(ValidationError, match=message):
        TransformerMil.Options(**options)
