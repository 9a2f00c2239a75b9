"""The top level of `molpath.yaml`."""

from pydantic import Field

from molpath_platform.config.analyses import Analysis, Association
from molpath_platform.config.cohorts import Cohort
from molpath_platform.config.display import Display
from molpath_platform.config.fields import ConfigPath, Name, OneOrMany, StrictModel
from molpath_platform.config.notifications import Notifications
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Gate, Nuclei, Tiles

SMALL_ENCODER = "timm/resnet18.a1_in1k"


class Compute(StrictModel):
    """The worker count, and the address of an optional Dask scheduler."""

    scheduler: str | None = None
    workers: int | None = Field(default=None, ge=1)


class Config(StrictModel):
    """The top level of `molpath.yaml`."""

    version: int = Field(default=1, ge=1, le=1)
    cohorts: dict[Name, Cohort] = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**31)
    simulated: bool = False
    tiles: Tiles = Tiles()
    encoder: str = SMALL_ENCODER
    encoder_preset: str | None = None
    """The preset of `encoder`, if its name does not select one, or `none`."""
    gene_sets: OneOrMany[ConfigPath] = ()
    nuclei: Nuclei = Nuclei()
    gates: dict[Name, Gate] = Field(default_factory=dict)
    studies: dict[Name, Study] = Field(default_factory=dict)
    survival: dict[Name, Analysis] = Field(default_factory=dict)
    associations: dict[Name, Association] = Field(default_factory=dict)
    display: Display = Display()
    compute: Compute = Compute()
    notifications: Notifications = Notifications()
