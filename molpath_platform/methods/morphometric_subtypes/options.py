"""The options of `morphometric_subtypes`, and the names of its subtypes."""

from typing import Self

from pydantic import Field, model_validator

from molpath_platform.config.fields import StrictModel

NO_SUBTYPE = "no stable subtype"


class MorphometricSubtypesOptions(StrictModel):
    """The options of `morphometric_subtypes`."""

    biomarkers: int = Field(default=256, ge=8, le=2048)
    sparsity: int = Field(default=30, ge=1)
    training_nuclei: int = Field(default=1000, ge=10, le=10_000)
    pool_size: int = Field(default=50, ge=10, le=10_000)
    resamples: int = Field(default=500, ge=20, le=5000)
    max_subtypes: int = Field(default=6, ge=2, le=12)
    max_pac: float = Field(default=0.15, gt=0, le=1)
    subtypes: int | None = Field(default=None, ge=2, le=12)

    @model_validator(mode="after")
    def _validate_sparsity(self) -> Self:
        if self.sparsity > self.biomarkers:
            raise ValueError(
                f"`sparsity` ({self.sparsity}) cannot exceed `biomarkers` ({self.biomarkers})."
            )
        return self


def get_subtype_names(subtype_count: int) -> tuple[str, ...]:
    """Return the names `CMS-1`, `CMS-2` and so on, or NO_SUBTYPE if `subtype_count` is 1."""
    if subtype_count <= 1:
        return (NO_SUBTYPE,)
    return tuple(f"CMS-{index + 1}" for index in range(subtype_count))


def describe_unstable_clusters(cluster_count: int, *, is_forced: bool) -> str:
    """Describe a best cut into `cluster_count` groups, which `subtypes` set if `is_forced`."""
    if is_forced:
        return (
            f"The {cluster_count} clusters that `subtypes` asks for are not stable, so they are "
            "exploratory and no evidence of subtypes."
        )
    return (
        "No stable clusters were found, so there are no subtypes. The table `candidate_subtypes` "
        f"has the best cut, into {cluster_count} exploratory groups. Patients without subtypes can "
        "always be cut in this way, so it is no evidence of any."
    )
