"""Create the files of a new project."""

from pathlib import Path

from molpath_platform.defs.home import prepare_dagster_home
from molpath_platform.devices import list_accelerators
from molpath_platform.encoders.presets import CPU_ENCODER, GPU_ENCODER
from molpath_platform.errors import ConfigError
from molpath_platform.files import write_bytes
from molpath_platform.paths import CONFIG_NAME

_CONFIG_TEMPLATE = """\
# A MolPath project. Paths are relative to this file. Edit it, then: molpath check && molpath run
version: 1

cohorts:
  main:
    slides: slides/             # whole-slide images; or `features:`, for .h5, .pt or .npy files
    # clinical: patients.csv    # one table or a list: CSV, TSV, xlsx or Parquet
    # slide_table: slides.csv   # columns slide and patient, if file names are not patient ids
    # mpp: 0.5                  # microns per pixel, for slides that state none
    # time_unit: days

tiles: {{size_px: 224, mpp: 0.5}}  # `stain` is none for a pathology encoder, else macenko
encoder: {encoder}  # {comment}

# studies:
#   subtype:
#     method: linear_probe      # see the manual for the other methods
#     target: SUBTYPE           # a column, a gene, or {{time: OS.time, event: OS}}
#     train: [main]
#     apply: []                 # cohorts for the final model to score
#     split: patient            # or site, to keep each hospital in one fold

# survival:
#   by_subtype:
#     cohort: main
#     time: OS.time
#     event: OS
#     by: subtype               # a study's prediction, or a clinical column
#     adjust: [age]

# nuclei: {{cohorts: [main]}}     # a table of 2,000 measured nuclei from each slide
"""


def create_project(root: Path) -> Path:
    """Write a commented config and Dagster's files to `root`, and return the config's path."""
    config_path = root / CONFIG_NAME
    if config_path.exists():
        raise ConfigError(f"{config_path} already exists. Edit it, or choose another directory.")
    encoder = CPU_ENCODER
    comment = f"small enough for a CPU; with a GPU, use {GPU_ENCODER}"
    if any(device.startswith("cuda") for device in list_accelerators()):
        encoder = GPU_ENCODER
        comment = "a pathology model (MIT licence), since a GPU is visible"
    write_bytes(config_path, _CONFIG_TEMPLATE.format(encoder=encoder, comment=comment).encode())
    (root / "slides").mkdir(exist_ok=True)
    prepare_dagster_home(root)
    return config_path
