"""The tables and hooks of `multiscale_svm`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from molpath_platform.config.tiles import Tiles
from molpath_platform.methods.base import (
    FIT_COLUMNS,
    PATIENT_COLUMNS,
    Arrays,
    EncodedTiles,
    FitResult,
    InputKind,
    Method,
    Patient,
    Prediction,
    TrainingData,
    Variant,
)
from molpath_platform.methods.explanations import TileLayers
from molpath_platform.methods.expression import GeneContrast, LabelConfidence, TableReader
from molpath_platform.methods.multiscale_svm.options import (
    BALANCED_VARIANT,
    LINEAR_VARIANT,
    MultiscaleSvmOptions,
    find_class_pair,
)
from molpath_platform.warehouse.schema import Table

if TYPE_CHECKING:
    from molpath_platform.reports.content import Section
    from molpath_platform.reports.target import TargetReport


class MultiscaleSvm(Method[MultiscaleSvmOptions]):
    """An SVM on concentric tiles that predicts subtypes and measures their heterogeneity."""

    version = 3
    inputs: tuple[InputKind, ...] = ("embeddings", "expression")
    tiles = Tiles(
        size_px=1600,
        mpp=0.5,
        stain="none",
        min_tissue=0.1,
        min_colour_variance=100,
        min_nuclei_per_mm2=0,
        regions=("all",),
    )
    study_defaults: ClassVar[Mapping[str, Any]] = {"encoder": "timm/inception_v3.tv_in1k"}
    scales = (1, 2, 4)
    tables: ClassVar[Mapping[str, Table]] = {
        "tile_clusters": Table(
            "The k-means clusters of tiles, and which were taken as cancer-rich.",
            f"""{FIT_COLUMNS}
    cluster INTEGER The cluster's number in this model.
    n_tiles INTEGER The sampled training tiles in it.
    nuclei_per_mm2 DOUBLE Their mean cellularity.
    cancer_share DOUBLE The fraction of its marked tiles that are marked as cancer.
    is_cancer_rich BOOLEAN Whether its tiles train and vote.
    chosen_by VARCHAR user, annotations, cellularity, or nothing (all are used).""",
        ),
        "component_variance": Table(
            "How much of each scale's variance its leading principal components explain.",
            f"""{FIT_COLUMNS}
    scale INTEGER The scale, from 1 for the smallest field of view.
    component INTEGER The number of leading components.
    cumulative_share DOUBLE The fraction of the sampled tiles' variance that they explain.""",
        ),
        "cluster_examples": Table(
            "The tiles nearest to the centre of each cluster.",
            f"""{FIT_COLUMNS}
    cluster INTEGER The cluster's number in this model.
    slide_id VARCHAR The slide.
    x INTEGER The tile's left edge in level-0 pixels.
    y INTEGER The tile's top edge.""",
        ),
    }
    patient_tables: ClassVar[Mapping[str, Table]] = {
        "heterogeneity": Table(
            "How each tumour's voting tiles divide between two classes.",
            f"""{PATIENT_COLUMNS}
    group_name VARCHAR One of the two classes, mixed or neither.
    class_a VARCHAR The first class.
    share_a DOUBLE The fraction of voting tiles whose largest SVM margin is for it.
    class_b VARCHAR The second class.
    share_b DOUBLE That fraction for the second class.""",
        ),
        "mixed_tumour_votes": Table(
            "The voting tiles of each mixed tumour, if they have coordinates.",
            f"""{PATIENT_COLUMNS}
    slide_id VARCHAR The slide.
    x INTEGER The tile's left edge in level-0 pixels.
    y INTEGER The tile's top edge.
    vote VARCHAR The class of the tile's largest SVM margin.""",
        ),
    }

    Options = MultiscaleSvmOptions

    def describe(self, options: MultiscaleSvmOptions) -> str:
        vote_text = ""
        if options.calls_by_vote:
            vote_text = " Their vote gave the class, which need not be the most probable one."
        return (
            f"Tile features were reduced to up to {options.components} principal components a "
            f"scale and grouped into {options.clusters} clusters. A one-vs-rest RBF support "
            "vector machine "
            f"was trained on up to {options.training_tiles} cancer-rich tiles a slide, without "
            "patients whose expression disagreed with their label, where that was known. Up to "
            f"{options.voting_tiles} tiles a slide scored it by their mean margin.{vote_text}"
        )

    def describe_tile_layers(self, options: MultiscaleSvmOptions) -> TileLayers:
        aggregation = "The patient's score is calibrated from the voting tiles' mean margin."
        if options.calls_by_vote:
            aggregation += " The call is their majority vote, not the most probable class."
        return TileLayers(
            aggregation,
            attention_name="voting tiles",
            attention_description=(
                f"A sample of up to {options.voting_tiles} tiles a slide, from the cancer-rich "
                "clusters if the slide has any. The other tiles do not affect the call."
            ),
            attention_kind="mask",
        )

    def get_variants(self, options: MultiscaleSvmOptions, classes: Sequence[str]) -> list[Variant]:
        pair = find_class_pair(options, classes)
        if not pair:
            return []
        names = (LINEAR_VARIANT, BALANCED_VARIANT)
        return [Variant(name, versus_rest=classes[pair[0]]) for name in names]

    def get_base_model_version(self, options: MultiscaleSvmOptions) -> str | None:
        return options.clusters_of

    def fit(self, training: TrainingData, options: MultiscaleSvmOptions) -> FitResult:
        from molpath_platform.methods.multiscale_svm.fit import fit_multiscale

        return fit_multiscale(training, options)

    def predict(
        self,
        arrays: Arrays,
        patient: Patient,
        tiles: Sequence[EncodedTiles],
        options: MultiscaleSvmOptions,
    ) -> Prediction:
        from molpath_platform.methods.multiscale_svm.predict import predict_by_vote

        return predict_by_vote(arrays, patient, tiles)

    def build_gene_contrasts(
        self, options: MultiscaleSvmOptions, read_table: TableReader
    ) -> Sequence[GeneContrast]:
        from molpath_platform.methods.multiscale_svm.expression import build_gene_contrasts

        return build_gene_contrasts(options.genes, read_table)

    def compute_label_confidence(
        self,
        arrays: Arrays,
        options: MultiscaleSvmOptions,
        profiles: np.ndarray,
        labels: np.ndarray,
    ) -> LabelConfidence | None:
        from molpath_platform.methods.multiscale_svm.expression import compute_label_confidence

        return compute_label_confidence(arrays, profiles, labels, options.low_confidence_ratio)

    def build_report_sections(self, report: TargetReport) -> Iterable[Section]:
        from molpath_platform.methods.multiscale_svm.report import build_sections

        return build_sections(report)
