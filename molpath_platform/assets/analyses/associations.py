"""The association step: tests of genes, gene sets, mutation burden and columns between groups."""

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from molpath_platform.analyses.covariates import (
    NO_SAMPLE,
    Covariate,
    describe_exclusions,
    list_exclusions,
)
from molpath_platform.assets.analyses.groups import (
    describe_exploratory_groups,
    get_grouping_parents,
    iterate_subgroups,
    load_analysis_patients,
    load_biomarker_levels,
    load_covariates,
)
from molpath_platform.assets.analysis_labels import build_labels
from molpath_platform.assets.cohorts.pam50 import is_linear_scale
from molpath_platform.assets.plan import format_association_key
from molpath_platform.cohorts.marker_sets import MARKER_SETS
from molpath_platform.cohorts.patients import Patients
from molpath_platform.config.analyses import Association
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import ConfigError, prefix_errors
from molpath_platform.warehouse.association_tables import ASSOCIATION_TABLES
from molpath_platform.warehouse.schema import Row

if TYPE_CHECKING:
    from molpath_platform.analyses.gene_annotation import PatientExpression
    from molpath_platform.analyses.group_tests import Measure

type _GeneSetCollections = dict[str, dict[str, list[str]]]
"""The member genes by collection name and gene set name."""
type _Measures = dict[tuple[str, str], Measure]
"""The measures by source and name."""

_CODE_VERSION = "3"
_MATRIX_KEYS = ("counts", "expression")


def build_association_step(project: Project, analysis_name: str) -> Step:
    """Build the step of an association analysis.

    Args:
        project: The loaded project.
        analysis_name: The analysis's key under `associations` in the config.
    """
    config = project.config
    analysis = config.associations[analysis_name]
    cohort = config.cohorts[analysis.cohort]
    description = (
        f"Tests of genes, gene sets, mutation burden and clinical columns in {analysis.cohort}, "
        f"grouped by {analysis.by}."
    )
    parents = get_grouping_parents(project, analysis)
    if config.gene_sets:
        parents |= depend_on_whole("gene_sets")
    for matrix_key in _MATRIX_KEYS:
        if getattr(cohort, matrix_key):
            parents |= depend_on_whole(format_step_id(matrix_key, analysis.cohort))
    settings = analysis.model_dump() | {"seed": config.seed, "simulated": config.simulated}
    asset = Asset(
        format_association_key(analysis_name),
        description,
        "associations",
        tuple(ASSOCIATION_TABLES),
        _CODE_VERSION,
        kinds=("scipy",),
    )
    return Step(asset, None, partial(_materialize_association, analysis_name), parents, settings)


def load_association_inputs(
    context: StepContext, analysis_name: str
) -> tuple[Patients, dict[str, Covariate]]:
    """Load and validate the patients and covariates of an association analysis.

    Args:
        context: The context of the analysis's step.
        analysis_name: The analysis's key under `associations` in the config.

    Returns:
        The patients, and each covariate by name. A covariate that names a study without
        predictions is omitted.

    Raises:
        ConfigError: If the analysis's settings are invalid, or it needs edgepython and that is not
            installed.
    """
    from molpath_platform.analyses import group_tests
    from molpath_platform.stats.differential import EDGER_MISSING_MESSAGE, has_edger

    config = context.project.config
    analysis = config.associations[analysis_name]
    config_key = f"associations.{analysis_name}"
    patients = load_analysis_patients(context, analysis, config_key)
    with prefix_errors(config_key, ConfigError):
        needs_edger = config.cohorts[analysis.cohort].counts and analysis.test != "wilcoxon"
        if needs_edger and not has_edger():
            raise ConfigError(EDGER_MISSING_MESSAGE)
        covariates = load_covariates(context, analysis, patients)
        if analysis.by in covariates:
            group_tests.assign_groups(covariates[analysis.by].values, analysis)
        for name in filter(covariates.__contains__, analysis.outcomes):
            group_tests.select_case_value(name, covariates[name].values, analysis)
    return patients, covariates


def _materialize_association(analysis_name: str, context: StepContext) -> StepOutput:
    from molpath_platform.reports.figures.association_plots import build_association_figures
    from molpath_platform.reports.figures.rendering import render_previews

    config = context.project.config
    analysis = config.associations[analysis_name]
    patients, covariates = load_association_inputs(context, analysis_name)
    matrices, warnings = _load_matrices(context, patients)
    tables, test_warnings = _compute_tables(context, analysis_name, patients, covariates, matrices)
    exclusion_rows, exclusion_warnings = _find_exclusions(analysis, patients, covariates, matrices)
    warnings += test_warnings + exclusion_warnings
    id_columns = {"section": "associations", "analysis": analysis_name, "cohort": analysis.cohort}
    tables["analysis_exclusions"] = ASSOCIATION_TABLES["analysis_exclusions"].build_frame(
        [id_columns | row for row in exclusion_rows]
    )
    notice = describe_exploratory_groups(context, analysis, patients)
    notices = [notice] if notice else []
    tables["group_tests"] = tables["group_tests"].with_columns(is_exploratory=bool(notice))
    figures = build_association_figures(
        tables, build_labels(config, analysis_name, analysis), analysis
    )
    images = render_previews(figures, simulated=config.simulated)
    return StepOutput(tables, {"notices": notices}, pictures=images, warnings=notices + warnings)


