"""The tables and hooks of `morphometric_subtypes`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from molpath_platform.config.studies import TargetKind
from molpath_platform.methods.base import (
    FIT_COLUMNS,
    MODEL_COLUMNS,
    PATIENT_COLUMNS,
    Arrays,
    EncodedTiles,
    FitResult,
    InputKind,
    Method,
    Patient,
    Prediction,
    RowsByTable,
    TrainingData,
)
from molpath_platform.methods.morphometric_subtypes.options import MorphometricSubtypesOptions
from molpath_platform.warehouse.schema import Table

if TYPE_CHECKING:
    from molpath_platform.reports.content import Section
    from molpath_platform.reports.target import TargetReport

_BIOMARKER_COLUMN = """
    biomarker INTEGER The dictionary element, from 1."""
_STABILITY_COLUMNS = """
    pac DOUBLE The fraction of pairs of patients whose consensus lies between 0.1 and 0.9.
    gap_p DOUBLE How often a uniform cloud shows as deep valleys between its clusters.
    is_stable BOOLEAN Whether `pac` and `gap_p` are low enough, and no cluster is tiny."""


class MorphometricSubtypes(Method[MorphometricSubtypesOptions]):
    """Unsupervised subtypes from consensus clustering of nuclear morphometry."""

    version = 2
    inputs: tuple[InputKind, ...] = ("nuclei",)
    targets: tuple[TargetKind, ...] = ("none",)
    tables: ClassVar[Mapping[str, Table]] = {
        "biomarkers": Table(
            "The learned cellular morphometric biomarkers.",
            f"""{FIT_COLUMNS}{_BIOMARKER_COLUMN}
    variation_rank INTEGER 1 for the one that varies most between the training patients.
    description VARCHAR Its three features with the largest absolute weights.
    atom DOUBLE[] Its direction in the 15 standardised features.
    subtype_means DOUBLE[] Its mean level in each subtype.""",
        ),
        "biomarker_examples": Table(
            "Nuclei that show the leading biomarkers strongly.",
            f"""{FIT_COLUMNS}{_BIOMARKER_COLUMN}
    slide_id VARCHAR The slide.
    x FLOAT The nucleus's centroid in level-0 pixels.
    y FLOAT The same from the top.""",
        ),
        "consensus_scores": Table(
            "How stable each number of clusters is.",
            f"""{FIT_COLUMNS}
    k INTEGER The number of clusters.
    smallest INTEGER The patients in the smallest.{_STABILITY_COLUMNS}
    is_chosen BOOLEAN Whether these clusters became the subtypes.""",
        ),
        "consensus_matrix": Table(
            "The consensus matrix of the best number of clusters, for up to 1,000 patients.",
            f"""{FIT_COLUMNS}
    position INTEGER The patient's row, in the order that shows the clusters.
    patient_id VARCHAR The patient.
    cluster INTEGER Their cluster, from 1.
    consensus FLOAT[] How often they clustered with the patient at each position.""",
        ),
    }
    patient_tables: ClassVar[Mapping[str, Table]] = {
        "morphometric_profiles": Table(
            "Each patient's level of each biomarker.",
            f"""{PATIENT_COLUMNS}
    subtype VARCHAR The subtype with the nearest mean.
    n_nuclei INTEGER The nuclei that were pooled.
    profile FLOAT[] The max-pooled codes. `profile[n]` is biomarker n.""",
        ),
        "candidate_subtypes": Table(
            "Each patient's group in the best cut, whether or not its clusters are stable.",
            f"""{PATIENT_COLUMNS}
    group_name VARCHAR The subtype; or exploratory-1 and so on if the clusters are not stable.
    is_exploratory BOOLEAN Whether they are not stable, and so are no evidence of subtypes.""",
        ),
        "refined_subtypes": Table(
            "Subtypes found again within each cohort, and matched to the transferred ones.",
            f"""{PATIENT_COLUMNS}
    group_name VARCHAR The refined subtype; the transferred one if the cohort's are not stable.
    transferred VARCHAR The subtype with the nearest mean.""",
        ),
        "subtype_separation": Table(
            "How far apart each cohort's subtypes lie, and whether refining kept them.",
            f"""{MODEL_COLUMNS}
    cohort VARCHAR The cohort.
    labels VARCHAR transferred or refined.
    n INTEGER Patients.
    permanova_f DOUBLE PERMANOVA's pseudo-F.
    permanova_r2 DOUBLE The fraction of the profiles' variance between subtypes.
    permanova_p DOUBLE From 999 permutations.{_STABILITY_COLUMNS}
    agreement DOUBLE The fraction of patients whose refined subtype is their transferred one.
    chi2 DOUBLE The chi-square statistic of that agreement.
    chi2_p DOUBLE Its p-value.""",
        ),
    }

    Options = MorphometricSubtypesOptions

    def describe(self, options: MorphometricSubtypesOptions) -> str:
        cluster_clause = (
            f"{options.subtypes} clusters"
            if options.subtypes
            else "the most stable number of clusters"
        )
        return (
            f"Fifteen features of {options.training_nuclei:,} nuclei a slide were used to learn "
            f"{options.biomarkers} biomarkers by predictive sparse decomposition (sparsity "
            f"{options.sparsity}). Codes were max-pooled over samples of {options.pool_size} "
            "nuclei and averaged. Subtypes came from consensus k-means "
            f"({options.resamples} resamples, "
            f"{cluster_clause}), and patients took the one with the nearest mean."
        )

    def get_exclusion_reason(
        self, options: MorphometricSubtypesOptions, patient: Patient
    ) -> str | None:
        if sum(bag.n_nuclei for bag in patient.slides) < options.pool_size:
            return f"they have fewer nuclei than `pool_size`, which is {options.pool_size}"
        return None

    def fit(self, training: TrainingData, options: MorphometricSubtypesOptions) -> FitResult:
        from molpath_platform.methods.morphometric_subtypes.fit import fit_subtypes

        return fit_subtypes(training, options)

    def predict(
        self,
        arrays: Arrays,
        patient: Patient,
        tiles: Sequence[EncodedTiles],
        options: MorphometricSubtypesOptions,
    ) -> Prediction:
        from molpath_platform.methods.morphometric_subtypes.profiles import assign_subtype

        return assign_subtype(arrays, [slide.values for slide in tiles])

    def build_report_sections(self, report: TargetReport) -> Iterable[Section]:
        from molpath_platform.methods.morphometric_subtypes.report import build_sections

        return build_sections(report)

    def analyse_cohort(
        self, arrays: Arrays, options: MorphometricSubtypesOptions, rows: RowsByTable
    ) -> RowsByTable:
        from molpath_platform.methods.morphometric_subtypes.refine import refine_subtypes

        return refine_subtypes(arrays, options, rows["morphometric_profiles"])
