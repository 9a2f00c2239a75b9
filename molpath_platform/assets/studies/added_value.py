"""Compute a study's `added_value`, and the predictions and metrics of its two further variants."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import polars as pl

from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.studies import columns
from molpath_platform.assets.studies.metrics import load_scored_patients, scan_study_table
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.cohorts.values import get_class_key, normalize_key
from molpath_platform.config.manifest import Imported
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import StepOutput
from molpath_platform.errors import StudyError
from molpath_platform.methods.base import Variant
from molpath_platform.stats.association import adjust_p_values
from molpath_platform.studies import evaluation, inner_scores
from molpath_platform.studies.added_value import compute_added_value, get_gain_metric
from molpath_platform.studies.model_store import TargetModel
from molpath_platform.studies.stacking import CLINICAL, COMBINED, plan_cross_fit, predict_variants
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.tables import TABLES

_PATIENT_KEY = ("cohort", "patient_id")
_IDENTITY_COLUMNS = (*_PATIENT_KEY, "split", "fold", "repeat", "label")
_NORMALISED_ID = pl.col("patient_id").map_elements(normalize_key, pl.String).alias("patient_key")
_NO_TRAINING_SCORES = (
    "The model's inner held-out scores of its training patients are not available, and those "
    "patients cannot be evaluated without them. Remove `model` to train the study."
)

type _RowsByVariant = Mapping[str, pl.DataFrame]


@dataclass
class AddedValueEvaluator:
    """Fit and evaluate `clinical` and `combined` for each target of a study."""

    context: StepContext
    study_name: str

    def __post_init__(self) -> None:
        self.config = self.context.project.config
        self.study = self.config.studies[self.study_name]
        self.model = load_current_model(self.context, self.study_name)
        columns_id = format_study_key(self.study_name, columns.ASSET_NAME)
        self.covariates = self.context.read_table(columns_id, columns.COVARIATES)
        self.cohort_reasons: dict[str, str] = self.context.get_data(columns_id)["reasons"]
        self.rows: dict[str, list[Row]] = defaultdict(list)
        self.frames: dict[str, list[pl.DataFrame]] = defaultdict(list)

    def build_output(self) -> StepOutput:
        """Return the tables of the `added_value` step."""
        for target in self.model.targets:
            if target.members and target.kind != "none" and not target.variant.name:
                self._evaluate_target(target)
        evaluation.add_q_values(self.rows["metrics"])
        _add_q_values(self.rows["added_value"])
        tables = {
            name: pl.concat([TABLES[name].build_frame(self.rows[name]), *self.frames[name]])
            for name in self.context.step.asset.tables
        }
        # The `columns` step has already warned of the cohorts that lack a covariate.
        warnings = [
            f"No added value for {row['target']} in {row['cohort']}: {row['reason']}"
            for row in self.rows["added_value"]
            if row.get("reason") and row["cohort"] not in (None, *self.cohort_reasons)
        ]
        return StepOutput(tables, {"model_version": self.model.version}, warnings=warnings)

    def _evaluate_target(self, target: TargetModel) -> None:
        patients = self._load_image_rows(target)
        training_rows = self._load_training_rows(target)
        variants, reasons = self._predict_patients(target, patients, training_rows)
        id_columns = {"study": self.study_name, "model_version": self.model.version}
        labelled_variants = {}
        for name, rows in variants.items():
            variant = replace(target, variant=Variant(name))
            self._add_predictions(id_columns | variant.id_columns, variant, rows)
            labelled_variants[name] = evaluation.filter_labelled(rows, target)
            self._add_metrics(id_columns | variant.id_columns, variant, labelled_variants[name])
        labelled = evaluation.filter_labelled(patients, target)
        for scope, image_rows in evaluation.iter_evaluation_sets(labelled, self.study.train):
            row = id_columns | target.id_columns | scope | {"metric": get_gain_metric(target)}
            row["is_cross_fitted"] = training_rows is None
            keys = image_rows.select("cohort", "split").unique(maintain_order=True).rows()
            if reason := next((reasons[key] for key in keys if key in reasons), None):
                row |= {"n": len(evaluation.select_first_repeat(image_rows)), "reason": reason}
            else:
                variant_rows = {
                    name: rows.join(image_rows, on=_PATIENT_KEY, how="semi", maintain_order="left")
                    for name, rows in labelled_variants.items()
                }
                row |= compute_added_value(target, image_rows, variant_rows)
            self.rows["added_value"].append(row)

    def _load_image_rows(self, target: TargetModel) -> pl.DataFrame:
        """Load the predictions of `target` with `covariates`, and with its own `outputs`.

        A recalibration changes the scale of a cohort's scores, so `outputs` are those before it.
        """
        patients = load_scored_patients(self.context, self.study_name, target)
        if target.kind == "classes":
            own_scores = (
                scan_study_table(self.context, self.study_name, "patient_scores", target)
                .group_by(_PATIENT_KEY)
                .agg(outputs=pl.coalesce("model_score", "score"))
                .with_columns(repeat=0)
            )
            patients = patients.join(
                own_scores.collect(),
                on=(*_PATIENT_KEY, "repeat"),
                how="left",
                maintain_order="left",
            )
            outputs = pl.coalesce("outputs", "scores")
        else:
            outputs = pl.concat_list(pl.coalesce("model_value", "value", "risk"))
        return patients.with_columns(outputs=outputs).join(
            self.covariates, on=_PATIENT_KEY, how="left", maintain_order="left"
        )

    def _load_training_rows(self, target: TargetModel) -> pl.DataFrame | None:
        """Join the inner scores of `target` to its training patients' outcomes and covariates.

        Returns:
            None if the model has no inner scores, or the study lacks most of those patients.
        """
        path = self.model.inner_scores_path
        if isinstance(self.study, Imported) or not path.exists():
            return None
        scores = pl.read_parquet(path, glob=False, schema=inner_scores.SCHEMA)
        scores = scores.filter(target=target.name)
        labels = scan_study_table(self.context, self.study_name, "labels", target).collect()
        if target.kind == "classes":
            class_by_key = {get_class_key(name): name for name in target.classes}
            classes = [
                label and class_by_key.get(get_class_key(label)) for label in labels["label"]
            ]
            labels = labels.with_columns(label=pl.Series(classes, dtype=pl.String))
        # A patient of several cohorts has the values of the first, as in the pooled metrics.
        outcomes = (
            evaluation.filter_labelled(labels, target)
            .join(self.covariates, on=_PATIENT_KEY, maintain_order="left")
            .select(_NORMALISED_ID, "label", "time", "event", "covariates")
            .unique("patient_key", keep="first")
        )
        keys = scores.select("patient_id").unique().with_columns(_NORMALISED_ID)
        rows = scores.join(
            keys.join(outcomes, on="patient_key"), on="patient_id", maintain_order="left"
        )
        return rows if 2 * len(rows) > len(scores) else None

    def _predict_patients(
        self, target: TargetModel, patients: pl.DataFrame, training_rows: pl.DataFrame | None
    ) -> tuple[_RowsByVariant, dict[tuple[str, str], str]]:
        """Return the variants' predictions, and why a (cohort, split) of `patients` has none."""
        reasons = {}
        keys = patients.select("cohort", "split").unique(maintain_order=True).rows()
        covariate_keys = set(map(normalize_key, self.study.covariates))
        for cohort_name, split in keys:
            if normalize_key(target.name or "") in covariate_keys:
                reasons[cohort_name, split] = "The target is one of the covariates."
            elif cohort_name in self.cohort_reasons:
                reasons[cohort_name, split] = self.cohort_reasons[cohort_name]
            elif training_rows is None and split == "cv":
                reasons[cohort_name, split] = _NO_TRAINING_SCORES
        usable_keys = [key for key in keys if key not in reasons]
        # The models of the training patients serve all cohorts. Otherwise each is cross-fitted.
        groups = [[key] for key in usable_keys] if training_rows is None else [usable_keys]
        results = []
        for group in filter(None, groups):
            rows = pl.concat(patients.filter(cohort=cohort, split=split) for cohort, split in group)
            try:
                if training_rows is None:
                    results.append(
                        predict_variants(target, *plan_cross_fit(target, rows, self.config.seed))
                    )
                else:
                    results.append(predict_variants(target, rows, training_rows))
            except StudyError as error:
                reasons |= dict.fromkeys(group, str(error))
        if not results:
            return {}, reasons
        names = (CLINICAL, COMBINED)
        return {name: pl.concat(result[name] for result in results) for name in names}, reasons

    def _add_predictions(self, id_columns: Row, variant: TargetModel, rows: pl.DataFrame) -> None:
        literals = {name: pl.lit(value, pl.String) for name, value in id_columns.items()}
        output_names = {
            "classes": ("predicted", "confidence", "scores", "thresholds"),
            "number": ("value",),
            "survival": ("risk",),
        }[variant.kind]
        rows = rows.select(*_IDENTITY_COLUMNS, *output_names, **literals)
        for table_name, frame in _iter_prediction_frames(rows, variant):
            declaration = TABLES[table_name]
            names = [name for name in frame.columns if name in declaration.schema]
            self.frames[table_name].append(declaration.conform_frame(frame.select(names)))

    def _add_metrics(self, id_columns: Row, variant: TargetModel, labelled: pl.DataFrame) -> None:
        for scope, rows in evaluation.iter_evaluation_sets(labelled, self.study.train):
            for row in evaluation.compute_metric_rows(rows, variant, "patient", self.config.seed):
                self.rows["metrics"].append(id_columns | scope | row)
            for row in evaluation.compute_confusion_rows(rows, variant):
                self.rows["confusion"].append(id_columns | scope | {"level": "patient"} | row)


def _iter_prediction_frames(
    rows: pl.DataFrame, variant: TargetModel
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield each prediction table's name with its rows among `rows`, which has further columns."""
    first_repeat = rows.filter(repeat=0)
    yield "patient_predictions", first_repeat
    yield "repeat_predictions", rows.filter(split="cv")
    if variant.classes:
        scores = first_repeat.with_columns(pl.lit(variant.classes).alias("class"))
        scores = scores.rename({"scores": "score", "thresholds": "threshold"})
        yield "patient_scores", scores.explode("class", "score", "threshold")


def _add_q_values(rows: list[Row]) -> None:
    """Adjust the p-values of `rows` across the targets, within each evaluation set."""
    families = defaultdict(list)
    for row in rows:
        families[row["cohort"], row["split"]].append(row)
    for family in families.values():
        for row, q in zip(family, adjust_p_values([row.get("p") for row in family]), strict=True):
            row["q"] = q
