"""Write feature files in the layouts of other tools, and slides that they belong to.

Each writer takes the job directory, the slide's name, the features, the tiles' top-left corners
and side in level-0 pixels, and the slide's mpp. It returns the path of the feature file.
"""

import json

import cv2
import h5py
import numpy as np

STROMA_RGB = (228, 165, 200)
TUMOUR_RGB = (120, 70, 160)
GLASS_LEVEL = 242
_CODES = {".": (GLASS_LEVEL,) * 3, "s": STROMA_RGB, "T": TUMOUR_RGB}


def draw_grid(rows, extent_px, seed=0):
    """Draw a tile of glass (`.`), stroma (`s`) or tumour (`T`) for each character of `rows`.

    Returns:
        The RGB image, and the corners of the tissue tiles.
    """
    codes = np.array([list(row) for row in rows])
    colours = np.array([[_CODES[code] for code in row] for row in rows], np.int16)
    rgb = colours.repeat(extent_px, axis=0).repeat(extent_px, axis=1)
    noise = np.random.default_rng(seed).integers(-12, 13, np.array(rgb.shape[:2]) // 2, np.int16)
    rgb += (rgb[..., :1] != GLASS_LEVEL) * cv2.resize(noise, rgb.shape[1::-1])[..., None]
    return rgb.astype(np.uint8), np.argwhere(codes != ".")[:, ::-1] * extent_px


def write_hdf5(path, datasets, file_attributes=None, **dataset_attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(file_attributes or {})
        for name, attributes in dataset_attributes.items():
            file[name].attrs.update(attributes)
    return path


def write_trident(directory, name, values, xy, extent_px, mpp, encoder="uni_v2", **attributes):
    """Tiles are cut at 20x."""
    attributes |= {
        "patch_size": round(extent_px * mpp * 2),
        "patch_size_level0": extent_px,
        "level0_magnification": round(10 / mpp),
        "target_magnification": 20,
    }
    return write_hdf5(
        directory / f"features_{encoder}" / f"{name}.h5",
        {"features": values, "coords": xy},
        features={"encoder": encoder, "name": name},
        coords=attributes,
    )


def write_trident_torch(directory, name, values, xy, extent_px, mpp):
    import torch

    attributes = {"patch_size": extent_px, "patch_size_level0": extent_px}
    write_hdf5(directory / "patches" / f"{name}_patches.h5", {"coords": xy}, coords=attributes)
    path = directory / "features_uni_v2" / f"{name}.pt"
    path.parent.mkdir(exist_ok=True)
    torch.save(values, path)
    return path


def write_stamp_2(directory, name, values, xy, extent_px, mpp, size_key="tile_size_um"):
    attributes = {"extractor": "uni2-1f2e3d4c", "unit": "um", size_key: extent_px * mpp}
    datasets = {"feats": values.astype(np.float16), "coords": (xy * mpp).astype(np.float32)}
    return write_hdf5(directory / "uni2-1f2e3d4c" / f"{name}.h5", datasets, attributes)


def write_stamp_2_0(*arguments):
    return write_stamp_2(*arguments, size_key="tile_size")


def write_stamp_1(directory, name, values, xy, extent_px, mpp):
    """The coordinates are pixels of the slide after it is scaled to 224 px a tile."""
    datasets = {
        "feats": values.astype(np.float16),
        "coords": xy // extent_px * 224,
        "augmented": np.zeros(len(xy), bool),
    }
    attributes = {"extractor": "STAMP-extract-1.1.1_mahmood-uni2-56ef09b4"}
    path = write_hdf5(directory / "STAMP_raw" / f"{name}.h5", datasets, attributes)
    (path.parent / "info.json").write_text(json.dumps({"microns": extent_px * mpp}))
    return path


def write_cached_stamp_1(directory, name, values, xy, extent_px, mpp):
    """STAMP 1 writes (y, x) if it reads the slide from its JPEG cache."""
    return write_stamp_1(directory, name, values, xy[:, ::-1], extent_px, mpp)


def write_clam(directory, name, values, xy, extent_px, mpp):
    """The feature file has no attributes. Tiles are cut at level 1."""
    attributes = {"patch_size": extent_px // 4, "patch_level": 1, "downsample": (4.0, 4.0)}
    write_hdf5(directory / "patches" / f"{name}.h5", {"coords": xy}, coords=attributes)
    return write_clam_without_patches(directory, name, values, xy, extent_px, mpp)


def write_clam_without_patches(directory, name, values, xy, extent_px, mpp):
    datasets = {"features": values, "coords": xy.astype(np.int32)}
    return write_hdf5(directory / "h5_files" / f"{name}.h5", datasets)


def write_slideflow(directory, name, values, xy, extent_px, mpp):
    """The coordinates are of the tiles' centres."""
    import torch

    path = directory / "bags" / f"{name}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(torch.from_numpy(values), path)
    np.savez(path.with_suffix(".index.npz"), xy + extent_px // 2)
    settings = {"tile_px": 224, "tile_um": extent_px * mpp}
    (path.parent / "bags_config.json").write_text(json.dumps(settings))
    return path


WRITERS = (
    write_trident,
    write_stamp_2,
    write_clam,
    write_cached_stamp_1,
    write_trident_torch,
    write_stamp_2_0,
    write_clam_without_patches,
    write_stamp_1,
    write_slideflow,
)


def write_rectangles(path, **bounds_by_class):
    """Write QuPath GeoJSON with a (left, top, right, bottom) rectangle for each class."""
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]],
            },
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, (x0, y0, x1, y1) in bounds_by_class.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
