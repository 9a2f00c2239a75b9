"""Tests of the documented notebook, and of loading embeddings, tiles and nuclei."""

import h5py
import numpy as np
import pytest

from molpath_platform import MolPathError, open_project, read_tiles


@pytest.fixture
def notebook_project(notebook_run):
    return open_project(str(notebook_run.builder.root))


def test_documented_notebook_runs_once_without_a_main_guard(notebook_run):
    lines = notebook_run.output.splitlines()
    assert len(lines) == 4 and lines[0] == "14 slides to process"
    assert lines[2] == "(4, 112, 112, 3)"
    file_names = {path.name for path in notebook_run.directory.iterdir()}
    assert file_names == {"my-study", "incoming", "models", "notebook.py"}


def test_tiles_and_embeddings_match_the_pipeline(notebook_project):
    embeddings = notebook_project.load_embeddings("train", "0003")
    mean = notebook_project.query("SELECT mean FROM embeddings WHERE slide_id = '0003'").item()
    np.testing.assert_allclose(embeddings.values.mean(axis=0), mean, rtol=1e-2, atol=1e-4)
    tiles = notebook_project.load_tiles("train", "0003")
    assert sorted(tiles.xy.tolist()) == sorted(embeddings.xy.tolist())
    path = notebook_project.root / "train" / "0003.svs"
    np.testing.assert_array_equal(tiles.pixels, read_tiles(path, tiles.xy, 112, 0.5, "macenko"))
    batches = list(notebook_project.iterate_tiles("train", "0003", limit=7, batch_size=3))
    assert [len(batch.xy) for batch in batches] == [3, 3, 1]
    for batch in batches:
        np.testing.assert_array_equal(batch.pixels, read_tiles(path, batch.xy, 112, 0.5, "macenko"))


def test_nuclei_match_the_warehouse(notebook_project):
    expected = notebook_project.query("FROM nuclei WHERE slide_id = $id", {"id": "0101"})
    assert len(expected) and notebook_project.load_nuclei("new", "0101").equals(expected)
    assert set(notebook_project.load_nuclei("new")["slide_id"]) == {"0100", "0101"}


@pytest.mark.parametrize(
    ("method_name", "arguments", "options", "message"),
    [
        ("load_embeddings", ("trian", "0003"), {}, "^cohort: .*Did you mean 'train'"),
        ("load_embeddings", ("new", "0100.svs"), {}, "^slide_id: .*Did you mean '0100'"),
        ("load_embeddings", ("new", 100), {}, "^slide_id: expected a string"),
        ("load_embeddings", ("new", "0100"), {"study": "subtyp"}, "^study: .*'subtype'"),
        ("load_tiles", ("new", "0100"), {}, "^tiling: .*112px_0p5mpp_macenko, 256px"),
        ("iterate_tiles", ("train", "0003"), {"batch_size": 0}, "^batch_size: "),
        ("load_tiles", ("train", "0003"), {"limit": -1}, "^limit: "),
        ("load_nuclei", ("train", "0003"), {}, "^cohort: no nuclei of train"),
        ("run", ("subtyp",), {}, "^studies: .*Did you mean 'subtype'"),
        ("load_model", ("subtyp",), {}, "^study: .*Did you mean 'subtype'"),
        ("query", ("FROM slide",), {}, "slides"),
    ],
)
def test_error_names_the_parameter(notebook_project, method_name, arguments, options, message):
    with pytest.raises(MolPathError, match=message):
        getattr(notebook_project, method_name)(*arguments, **options)


def test_study_selects_among_several_embeddings(slide_project):
    slide_project.add_study("coarse", tiles={"size_px": 168}).run_successfully()
    project = open_project(slide_project.root)
    with pytest.raises(MolPathError, match=r"^study: .*kind \(.*coarse \("):
        project.load_embeddings("train", "0000")
    for study, size_px in (("kind", 112), ("coarse", 168)):
        xy = project.load_embeddings("train", "0000", study=study).xy
        assert np.diff(np.unique(xy[:, 0])).min() == size_px
    assert len(project.load_embeddings("new", "0100").values) > 0


def test_embeddings_of_feature_files(project):
    (project.root / "new" / "0101.h5").write_bytes(b"truncated")
    handle = open_project(project.save().root)
    with pytest.raises(MolPathError, match="Run the project"):
        handle.load_embeddings("new", "0100")
    project.run_successfully()
    embeddings = handle.load_embeddings("new", "0100")
    with h5py.File(project.root / "new" / "0100.h5") as file:
        np.testing.assert_array_equal(embeddings.values, file["features"])
    assert embeddings.xy is None
    with pytest.raises(MolPathError, match="0101 is set aside"):
        handle.load_embeddings("new", "0101")
    with pytest.raises(MolPathError, match="has feature files"):
        handle.load_tiles("new", "0100")
