"""The gene set collections of an association analysis."""

from copy import deepcopy
from types import SimpleNamespace

import polars as pl

from molpath_platform.assets.analyses.associations import _load_gene_sets
from molpath_platform.cohorts.marker_sets import MARKER_SETS


def test_collection_named_markers_leaves_the_built_in_sets_unchanged():
    expected = deepcopy(MARKER_SETS)
    table = pl.DataFrame({"collection": "markers", "gene_set": "custom", "gene": ["A", "B"]})
    context = SimpleNamespace(
        project=SimpleNamespace(config=SimpleNamespace(gene_sets=["markers.gmt"])),
        read_table=lambda *_: table,
    )
    assert _load_gene_sets(context) == {"markers": expected | {"custom": ["A", "B"]}}
    assert expected == MARKER_SETS
