"""The step that compares a study's image-based predictions with gene expression."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import polars as pl

from molpath_platform.assets.cohorts.pam50 import load_primary_expression
from molpath_platform.assets.plan import PAM50, format_study_key
from molpath_platform.assets.studies.held_out import load_held_out, scan_held_out
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.cohorts.values import get_class_key, normalize_key
from molpath_platform.config.studies import TopMutated
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.methods.expression import TableReader
from molpath_platform.methods.registry import METHODS
from molpath_platform.studies.model_store import StoredModel, TargetModel
from molpath_platform.warehouse.schema import Row

_CODE_VERSION = "3"


def build_expression_test_steps(project: Project, study_name: str) -> Iterator[Step]:
    """Yield the study's expression step if any of its cohorts has usable expression data.

    Args:
        project: The loaded project.
        study_name: The study's key in the config.
    """
    study = project.config.studies[study_name]
    cohorts = project.config.cohorts
    uses_expression = "expression" in METHODS[study.method].inputs
    cohort_names = [
        name
        for name in study.cohorts
        if cohorts[name].pam50 or (uses_expression and cohorts[name].expression)
    ]
    if not cohort_names or not isinstance(study.target, tuple | TopMutated):
        return
    parent_ids = [format_study_key(study_name, "model")]
    for cohort_name in cohort_names:
        parent_ids.append(format_step_id(format_study_key(study_name, "predictions"), cohort_name))
        parent_ids.append(format_step_id("expression", cohort_name))
    parent_ids += [format_step_id(PAM50, name) for name in cohort_names if cohorts[name].pam50]
    asset = Asset(
        format_study_key(study_name, "expression"),
        "Image-based predictions compared with expression: gene levels, subtype probabilities and "
        "low-confidence labels.",
        f"studies/{study_name}",
        ("expression_tests", "label_confidence"),
        _CODE_VERSION,
        kinds=("scipy",),
    )
    materialize = partial(_materialize_expression_tests, study_name, cohort_names)
    yield Step(asset, None, materialize, depend_on_whole(*parent_ids))


def _materialize_expression_tests(
    study_name: str, cohort_names: list[str], context: StepContext
) -> StepOutput:
    from molpath_platform.analyses.multiple_testing import set_q_values

    model = load_current_model(context, study_name)
    targets = [target for target in model.targets if target.classes and not target.variant.name]
    test_rows: list[Row] = []
    confidence_rows = []
    warnings = []
    for target, cohort_name in product(targets, cohort_names):
        id_columns = {"study": study_name, "model_version": model.version, "cohort": cohort_name}
        id_columns |= target.id_columns
        load_table = partial(_load_prediction_table, context, study_name, cohort_name, target)
        pam50_calls = _load_pam50_calls(context, cohort_name)
        results = list(_compare_gene_levels(context, cohort_name, model, load_table))
        if pam50_calls is not None:
            results += _compare_probabilities(pam50_calls, target, load_table)
        set_q_values(results)
        seen_count = len(
            load_held_out(context, study_name, cohort_name).seen.filter(target.row_filter)
        )
        test_rows += (id_columns | row | {"n_seen": seen_count} for row in results)
        if seen_count:
            warnings.append(
                f"Left {seen_count:,} patient(s) of {cohort_name} out of the comparisons with "
                "expression, because the model was trained on them."
            )
        if pam50_calls is not None and "expression" in METHODS[model.method].inputs:
            patients = load_table("patient_predictions").join(
                pam50_calls, on="patient_id", maintain_order="left"
            )
            for row in _compute_label_confidence(model, target, patients):
                confidence_rows.append(id_columns | row)
    tables = {"expression_tests": test_rows, "label_confidence": confidence_rows}
    return StepOutput(
        tables, {"model_version": model.version}, warnings=list(dict.fromkeys(warnings))
    )


def _load_prediction_table(
    context: StepContext, study_name: str, cohort_name: str, target: TargetModel, table_name: str
) -> pl.DataFrame:
    rows = scan_held_out(context, study_name, cohort_name, table_name)
    return rows.filter(target.row_filter).collect()


def _load_pam50_calls(context: StepContext, cohort_name: str) -> pl.DataFrame | None:
    """Load the PAM50 call used for each patient, or return None if the cohort has no `pam50`."""
    parent_id = format_step_id(PAM50, cohort_name)
    if parent_id not in context.records:
        return None
    return context.read_table(parent_id, "pam50_calls", is_used=True).drop("cohort")


def _compare_gene_levels(
    context: StepContext, cohort_name: str, model: StoredModel, load_table: TableReader
) -> Iterator[Row]:
    """Test the expression of a gene between two groups, for each contrast of the model's method."""
    from molpath_platform.analyses.out_of_fold import (
        TrainingLabels,
        compute_overlap,
        correct_test_row,
    )
    from molpath_platform.stats.association import compare_samples

    method = METHODS[model.method]
    options = method.Options.model_validate(model.options)
    contrasts = method.build_gene_contrasts(options, load_table)
    if not contrasts:
        return
    genes = list(dict.fromkeys(contrast.gene for contrast in contrasts))
    samples, values = load_primary_expression(context, cohort_name, [[gene] for gene in genes])
    patient_ids = samples["patient_id"]
    predictions = samples.select("patient_id").join(
        load_table("patient_predictions"), on="patient_id", how="left", maintain_order="left"
    )
    labels = TrainingLabels.from_predictions(predictions)
    for contrast in contrasts:
        gene_levels = values[:, genes.index(contrast.gene)]
        is_usable = patient_ids.is_first_distinct().to_numpy() & ~np.isnan(gene_levels)
        in_group_a = is_usable & patient_ids.is_in(contrast.group_a.patient_ids).to_numpy()
        in_group_b = is_usable & patient_ids.is_in(contrast.group_b.patient_ids).to_numpy()
        id_columns = {
            "comparison": contrast.comparison,
            "gene": contrast.gene,
            "group_a": contrast.group_a.name,
            "group_b": contrast.group_b.name,
        }
        row = compare_samples(gene_levels[in_group_a], gene_levels[in_group_b])
        row |= _summarize_samples(gene_levels[in_group_a], gene_levels[in_group_b])
        overlap = compute_overlap(labels, in_group_a | in_group_b, gene_levels)
        yield id_columns | correct_test_row(row, overlap)


