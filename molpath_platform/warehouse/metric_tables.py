"""Declarations of the tables of metrics and comparisons."""

from molpath_platform.warehouse.schema import INTERVAL, MODEL_COLUMNS, P_VALUE, REASON, SPLIT, Table

_EVALUATION_SET = f"""{MODEL_COLUMNS}
    cohort VARCHAR The cohort scored. Null for several training cohorts together.{SPLIT}"""
_METRIC = f"""{_EVALUATION_SET}
    fold INTEGER The fold, in repeat 0. Null for the result over all folds and repeats.
    level VARCHAR tile, slide or patient.
    metric VARCHAR The metric name, such as accuracy, auc, c_index or auc_within_site.
    class VARCHAR The class. Null for the overall metric, which is the mean over classes.
    value DOUBLE The metric's value.{INTERVAL}
    delong_low DOUBLE The lower bound of DeLong's 95% interval of an AUC. Out of fold, ci_low.
    delong_high DOUBLE The upper bound of DeLong's interval. Out of fold, ci_high.
    n INTEGER The number of scored tiles, slides or patients.
    p DOUBLE For an AUC, a C-index or Pearson's r, the two-sided p-value against chance.
    q DOUBLE The Benjamini-Hochberg adjusted p-value, across the study's targets."""

METRIC_TABLES: dict[str, Table] = {
    "metrics": Table("Each study's evaluation metrics.", _METRIC, has_history=True),
    "baselines": Table(
        "The same metrics from site, colour or clinical columns alone, on the same folds. An AUC, "
        "a C-index or a correlation below chance is raised to chance.",
        f"""{_METRIC}
    baseline VARCHAR site, colour or clinical.""",
    ),
    "added_value": Table(
        "What the slides add to a study's `covariates`, on the same patients and folds.",
        f"""{_EVALUATION_SET}
    metric VARCHAR auc (the mean over classes), c_index or r2.
    n INTEGER The number of labelled patients.
    clinical DOUBLE The metric of the model of the covariates alone.
    image DOUBLE The metric of the study's main model.
    combined DOUBLE The metric of the model of both.
    difference DOUBLE combined less clinical.{INTERVAL}
    p DOUBLE The two-sided p-value. It is below 0.05 exactly when the interval excludes 0.
    q DOUBLE The Benjamini-Hochberg adjusted p-value, across the study's targets.
    is_cross_fitted BOOLEAN Whether clinical and combined were fitted in this cohort.{REASON}""",
    ),
    "subgroup_metrics": Table(
        "Patient-level metrics in each level of a study's `subgroups`.",
        f"""{_EVALUATION_SET}
    subgroup VARCHAR The column, as the study names it.
    level VARCHAR The column's value, a bin such as `50 to <65`, or `(missing)`.
    level_index INTEGER The level's position in its natural order, from 0.
    n INTEGER The number of labelled patients in the level.
    metric VARCHAR The metric name, such as auc, accuracy, sensitivity, c_index or pearson_r.
    class VARCHAR The positive class of sensitivity and specificity. Otherwise null.
    value DOUBLE The metric's value.{INTERVAL}
    p_heterogeneity DOUBLE The p-value of equal values in the tested levels. The same in each level.
    q_heterogeneity DOUBLE That p-value, adjusted across the study's subgroups and targets.
    is_tested BOOLEAN Whether the level is in the test of heterogeneity.
    reason VARCHAR Why the level has no value, or is not tested.""",
    ),
    "confusion": Table(
        "Confusion matrices.",
        f"""{MODEL_COLUMNS}
    cohort VARCHAR The cohort. Null for several training cohorts together.{SPLIT}
    level VARCHAR tile, slide or patient.
    label VARCHAR The true class.
    predicted VARCHAR The predicted class.
    n INTEGER The number of tiles, slides or patients.""",
    ),
    "comparisons": Table(
        "Tests between any two ROC curves for one target and class, listed in both orders.",
        f"""
    target VARCHAR The column or gene.
    class VARCHAR The class, against the rest. Null for the macro AUC of three or more classes.
    study_a VARCHAR The first study.
    variant_a VARCHAR The study's variant. Null for the main result.
    cohort_a VARCHAR The study's cohort.
    study_b VARCHAR The second study.
    variant_b VARCHAR The study's variant.
    cohort_b VARCHAR The study's cohort.
    paired BOOLEAN True where patients are shared. Only those are then compared.
    n_a INTEGER The number of patients in the first curve.
    n_b INTEGER The number of patients in the second curve.
    auc_a DOUBLE The first AUC.
    auc_b DOUBLE The second AUC.
    test VARCHAR delong or venkatraman.
    statistic DOUBLE The test's statistic.{P_VALUE}
    q DOUBLE The Benjamini-Hochberg adjusted p-value, within this target and test.{REASON}""",
    ),
}
