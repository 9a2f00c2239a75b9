"""The options of `response_cascade`."""

from pydantic import Field

from molpath_platform.config.fields import OneOrMany
from molpath_platform.config.tiles import Tiles
from molpath_platform.methods.common.tile_cnn import CANCER_REGION_NAMES, CnnOptions

PART_NAMES = {
    "cnn": "CNN",
    "svm": "SVM",
    "forest": "forest",
    "vote": "majority vote",
    "svm_grade_only": "SVM of grade alone",
    "forest_grade_only": "forest of grade alone",
}
"""The display name of each of the cascade's parts."""


class ResponseCascadeOptions(CnnOptions):
    """The options of `response_cascade`."""

    architecture: str = "resnext50"
    input_px: int = Field(default=256, ge=16, le=1024)
    learning_rate: float = Field(default=1e-3, gt=0)
    epochs: int = Field(default=10, ge=1)
    patience: int = Field(default=3, ge=1)
    batch_size: int = Field(default=64, ge=4)
    subtype: str | None = None
    cancer_regions: OneOrMany[str] = (*CANCER_REGION_NAMES, "unnamed")
    region_px: int = Field(default=2048, ge=64, le=4096)
    region_mpp: float = Field(default=0.25, ge=0.1, le=1)
    candidate_regions: int = Field(default=48, ge=1, le=500)
    max_regions: int = Field(default=16, ge=1)
    min_nuclei: int = Field(default=50, ge=5)
    trees: int = Field(default=500, ge=10, le=5000)
    cost: float = Field(default=1.0, gt=0)
    cnn_precision: float = Field(default=0.95, gt=0, le=1)
    svm_score: float = Field(default=0.5, ge=0, le=1)

    @property
    def region_side_um(self) -> float:
        """The side of a region."""
        return self.region_px * self.region_mpp

    @property
    def region_tiles(self) -> Tiles:
        """The tile settings that define the candidate regions."""
        return Tiles(
            size_px=self.region_px,
            mpp=self.region_mpp,
            min_tissue=0.2,
            max_per_slide=self.candidate_regions,
            regions=("all",),
        )