def _compare_probabilities(
    pam50_calls: pl.DataFrame, target: TargetModel, load_table: TableReader
) -> Iterator[Row]:
    """Compare the image-based and PAM50 probabilities of each class, among its own patients.

    A patient's class is their label, or their PAM50 call in a cohort without labels.
    """
    from molpath_platform.stats.association import compare_samples, run_signed_rank_test

    pam50_scores = (
        pam50_calls.drop_nulls("probabilities")
        .select("patient_id", "call", "classes", "probabilities")
        .explode("classes", "probabilities")
    )
    labels = load_table("patient_predictions").select("patient_id", "label").drop_nulls()
    for class_name in target.classes:
        # A prefixed class such as `BRCA_LumA` matches the centroid file's `LumA`.
        unprefixed_key = normalize_key(class_name).replace(".", "_").rpartition("_")[2]
        accepted_keys = (get_class_key(class_name), unprefixed_key)
        matching_classes = [
            name
            for name in pam50_scores["classes"].unique()
            if get_class_key(name) in accepted_keys
        ]
        if not matching_classes:
            continue
        class_scores = pam50_scores.filter(classes=matching_classes[0])
        if labels.is_empty():
            class_scores = class_scores.filter(call=matching_classes[0])
        else:
            class_scores = class_scores.join(labels.filter(label=class_name), "patient_id", "semi")
        paired_scores = (
            load_table("patient_scores")
            .filter(pl.col("class") == class_name)
            .join(class_scores, on="patient_id")
        )
        id_columns = {
            "comparison": "probability",
            "group_a": f"{class_name} by image",
            "group_b": f"{class_name} by expression",
        }
        image_scores = paired_scores["score"].to_numpy()
        expression_scores = paired_scores["probabilities"].to_numpy()
        row = compare_samples(image_scores, expression_scores, run_signed_rank_test)
        yield id_columns | row | _summarize_samples(image_scores, expression_scores)


def _summarize_samples(sample_a: np.ndarray, sample_b: np.ndarray) -> Row:
    from molpath_platform.analyses.group_tests import compute_box_percentiles

    return {
        "percentiles_a": compute_box_percentiles(sample_a),
        "percentiles_b": compute_box_percentiles(sample_b),
    }


def _compute_label_confidence(
    model: StoredModel, target: TargetModel, patients: pl.DataFrame
) -> Iterator[Row]:
    """Yield `label_confidence` rows, using the model of the fold that held out each patient."""
    from molpath_platform.studies.fitted_model import load_fitted_model

    method = METHODS[model.method]
    options = method.Options.model_validate(model.options)
    labelled = patients.filter(pl.col("label").is_in(target.classes))
    for (fold_index,), rows in labelled.group_by("fold", maintain_order=True):
        arrays = load_fitted_model(model, target, fold_index).method
        profiles = np.array(rows["profile"].to_list())
        labels = np.array([target.classes.index(label) for label in rows["label"]])
        confidence = method.compute_label_confidence(arrays, options, profiles, labels)
        if confidence is None:
            continue
        yield from (
            rows.select("cohort", "patient_id", "split", "label", "predicted")
            .with_columns(ratio=confidence.ratio, is_low_confidence=confidence.is_low_confidence)
            .iter_rows(named=True)
        )