def _find_exclusions(
    analysis: Association,
    patients: Patients,
    covariates: dict[str, Covariate],
    matrices: dict[str, PatientExpression],
) -> tuple[list[Row], list[str]]:
    """Return the rows and the warnings for the patients without a covariate or a sample."""
    sample_columns = {
        key: pl.Series(np.where(matrix.has_sample, 1, np.nan), nan_to_null=True)
        for key, matrix in matrices.items()
    }
    if patients.mutations is not None:
        sample_columns["mutations"] = _compute_mutation_burden(patients.mutations, patients)
    samples = {key: Covariate.from_values(sample_columns[key], NO_SAMPLE) for key in sample_columns}
    patient_ids = patients.ids
    rows = list_exclusions(samples | covariates, patient_ids, np.ones(len(patient_ids), bool))
    scopes = dict.fromkeys(analysis.within, "the subgroups")
    scopes |= {
        name: f"the tests of {name}" for name in (*analysis.columns, *analysis.outcomes, *samples)
    }
    scopes[analysis.by] = "the analysis"
    return rows, describe_exclusions(rows, scopes, len(patient_ids))


def _compute_tables(
    context: StepContext,
    analysis_name: str,
    patients: Patients,
    covariates: dict[str, Covariate],
    matrices: dict[str, PatientExpression],
) -> tuple[dict[str, pl.DataFrame], list[str]]:
    """Run the tests on all patients and in each subgroup, and return the tables and warnings."""
    from molpath_platform.analyses import gene_annotation, group_tests
    from molpath_platform.analyses.multiple_testing import set_q_values

    analysis = context.project.config.associations[analysis_name]
    groups = group_tests.assign_groups(covariates[analysis.by].values, analysis)
    group_labels = covariates[analysis.by].training_labels
    collections = _load_gene_sets(context)
    warnings = []
    measures = {
        ("column", name): group_tests.Measure(
            covariates[name].values, covariates[name].training_labels
        )
        for name in (*analysis.columns, *analysis.outcomes)
    }
    if patients.mutations is not None:
        burden = _compute_mutation_burden(patients.mutations, patients)
        measures["mutations", "mutation_burden"] = group_tests.Measure(burden)
    if scored_matrix := matrices.get("expression") or matrices.get("counts"):
        gene_set_measures, gene_set_warnings = _score_gene_sets(scored_matrix, collections)
        measures |= gene_set_measures
        warnings += gene_set_warnings
    tested_matrix = matrices.get("counts") or matrices.get("expression")
    biomarkers = load_biomarker_levels(context, analysis, patients)

    rows_by_table: dict[str, list[Row]] = defaultdict(list)
    for subgroup_name, in_subgroup in iterate_subgroups(analysis_name, analysis, covariates):
        masked_groups = np.where(in_subgroup, groups, np.array(None))
        contrasts = group_tests.build_contrasts(masked_groups, analysis)
        if not contrasts:
            warnings.append(f"{subgroup_name}: fewer than two groups have three patients or more.")
        test_rows = group_tests.run_group_tests(masked_groups, contrasts, measures, group_labels)
        summary_rows = list(group_tests.summarize_groups(masked_groups, measures))
        results = {"group_tests": test_rows, "group_summaries": summary_rows}
        if tested_matrix:
            results |= gene_annotation.run_differential_analysis(
                tested_matrix, contrasts, collections, analysis, group_labels
            )
        if biomarkers is not None:
            outcomes = {name: covariates[name].values for name in analysis.outcomes}
            results |= group_tests.predict_outcomes(
                outcomes, biomarkers, in_subgroup, analysis, context.project.config.seed
            )
        for table_name, rows in results.items():
            rows_by_table[table_name] += (row | {"analysis": subgroup_name} for row in rows)
    test_rows = rows_by_table["group_tests"]
    set_q_values((row for row in test_rows if row["analysis"] == analysis_name), "source")
    set_q_values((row for row in test_rows if row["analysis"] != analysis_name), "source")

    tables = {
        name: table.build_frame(rows_by_table[name]) for name, table in ASSOCIATION_TABLES.items()
    }
    score_frames = [
        measure.values.to_frame("score").with_columns(
            analysis=pl.lit(analysis_name),
            cohort=pl.lit(analysis.cohort),
            patient_id=pl.Series(patients.ids),
            collection=pl.lit(source),
            gene_set=pl.lit(measure_name),
        )
        for (source, measure_name), measure in measures.items()
        if source in collections
    ]
    if score_frames:
        tables["gene_set_scores"] = pl.concat(score_frames).drop_nulls()
    return tables, warnings


