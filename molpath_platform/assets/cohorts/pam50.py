"""The steps that fit the per-gene scaling and call PAM50 subtypes from a cohort's expression."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from molpath_platform.assets.plan import PAM50
from molpath_platform.cohorts import pam50
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.errors import InputError, StudyError, format_list
from molpath_platform.warehouse.tables import TABLES

_MIN_SCALING_SAMPLE_COUNT = 20
_MIN_GENE_FRACTION = 0.8
_MAX_LOG_EXPRESSION = 50
_CALLS_ASSET = Asset(
    PAM50, TABLES["pam50_calls"].description, "cohorts", ("pam50_calls",), kinds=("numpy",)
)


@dataclass(frozen=True)
class _Pam50Inputs:
    """A cohort's centroids, and its primary tumours' expression of the centroid genes."""

    centroids: pam50.Centroids
    samples: pl.DataFrame
    """The `patient_id` and `sample_id` of each row of `profiles`."""
    profiles: np.ndarray
    """(samples, genes) log-scale expression, with NaN for missing values."""
    warnings: list[str]


def build_pam50_steps(project: Project, cohort_name: str) -> Iterator[Step]:
    """Yield the PAM50 steps of a cohort that sets `pam50`.

    The scaling step is omitted if `scaling_from` names another cohort.

    Args:
        project: The loaded project.
        cohort_name: The cohort's key in the config.
    """
    settings = project.config.cohorts[cohort_name].pam50
    if settings is None:
        return
    sources = partial(project.fingerprint_sources, settings.centroids)
    expression_id = format_step_id("expression", cohort_name)
    scaling_key = f"pam50_scaling/{settings.scaling_from or cohort_name}"
    if settings.scaling_from is None:
        description = TABLES["pam50_scaling"].description
        yield Step(
            Asset(scaling_key, description, "cohorts", ("pam50_scaling",), kinds=("numpy",)),
            None,
            partial(_materialize_scaling, cohort_name),
            depend_on_whole(expression_id),
            sources=sources,
            is_quick=True,
        )
    yield Step(
        _CALLS_ASSET,
        cohort_name,
        partial(_materialize_calls, scaling_key),
        depend_on_whole(expression_id, scaling_key),
        sources=sources,
        is_quick=True,
    )


def load_primary_expression(
    context: StepContext, cohort_name: str, gene_aliases: Sequence[Sequence[str]]
) -> tuple[pl.DataFrame, np.ndarray]:
    """Load the expression of selected genes in a cohort's primary-tumour samples.

    Args:
        context: The context of a step that depends on the cohort's `expression`.
        cohort_name: The cohort's key in the config.
        gene_aliases: The names of each gene. The first one present in the table is used.

    Returns:
        The `patient_id` and `sample_id` of the samples, sorted by `sample_id`, and a
        (samples, genes) array with NaN for missing values.
    """
    requested_names = [alias.upper() for aliases in gene_aliases for alias in aliases]
    is_primary = pl.col("tissue").fill_null("primary") == "primary"
    wide_table = (
        context.scan_table(format_step_id("expression", cohort_name), "expression")
        .filter(pl.col("gene").is_in(requested_names), is_primary)
        .collect()
        .pivot("gene", index=["patient_id", "sample_id"], values="value")
        .sort("sample_id")
    )
    values = np.full((len(wide_table), len(gene_aliases)), np.nan)
    for gene_index, aliases in enumerate(gene_aliases):
        for alias in map(str.upper, aliases):
            if alias in wide_table.columns:
                values[:, gene_index] = wide_table[alias].to_numpy()
                break
    return wide_table.select("patient_id", "sample_id"), values


def is_linear_scale(values: np.ndarray) -> bool:
    """Return whether expression `values` are non-negative and too large to be log-transformed."""
    return bool(np.nanmax(values, initial=0) > _MAX_LOG_EXPRESSION and np.nanmin(values) >= 0)


def _load_inputs(context: StepContext, cohort_name: str) -> _Pam50Inputs:
    cohort = context.project.config.cohorts[cohort_name]
    assert cohort.pam50 is not None
    centroids = pam50.read_centroids(cohort.pam50.centroids)
    samples, profiles = load_primary_expression(context, cohort_name, centroids.gene_aliases)
    missing_genes = [
        aliases[0]
        for aliases, gene_values in zip(centroids.gene_aliases, profiles.T, strict=True)
        if np.isnan(gene_values).all()
    ]
    if len(missing_genes) > (1 - _MIN_GENE_FRACTION) * len(centroids.gene_aliases):
        raise InputError(
            f"{cohort.expression} lacks the genes {format_list(missing_genes)} of "
            f"{cohort.pam50.centroids.name} in its primary tumours. If it uses Ensembl ids, add an "
            "`ensembl_id` column to the centroids."
        )
    warnings = []
    if missing_genes:
        warnings.append(
            f"Subtypes were called without the missing genes {format_list(missing_genes)}."
        )
    if is_linear_scale(profiles):
        profiles = np.log2(profiles + 1)
        warnings.append("The expression was not on a log scale, so log2(x + 1) was applied.")
    return _Pam50Inputs(centroids, samples, profiles, warnings)


def _materialize_scaling(cohort_name: str, context: StepContext) -> StepOutput:
    inputs = _load_inputs(context, cohort_name)
    sample_count = len(inputs.samples)
    if sample_count < _MIN_SCALING_SAMPLE_COUNT:
        raise StudyError(
            f"cohorts.{cohort_name}.pam50: {sample_count} primary tumours are too few to fit the "
            f"gene scaling, which needs {_MIN_SCALING_SAMPLE_COUNT}. Set `scaling_from` to a large "
            "cohort that was measured in the same way."
        )
    gene_indices = np.flatnonzero(~np.isnan(inputs.profiles).all(axis=0))
    low, high = pam50.fit_scaling(inputs.profiles[:, gene_indices])
    genes = [inputs.centroids.gene_aliases[index][0] for index in gene_indices]
    table = pl.DataFrame(
        {"cohort": cohort_name, "gene": genes, "low": low, "high": high, "n_samples": sample_count}
    )
    return StepOutput({"pam50_scaling": table})


def _load_scaling(context: StepContext, scaling_key: str, centroids: pam50.Centroids) -> np.ndarray:
    """Return the (2, genes) low and high quantiles, with NaN for genes that were not fitted."""
    quantiles_by_gene = (
        context.read_table(scaling_key, "pam50_scaling")
        .select("gene", "low", "high")
        .rows_by_key("gene", unique=True)
    )
    quantiles = [
        quantiles_by_gene.get(aliases[0], (np.nan, np.nan)) for aliases in centroids.gene_aliases
    ]
    return np.array(quantiles).T


def _materialize_calls(scaling_key: str, context: StepContext) -> StepOutput:
    inputs = _load_inputs(context, context.cohort)
    centroids = inputs.centroids
    scaling = _load_scaling(context, scaling_key, centroids)
    correlations = pam50.compute_correlations(inputs.profiles, scaling, centroids.values)
    class_probabilities = pam50.compute_probabilities(correlations)
    is_first_sample = inputs.samples["patient_id"].is_first_distinct()
    # A stored profile has only the scaled genes, with missing values set to the scaling's midpoint.
    imputed_profiles = np.where(np.isnan(inputs.profiles), scaling.mean(axis=0), inputs.profiles)
    imputed_profiles = imputed_profiles[:, np.isfinite(scaling[0])]
    rows = []
    for index, id_columns in enumerate(inputs.samples.iter_rows(named=True)):
        if not np.isfinite(correlations[index]).all():
            continue
        has_probabilities = not np.isnan(class_probabilities[index]).any()
        call_columns = {
            "cohort": context.cohort,
            "is_used": is_first_sample[index],
            "call": centroids.classes[correlations[index].argmax()],
            "classes": centroids.classes,
            "correlations": correlations[index].tolist(),
            "probabilities": class_probabilities[index].tolist() if has_probabilities else None,
            "profile": imputed_profiles[index].tolist(),
        }
        rows.append(id_columns | call_columns)
    return StepOutput({"pam50_calls": rows}, warnings=inputs.warnings)
