"""Declarations of the tables that association analyses produce."""

from molpath_platform.warehouse.schema import ANALYSIS, INTERVAL, PATIENT, REASON, Table

VARIANCE_INFLATION = """
    variance_inflation DOUBLE The correction for out-of-fold predictions, from 1 (none) to 2."""
EXPLORATORY = """
    is_exploratory BOOLEAN Whether the groups are clusters that were not found to be stable."""
_CONTRAST = f"""{ANALYSIS}
    group_name VARCHAR The group.
    against VARCHAR The group that it is compared with, or the rest."""
_P_AND_Q = """
    p DOUBLE The p-value.
    q DOUBLE The Benjamini-Hochberg adjusted p-value"""
_SET = """
    collection VARCHAR The GMT file's name, or markers for the built-in sets.
    gene_set VARCHAR The set's name."""
_OUTCOME = f"""{ANALYSIS}
    outcome VARCHAR The column.
    case_value VARCHAR The value that counts as a case."""

ASSOCIATION_TABLES = {
    "analysis_exclusions": Table(
        "Each missing covariate, which leaves its patient out of the models and tests that use it.",
        f"""
    section VARCHAR survival or associations.{ANALYSIS}{PATIENT}
    column_name VARCHAR The configured column or study; or counts, expression or mutations.
    cause VARCHAR missing, no_prediction, no_sample, or seen (by the model in training).
    spelling VARCHAR The text in the patient table, such as Not applicable. Null if it is blank.""",
    ),
    "differential_expression": Table(
        "Each expressed gene's difference between groups.",
        f"""{_CONTRAST}
    gene VARCHAR The gene.
    test VARCHAR edger, edger_exact or wilcoxon.
    log2_fold_change DOUBLE The log2 ratio of the group to the comparison group.
    log2_mean DOUBLE The gene's mean level, in log2 counts per million if from counts.{_P_AND_Q}.
    is_significant BOOLEAN Whether it passes both `fdr` and `fold_change`.""",
    ),
    "enrichment": Table(
        "Gene sets among the significant genes, by the hypergeometric test.",
        f"""{_CONTRAST}
    direction VARCHAR The selected genes: up, down or either.{_SET}
    overlap INTEGER Significant genes in the set.
    set_size INTEGER Tested genes in the set.
    n_selected INTEGER Significant genes in any set of the collection.
    n_universe INTEGER Tested genes in the collection.{_P_AND_Q} within the collection.""",
    ),
    "gene_set_scores": Table(
        "Each patient's ssGSEA score for each gene set.",
        f"""{ANALYSIS}
    cohort VARCHAR The cohort.
    patient_id VARCHAR The patient.{_SET}
    score DOUBLE The score, divided by the range of the collection's scores in this analysis.""",
    ),
    "group_tests": Table(
        "Clinical columns, mutation burden and gene-set scores, compared between groups.",
        f"""{_CONTRAST}
    source VARCHAR column, mutations, or the collection of gene sets.
    measure VARCHAR The column, mutation_burden, or the set.
    test VARCHAR mann_whitney for numbers; chi_square, over all groups at once, for categories.
    n_a INTEGER Patients in the group; for chi_square, in all of them.
    n_b INTEGER Patients in the comparison group.
    median_a DOUBLE The group's median.
    median_b DOUBLE The comparison group's median.
    statistic DOUBLE R's W, or chi-square.{_P_AND_Q} within the source, across subgroups.
    fisher_p DOUBLE Fisher's exact p-value, for a two-by-two table.{REASON}\
{VARIANCE_INFLATION}{EXPLORATORY}""",
    ),
    "group_summaries": Table(
        "The distribution of each measure of `group_tests` in each group.",
        f"""{ANALYSIS}
    source VARCHAR column, mutations, or the collection of gene sets.
    measure VARCHAR The column, mutation_burden, or the set.
    group_name VARCHAR The group.
    level VARCHAR The value of a categorical measure. Null for a numeric one.
    n INTEGER The group's patients with this level, or with any number.
    percentiles DOUBLE[] The 5th, 25th, 50th, 75th and 95th percentiles of a numeric measure.""",
    ),
    "biomarker_odds": Table(
        "A logistic model of each outcome on each biomarker.",
        f"""{_OUTCOME}
    biomarker INTEGER The one-based biomarker index.
    odds_ratio DOUBLE Per standard deviation. Null if infinite.{INTERVAL}{_P_AND_Q}.
    selected DOUBLE The fraction of the repeated splits that selected it.""",
    ),
    "outcome_prediction": Table(
        "How well biomarkers predict each outcome, on the 40% held out of 100 random splits.",
        f"""{_OUTCOME}
    n INTEGER The number of patients.
    cases INTEGER The number of cases.
    metric VARCHAR auc, sensitivity or specificity.
    value DOUBLE The mean over the splits.
    ci_low DOUBLE The 2.5th percentile over the splits.
    ci_high DOUBLE The 97.5th percentile over the splits.{REASON}""",
    ),
}
