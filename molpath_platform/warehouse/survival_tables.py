"""Declarations of the tables of survival analyses."""

from molpath_platform.warehouse.association_tables import EXPLORATORY, VARIANCE_INFLATION
from molpath_platform.warehouse.schema import ANALYSIS, INTERVAL, P_VALUE, PATIENT, REASON, Table

_GROUP = f"""{ANALYSIS}
    group_name VARCHAR The value of `by`, or high or low."""
_STRATA = """
    strata VARCHAR[] The columns within whose levels patients are compared, or null."""

SURVIVAL_TABLES: dict[str, Table] = {
    "survival_patients": Table(
        "The patients that each survival analysis includes or excludes.",
        f"""{_GROUP}{PATIENT}
    time DOUBLE The time to the event or to censoring.
    event BOOLEAN Whether the event happened.
    left_out VARCHAR The exclusion reason. Null for an included patient.""",
    ),
    "survival_groups": Table(
        "The groups of each survival analysis.",
        f"""{_GROUP}
    n INTEGER The number of patients.
    events INTEGER The number of events.
    median DOUBLE The median survival. Null if it is not reached.{INTERVAL}
    time_unit VARCHAR The unit of time, where it is known.""",
    ),
    "survival_curves": Table(
        "Kaplan-Meier curves.",
        f"""{_GROUP}
    time DOUBLE The time.
    at_risk INTEGER Patients at risk immediately before this time.
    events INTEGER Events at this time.
    censored INTEGER Patients censored at this time.
    survival DOUBLE The estimated survival probability.{INTERVAL}""",
    ),
    "logrank_tests": Table(
        "The log-rank test between each analysis's groups.",
        f"""{ANALYSIS}
    chi2 DOUBLE The statistic.
    df INTEGER Its degrees of freedom.
    p DOUBLE The p-value, corrected for the search if the cut-point is optimal.
    cutpoint DOUBLE For a numeric `by`, the high group is above this value.{REASON}
    q DOUBLE The Benjamini-Hochberg adjusted p-value, among the subgroups or the biomarkers.
    site_stratified_p DOUBLE The p-value within sites. Null if site is `by`, a stratum or constant.\
{_STRATA}{VARIANCE_INFLATION}{EXPLORATORY}""",
    ),
    "cox_terms": Table(
        "Hazard ratios.",
        f"""{ANALYSIS}
    model VARCHAR univariate, adjusted, stepwise, site_stratified or adjusted_site_stratified.
    term VARCHAR A numeric column's name, or name=level.
    covariate VARCHAR The column or study.
    reference VARCHAR The level that this one is compared with.
    hazard_ratio DOUBLE Per unit, or against the reference.{INTERVAL}{P_VALUE}
    q DOUBLE The Benjamini-Hochberg adjusted p-value, within the model or across subgroups.
    ph_p DOUBLE The p-value of the test that the covariate's hazards are proportional.
    n INTEGER Patients with every covariate.
    events INTEGER The number of events among those patients.
    c_index DOUBLE The model's concordance on the patients it was fitted to.{REASON}
    lr_p DOUBLE The p-value of the likelihood-ratio test of the covariate, with all its levels.\
{_STRATA}{VARIANCE_INFLATION}""",
    ),
    "biomarker_survival": Table(
        "A Cox model of each morphometric biomarker.",
        f"""{ANALYSIS}
    biomarker INTEGER The one-based biomarker index.
    variation_rank INTEGER The rank by variation between these patients. 1 is the highest.
    hazard_ratio DOUBLE Per standard deviation. Null if it cannot be estimated.{INTERVAL}{P_VALUE}
    q DOUBLE The Benjamini-Hochberg adjusted p-value, among the biomarkers.""",
    ),
    "time_roc_curves": Table(
        "The time-dependent ROC curve of each model in `time_auc`, without optimism correction.",
        f"""{ANALYSIS}
    horizon_years DOUBLE The horizon.
    model VARCHAR by, clinical or combined.
    sensitivities DOUBLE[] The sensitivity at the false positive rates 0, 0.005, ..., 1.""",
    ),
    "time_auc": Table(
        "Time-dependent AUC at each horizon.",
        f"""{ANALYSIS}
    horizon_years DOUBLE The horizon.
    model VARCHAR by (alone), clinical (`adjust` alone), combined, or gain (combined - clinical).
    auc DOUBLE The AUC, or the gain in it.{INTERVAL}
    cases INTEGER Events before the horizon.
    at_risk INTEGER Patients with follow-up beyond the horizon.{REASON}
    p DOUBLE For the gain, the p-value of the likelihood-ratio test of adding `by`.
    q DOUBLE The Benjamini-Hochberg adjusted p-value, among the subgroups.""",
    ),
}
