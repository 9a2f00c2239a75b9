"""Build the `genes` step of a study whose target is `top_mutated`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from molpath_platform.assets.cohorts.clinical import get_patient_parents
from molpath_platform.assets.cohorts.labels import (
    GENES_FACET,
    format_genes_key,
)
from molpath_platform.assets.cohorts.study_slides import load_training_subset
from molpath_platform.assets.studies.model_training import load_model_version
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.config.studies import TopMutated
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput
from molpath_platform.errors import ConfigError, MolPathError, StudyError, format_list
from molpath_platform.files import compute_digest
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import describe_unused_keys


def build_gene_steps(project: Project, study_name: str) -> Iterator[Step]:
    """Yield the step that selects the genes of the study `study_name`, if it is a screen."""
    study = project.config.studies[study_name]
    if not isinstance(study.target, TopMutated):
        return
    asset = Asset(
        format_genes_key(study_name),
        "The genes that are mutated in the most training patients.",
        f"studies/{study_name}",
        ("screen_genes",),
    )
    settings = study.model_dump(include={"target", "train", "where", "slides", "held_out", "model"})
    parents: dict[str, tuple[str, ...]] = {}
    for cohort_name in () if study.model else study.train:
        parents |= get_patient_parents(project, cohort_name)
    materialize = partial(_materialize_genes, study_name, study.target)
    yield Step(asset, None, materialize, parents, settings, is_quick=True)


def _materialize_genes(study_name: str, screen: TopMutated, context: StepContext) -> StepOutput:
    try:
        return _select_genes(context, study_name, screen)
    except MolPathError as error:
        # The `labels` step reports it, so that it does not block the cohorts' other studies.
        data = {"problem": str(error), "exit_status": error.exit_status}
        return StepOutput({"screen_genes": []}, data, {GENES_FACET: compute_digest(data)})


def _select_genes(context: StepContext, study_name: str, screen: TopMutated) -> StepOutput:
    study = context.project.config.studies[study_name]
    if study.model:
        model = load_model_version(context, study_name, study.model, "model")
        genes = dict.fromkeys(target.name for target in model.targets)
        return _build_output(study_name, [{"target": gene} for gene in genes])
    mutant_counts, sequenced_count = _count_mutant_patients(context, study_name)
    excluded_genes = {gene.upper() for gene in screen.exclude}
    genes_by_count = sorted(
        mutant_counts.keys() - excluded_genes, key=lambda gene: (-mutant_counts[gene], gene)
    )
    if not genes_by_count:
        raise StudyError(
            f"`top_mutated` found no mutated gene in the "
            f"{sequenced_count:,} training patients of {format_list(study.train)} with mutation "
            "data. Check that `mutations` has the ids of the patients with slides."
        )
    rows: list[Row] = [
        {"target": gene, "n_mutant": mutant_counts[gene], "n_sequenced": sequenced_count}
        for gene in genes_by_count[: screen.top_mutated]
    ]
    warnings = []
    if len(rows) < screen.top_mutated:
        warnings.append(
            f"`top_mutated` is {screen.top_mutated}, but {len(rows)} genes are mutated."
        )
    unused = describe_unused_keys(
        (
            f"studies.{study_name}.target.exclude.{gene}"
            for gene in screen.exclude
            if gene.upper() not in mutant_counts
        ),
        "No training patient has a variant in this gene.",
    )
    return replace(_build_output(study_name, rows), warnings=warnings, unused=[unused])


def _build_output(study_name: str, rows: list[Row]) -> StepOutput:
    genes = [row["target"] for row in rows]
    ranked_rows = [row | {"study": study_name, "rank": rank} for rank, row in enumerate(rows, 1)]
    return StepOutput(
        {"screen_genes": ranked_rows}, {"genes": genes}, {GENES_FACET: compute_digest(genes)}
    )


def _count_mutant_patients(context: StepContext, study_name: str) -> tuple[Counter[str], int]:
    """Return the number of training patients with a variant in each gene, and of sequenced ones."""
    genes_by_patient: defaultdict[str, set[str | None]] = defaultdict(set)
    for cohort_name in context.project.config.studies[study_name].train:
        patients = load_training_subset(context, study_name, cohort_name)
        if patients.mutations is None:
            raise ConfigError(
                f"`top_mutated` needs `mutations` in each training "
                f"cohort, but cohort {cohort_name} has none."
            )
        variants = patients.mutations.join(patients.frame, on="patient_id", how="semi")
        for patient_id, genes in variants.group_by("patient_id").agg("gene").iter_rows():
            genes_by_patient[normalize_key(patient_id)].update(genes)
    counts = Counter(gene for genes in genes_by_patient.values() for gene in genes if gene)
    return counts, len(genes_by_patient)
