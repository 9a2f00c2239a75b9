"""Read feature files that other tools wrote."""

import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch

from molpath_platform.errors import SlideError
from molpath_platform.slides.feature_metadata import is_different_encoder
from molpath_platform.slides.features import find_feature_files, read_feature_file, read_features
from molpath_platform_tests.helpers import feature_files

VALUES = np.arange(24, dtype=np.float32).reshape(6, 4)
XY = np.mgrid[:1536:512, :1024:512].reshape(2, -1).T


class TouchOnUnpickle:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_hdf5_torch_and_numpy_files_are_read(tmp_path):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    xy = np.array([[0, 0], [256, 0], [0, 256]])
    with h5py.File(tmp_path / "clam.h5", "w") as file:
        file["features"] = values
        file["coords"] = xy
    with h5py.File(tmp_path / "stamp.h5", "w") as file:
        file["feats"] = values.astype(np.float16)
        file["coords"] = xy / 2
        file.attrs.update(unit="um", extractor="uni")
    for name in ("clam.pt", "only.pt"):
        torch.save(torch.from_numpy(values).bfloat16(), tmp_path / name)
    np.save(tmp_path / "plain.npy", values)
    features_by_slide = {
        slide.slide_id: read_features(slide.path) for slide in find_feature_files(tmp_path)
    }
    assert len(features_by_slide) == 4
    assert all((features.values == values).all() for features in features_by_slide.values())
    assert (features_by_slide["clam"].xy == xy).all()
    assert features_by_slide["stamp"].xy is None
    assert features_by_slide["stamp"].encoder == "uni"


@pytest.mark.filterwarnings("ignore")
def test_pickled_code_is_not_executed(tmp_path):
    payload = TouchOnUnpickle(tmp_path / "marker")
    torch.save(payload, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(payload))
    np.save(tmp_path / "c.npy", np.array([payload]), allow_pickle=True)
    torch.save(np.array([payload]), tmp_path / "d.pt")
    torch.save(np.array([1.5], object), tmp_path / "e.pt")
    for name in ("a.pt", "b.pt", "c.npy", "d.pt", "e.pt"):
        with pytest.raises(SlideError, match="pickled"):
            read_features(tmp_path / name)
    assert not payload.path.exists()


def test_invalid_feature_files_are_set_aside(project):
    project.write_features("train", "nan", [[np.nan] * 8])
    project.write_features("train", "wide", np.ones((2, 9)))
    project.run_successfully()
    rows = project.query_rows("SELECT slide_id FROM slides WHERE status = 'set_aside'")
    assert rows == [("nan",), ("wide",)]
    for path in (project.root / "new").iterdir():
        project.write_features("new", path.stem, np.full((2, 9), int(path.stem)))
    assert "n_features is 9, not 8" in project.run().errors["studies/kind/predictions[new]"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_torch_file_of_a_numpy_array_is_read(tmp_path, dtype):
    torch.save(VALUES.astype(dtype), tmp_path / "array.pt")
    torch.save({"features": VALUES.astype(dtype), "coords": XY}, tmp_path / "dict.pt")
    with (
        zipfile.ZipFile(tmp_path / "array.pt") as source,
        zipfile.ZipFile(tmp_path / "numpy1.pt", "w") as archive,
    ):
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    for name in ("array.pt", "numpy1.pt", "dict.pt"):
        np.testing.assert_array_equal(read_features(tmp_path / name).values, VALUES)
    np.testing.assert_array_equal(read_features(tmp_path / "dict.pt").xy, XY)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_slide_level_vector_has_no_coordinates(tmp_path, shape):
    path = feature_files.write_trident(tmp_path, "a", VALUES[0].reshape(shape), XY, 512, 0.25)
    features = read_features(path)
    assert (features.values.shape, features.xy) == ((1, 4), None)


@pytest.mark.parametrize(
    ("values", "coordinates", "message"),
    [
        (VALUES + 1j, XY, "real numbers"),
        (VALUES.astype("S8"), XY, "real numbers"),
        (np.full((6, 4), 3e38, np.float32), XY, "beyond"),
        (np.full((6, 4), -1e20), XY, "beyond"),
        (np.full((6, 4), 1e300), XY, "infinity"),
        (np.float32(1), XY, "shape"),
        (np.empty((0, 4)), XY[:0], "shape"),
        (VALUES, XY[:5], "6 tiles, but coordinates of shape"),
        (VALUES, np.zeros((4, 3)), "6 tiles, but coordinates of shape"),
        (VALUES, XY * np.nan, "coordinates contain NaN"),
    ],
)
def test_invalid_arrays_are_refused(tmp_path, values, coordinates, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(features=values, coords=coordinates)
    with pytest.raises(SlideError, match=message):
        read_features(tmp_path / "a.h5")


def test_pixel_coordinates_are_not_taken_for_those_of_stamp_1(tmp_path):
    for name, xy in (("features", XY // 512 * 224), ("feats", XY // 512 * 448)):
        path = feature_files.write_hdf5(tmp_path / "a.h5", {name: VALUES, "coords": xy.T})
        np.testing.assert_array_equal(read_features(path).xy, xy)
    path = feature_files.write_stamp_1(tmp_path, "b", VALUES, XY, 512, 0.5)
    (path.parent / "info.json").unlink()
    assert read_features(path).xy is None
    assert read_feature_file(path).metadata.um_per_unit == 256 / 224


def test_encoder_names_are_compared_exactly_after_aliases():
    groups = [
        ["virchow", "virchow-full", "virchow-0a1b2c3d"],
        ["virchow2", "paige-ai/Virchow2", "b'virchow2'"],
        ["uni", "uni_v1", "mahmood-uni-56ef09b4", "STAMP-extract-1.1.1_mahmood-uni-56ef09b4"],
        ["uni_v2", "uni2-0a1b2c3d", "MahmoodLab/UNI2-h"],
        ["conch_v1", "conch", "mahmood-conch"],
        ["conch_v15", "conch1_5"],
        ["ctranspath", "STAMP-extract-001_01-10-2023_xiyuewang-ctranspath-7c998680"],
        ["chief-ctranspath"],
        ["hoptimus0", "h-optimus-0"],
        ["hoptimus1"],
        ["phikon"],
        ["phikon_v2"],
    ]
    pairs = [(name, index) for index, group in enumerate(groups) for name in group]
    for name, index in pairs:
        assert not is_different_encoder(name, None)
        assert not is_different_encoder(name, "None")
        for other_name, other_index in pairs:
            assert is_different_encoder(name, other_name) == (index != other_index)
