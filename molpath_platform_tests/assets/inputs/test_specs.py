"""Tests of the kinds of input."""

from types import SimpleNamespace

import pytest

from molpath_platform.assets.input_specs import (
    EmbeddingSpec,
    NucleusSpec,
    PixelOptions,
    PixelSpec,
    RegionOptions,
    RegionSpec,
    require_options,
)
from molpath_platform.errors import ConfigError
from molpath_platform.files import compute_digest


def test_asset_keys():
    assert EmbeddingSpec("t", "resnet", (1, 2, 4)).key == "tiles/t/resnet_x2_x4/embeddings"
    assert PixelSpec("t", 64, 100).key == "tiles/t/64px_max100/tile_store"
    assert NucleusSpec("t").key == "tiles/t/nuclei"
    regions = ("tiles/u/nuclei", ("tumour",), ("gate",))
    suffix = compute_digest(*regions)[:6]
    assert RegionSpec("t", 64, 100, *regions).key == f"tiles/t/64px_max100_{suffix}/tile_store"


def test_missing_options_are_named():
    options = SimpleNamespace(input_px=64, max_tiles=100)
    require_options(options, PixelOptions, "mine")
    with pytest.raises(ConfigError, match="method mine lack `cancer_regions`, `region_tiles`,"):
        require_options(options, RegionOptions, "mine")
    with pytest.raises(ConfigError, match="lack `input_px`, `max_tiles`,"):
        require_options(SimpleNamespace(), PixelOptions, "mine")
