"""Even, nested sampling of tiles."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from molpath_platform.slides.sampling import compute_sampling_order


@given(seed=st.integers(0, 1000), prefix_length=st.sampled_from([32, 64, 200]))
def test_every_prefix_is_spatially_even(seed, prefix_length):
    cells = np.indices((32, 32)).reshape(2, -1).T
    order = compute_sampling_order(cells, seed)
    assert sorted(order) == list(range(1024))
    block_indices = (cells[order[:prefix_length]] // 8) @ (4, 1)
    block_counts = np.bincount(block_indices, minlength=16)
    assert np.abs(block_counts - prefix_length / 16).max() <= 2


def test_raising_max_per_slide_embeds_only_new_tiles(slide_project):
    kept_tiles_query = "SELECT slide_id, x, y FROM patches WHERE rejected IS NULL"
    slide_project.config |= {"studies": {}, "survival": {}, "cohorts": {"new": {"slides": "new"}}}
    slide_project.config["tiles"]["max_per_slide"] = 4
    slide_project.run_successfully()
    initial_tiles = set(slide_project.query_rows(kept_tiles_query))
    slide_project.config["tiles"]["max_per_slide"] = 9
    slide_project.run_successfully()
    assert len(initial_tiles) == 8
    assert initial_tiles < set(slide_project.query_rows(kept_tiles_query))
    computed_counts = [
        json.loads(path.read_text())["computed"]
        for path in slide_project.root.glob(".molpath/cache/embeddings/*/*.json")
    ]
    assert sorted(computed_counts) == [4, 4, 5, 5]
