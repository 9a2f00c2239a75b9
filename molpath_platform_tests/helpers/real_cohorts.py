"""Builders of cohorts from the public test data."""

import h5py
import numpy as np
from PIL import Image

from molpath_platform.demo.pyramid import write_pyramid
from molpath_platform_tests.helpers.data import require_data_file

PAM50_STUDY = {
    "target": "SUBTYPE",
    "classes": ["BRCA_Basal", "BRCA_Her2", "BRCA_LumA", "BRCA_LumB"],
    "folds": 5,
}
BRCA_CLINICAL_FILE = "tables/cbioportal/brca_tcga_pan_can_atlas_2018/data_clinical_patient.txt"


def unpack_features(name, directory):
    """Write one HDF5 file per slide of the archive `name`; return `directory` as a string."""
    arrays = dict(np.load(require_data_file(f"features/{name}.npz")))
    directory.mkdir(parents=True)
    for slide_id, start, stop in zip(
        arrays["slide_id"], arrays["offsets"], arrays["offsets"][1:], strict=False
    ):
        with h5py.File(directory / f"{slide_id}.h5", "w") as file:
            file["features"] = arrays["features"][start:stop].astype(np.float32)
    return str(directory)


def add_mosaic_cohort(project, cohort, patient_count, seed, grid_size=4):
    """Add slides of real tumour tiles beside lymphocyte (class b) or stroma (class a) tiles."""
    rng = np.random.default_rng(seed)
    tile_paths = {
        kind: sorted(require_data_file(f"tiles/{kind}").iterdir())
        for kind in ("tumor", "stroma", "lympho")
    }
    (project.root / cohort).mkdir()
    project.config["cohorts"][cohort] = {"slides": cohort, "clinical": f"{cohort}.csv"}
    for index in range(patient_count):
        class_kind = ("stroma", "lympho")[index % 2]
        rows = []
        for row_index in range(grid_size):
            kind = "tumor" if row_index < grid_size // 2 else class_kind
            rows.append(
                np.hstack([Image.open(path) for path in rng.choice(tile_paths[kind], grid_size)])
            )
        rgb = np.vstack(rows)
        patient_id = f"0{seed}{index:02}"
        write_pyramid(
            project.root / cohort / f"{patient_id}.svs",
            (255 * (rgb / 255) ** rng.uniform(0.85, 1.15, 3)).astype(np.uint8),
            0.495,
        )
        project.tables.setdefault(cohort, {})[patient_id] = {
            "patient_id": patient_id,
            "kind": "ab"[index % 2],
        }
