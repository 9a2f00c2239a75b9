"""The tables and hooks of `response_cascade`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Tiles
from molpath_platform.methods.base import (
    FIT_COLUMNS,
    PATIENT_COLUMNS,
    Arrays,
    EncodedTiles,
    FitResult,
    InputKind,
    Patient,
    Prediction,
    RowsByTable,
    TrainingData,
)
from molpath_platform.methods.common.tile_cnn import (
    LEARNING_CURVES,
    TileCnn,
)
from molpath_platform.methods.common.tile_gate import has_tumour_gate
from molpath_platform.methods.explanations import Decision, ScoredRegion, TileLayers
from molpath_platform.methods.response_cascade.options import PART_NAMES, ResponseCascadeOptions
from molpath_platform.warehouse.schema import Table

if TYPE_CHECKING:
    from molpath_platform.networks.training import TrainingConfig
    from molpath_platform.reports.content import Section
    from molpath_platform.reports.target import TargetReport


class ResponseCascade(TileCnn[ResponseCascadeOptions]):
    """A cascade of a tile CNN, an SVM and a forest that predicts response to chemotherapy."""

    version = 3
    inputs: tuple[InputKind, ...] = ("pixels", "regions")
    tiles = Tiles(size_px=256, mpp=0.46, stain="macenko", regions=("all",))
    averaged_quantity = None
    patient_column_options = ("subtype",)
    parts = tuple(PART_NAMES)
    tables: ClassVar[Mapping[str, Table]] = {
        "learning_curves": LEARNING_CURVES,
        "cascade_fits": Table(
            "What each cascade learned besides its members' weights.",
            f"""{FIT_COLUMNS}
    cnn_threshold DOUBLE The margin above which the CNN decides. 1 if none is precise enough.
    n_regions INTEGER The regions that trained the SVM and the forest.
    n_combinations INTEGER The combinations of grade and subtype among them.
    oob_error DOUBLE The forest's out-of-bag error by region, on those combinations.
    oob_error_grade_only DOUBLE That of the forest of grade alone.""",
        ),
        "feature_importance": Table(
            "The importance of each region feature in the forest and in the SVM.",
            f"""{FIT_COLUMNS}
    feature VARCHAR The nuclear feature, then its pairing, range and statistic.
    forest DOUBLE Its fraction of the forest's decrease in impurity.
    svm DOUBLE Its fraction of the SVM's squared weights.""",
        ),
    }
    patient_tables: ClassVar[Mapping[str, Table]] = {
        "cascade_routes": Table(
            "Which stage decided for each patient, and why.",
            f"""{PATIENT_COLUMNS}
    stage VARCHAR cnn, svm or forest.
    why VARCHAR The reason for that route.
    cnn_margin DOUBLE The difference between the CNN's two highest grade probabilities.
    cnn_threshold DOUBLE The margin above which the CNN decides.
    known_subtype VARCHAR The patient's receptor subtype.
    svm_subtype VARCHAR The subtype that the SVM predicted.
    svm_score DOUBLE The SVM's probability of its top combination of grade and subtype.
    n_cancer_tiles INTEGER The tiles that the CNN called cancer.
    n_regions INTEGER The regions whose nuclei were used.
    n_nuclei INTEGER Their nuclei.""",
        ),
        "region_predictions": Table(
            "The regions chosen inside predicted cancer, and the scores of each.",
            f"""{PATIENT_COLUMNS}
    slide_id VARCHAR The slide.
    x INTEGER The region's left edge in level-0 pixels.
    y INTEGER Its top edge.
    n_nuclei INTEGER Its nuclei that lie in cancer tiles.
    grade_scores DOUBLE[] The probability of each of `models.classes`, by the SVM of grade alone.
    crossed_scores DOUBLE[] The same by the SVM of grade crossed with subtype.
    subtypes VARCHAR[] That SVM's subtypes.
    subtype_scores DOUBLE[] Its probability of each.
    forest_scores DOUBLE[] The probability of each of `models.classes`, by the forest.""",
        ),
    }

    Options = ResponseCascadeOptions

    def describe(self, options: ResponseCascadeOptions) -> str:
        subtype_clause = f" crossed with {options.subtype}" if options.subtype else ""
        return (
            f"A {options.architecture} was trained with SGD to call each tile's response grade, or "
            "non-cancer, and its scores were averaged over cancer tiles. In up to "
            f"{options.max_regions} regions a slide, the nuclei in cancer gave 960 co-occurrence "
            f"features, for a linear SVM and a forest of {options.trees} trees on "
            f"grade{subtype_clause}. "
            "The CNN decided where its margin passed the lowest threshold whose precision on inner "
            f"validation patients had a lower 95% bound of at least {options.cnn_precision:g}; "
            f"else the SVM, if it got the subtype right and scored {options.svm_score:g} or more; "
            "else the forest."
        )

    def check_study(self, study: Study, config: Config) -> Iterable[str]:
        has_annotations = any(
            config.cohorts[name].annotations for name in study.train if name in config.cohorts
        )
        if not (study.model or has_annotations or has_tumour_gate(study, config)):
            yield (
                f"{study.method} requires tumour regions. Give a training cohort `annotations`, "
                "or list a tumour gate in `gates`."
            )

    def build_training_config(self, options: ResponseCascadeOptions) -> TrainingConfig:
        import torch

        from molpath_platform.networks.augment import Augmentation
        from molpath_platform.networks.training import TrainingConfig

        return TrainingConfig(
            lambda network: torch.optim.SGD(
                network.parameters(), options.learning_rate, momentum=0.9, weight_decay=1e-3
            ),
            Augmentation(quarter_turns=True),
            options.epochs,
            options.patience,
            options.batch_size,
        )

    def fit(self, training: TrainingData, options: ResponseCascadeOptions) -> FitResult:
        from molpath_platform.methods.response_cascade.fit import fit_cascade

        return fit_cascade(self, training, options)

    def predict(
        self,
        arrays: Arrays,
        patient: Patient,
        tiles: Sequence[EncodedTiles],
        options: ResponseCascadeOptions,
    ) -> Prediction:
        from molpath_platform.methods.response_cascade.predict import predict_cascade

        return predict_cascade(arrays, patient, tiles, options)

    def describe_tile_layers(self, options: ResponseCascadeOptions) -> TileLayers:
        return TileLayers(
            "Where the CNN decides, the patient's score is calibrated from the mean of its "
            "probabilities over cancer tiles. The SVM and the forest score the nuclei of regions.",
            scorer_name=PART_NAMES["cnn"],
            attention_name="cancer mask",
            attention_description=(
                "The tiles that the CNN calls cancer. If it finds none in a patient, all are used."
            ),
            attention_kind="mask",
        )

    def explain_decision(
        self, options: ResponseCascadeOptions, rows: RowsByTable
    ) -> Decision | None:
        if not rows.get("cascade_routes"):
            return None
        (route,) = rows["cascade_routes"]
        stage_name = PART_NAMES[route["stage"]]
        if route["stage"] == "cnn":
            return Decision(stage_name, route["why"])
        score_column = "crossed_scores" if route["stage"] == "svm" else "forest_scores"
        regions = [
            ScoredRegion(
                row["slide_id"], row["x"], row["y"], options.region_side_um, row.get(score_column)
            )
            for row in rows.get("region_predictions", ())
        ]
        return Decision(stage_name, route["why"], uses_tile_scores=False, regions=regions)

    def get_prediction_details(self, rows: RowsByTable) -> dict[str, Any]:
        (route,) = rows["cascade_routes"]
        return {"stage": route["stage"], "why": route["why"]}

    def build_report_sections(self, report: TargetReport) -> Iterable[Section]:
        from molpath_platform.methods.response_cascade.report import build_sections

        return build_sections(report)