def _compute_mutation_burden(mutations: pl.DataFrame, patients: Patients) -> pl.Series:
    """Return each patient's number of variants, or null if the patient is not in `mutations`."""
    variant_counts = dict(mutations.group_by("patient_id").agg(pl.sum("n_variants")).iter_rows())
    return pl.Series(list(map(variant_counts.get, patients.ids)), dtype=pl.Float64)


def _score_gene_sets(
    matrix: PatientExpression, collections: _GeneSetCollections
) -> tuple[_Measures, list[str]]:
    """Return the scores of every gene set, and a warning for each collection that has none."""
    from molpath_platform.analyses.gene_annotation import compute_gene_set_scores
    from molpath_platform.analyses.group_tests import Measure

    measures = {}
    warnings = []
    for collection_name, gene_sets in collections.items():
        scores_by_set = compute_gene_set_scores(matrix, gene_sets)
        for set_name, scores in scores_by_set.items():
            measures[collection_name, set_name] = Measure(pl.Series(scores, nan_to_null=True))
        if not scores_by_set:
            warnings.append(
                f"No set of {collection_name} has two measured genes. The matrix has gene "
                f"identifiers such as {matrix.names[0]}: use the same type of identifier in both."
            )
    return measures, warnings


def _load_gene_sets(context: StepContext) -> _GeneSetCollections:
    """Load the built-in marker sets and the project's `gene_sets`."""
    collections = {"markers": dict(MARKER_SETS)}
    if context.project.config.gene_sets:
        table = context.read_table("gene_sets", "gene_sets")
        gene_sets = table.group_by("collection", "gene_set", maintain_order=True).agg("gene")
        for collection_name, set_name, genes in gene_sets.iter_rows():
            collections.setdefault(collection_name, {})[set_name] = genes
    return collections


def _load_matrices(
    context: StepContext, patients: Patients
) -> tuple[dict[str, PatientExpression], list[str]]:
    """Load the cohort's `counts` and `expression`, with a warning for each that is unusable."""
    matrices = {}
    warnings = []
    for matrix_key in _MATRIX_KEYS:
        if not getattr(patients.cohort, matrix_key):
            continue
        matrix = _load_matrix(context, patients, matrix_key)
        if matrix is None:
            warnings.append(f"No patient has a primary tumour sample in `{matrix_key}`.")
        else:
            matrices[matrix_key] = matrix
    return matrices, warnings


def _load_matrix(
    context: StepContext, patients: Patients, matrix_key: str
) -> PatientExpression | None:
    """Load each patient's first primary-tumour sample, or return None if no patient has one.

    Genes with a missing value in any of these samples are dropped.
    """
    from molpath_platform.analyses.gene_annotation import PatientExpression

    # The table is in gene-major order, so its `value` column reshapes to (genes, samples).
    table = context.scan_table(format_step_id(matrix_key, patients.name), matrix_key)
    gene_names = table.select(pl.col("gene").unique(maintain_order=True)).collect().to_series()
    values = table.select("value").collect().to_series().to_numpy().reshape(len(gene_names), -1)
    samples = table.head(values.shape[1]).collect().with_row_index("column")
    samples = samples.filter(pl.col("tissue").fill_null("primary") == "primary")
    # Later rows overwrite earlier ones, so descending order keeps the lowest sample id.
    samples = samples.sort("sample_id", descending=True)
    column_by_patient = dict(samples.select("patient_id", "column").iter_rows())
    patient_ids = patients.ids
    has_sample = np.array([patient_id in column_by_patient for patient_id in patient_ids], bool)
    if not has_sample.any():
        return None
    column_indices = [
        column_by_patient[patient_id]
        for patient_id in patient_ids
        if patient_id in column_by_patient
    ]
    is_complete = np.isfinite(values)[:, column_indices].all(axis=1)
    values = values[np.ix_(is_complete, np.array(column_indices))]
    if matrix_key == "expression" and is_linear_scale(values):
        values = np.log2(values + 1)
    complete_genes = gene_names.filter(is_complete).to_list()
    return PatientExpression(complete_genes, values, has_sample, matrix_key == "counts")
