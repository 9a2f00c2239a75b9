"""Declarations of the tables of comparisons with gene expression."""

from molpath_platform.warehouse.association_tables import VARIANCE_INFLATION
from molpath_platform.warehouse.schema import (
    COHORT,
    MODEL_COLUMNS,
    P_VALUE,
    PATIENT,
    REASON,
    SPLIT,
    Table,
)

EXPRESSION_TABLES: dict[str, Table] = {
    "expression_tests": Table(
        "Tests of image-based predictions against gene expression.",
        f"""{MODEL_COLUMNS}{COHORT}
    comparison VARCHAR heterogeneity, agreement (of image and label) or probability (in a class).
    gene VARCHAR The gene whose levels are compared.
    group_a VARCHAR The first group.
    group_b VARCHAR The second group.
    n_a INTEGER The number of patients in group_a.
    n_b INTEGER The number of patients in group_b.
    median_a DOUBLE The median of group_a.
    median_b DOUBLE The median of group_b.
    test VARCHAR mann_whitney or signed_rank.
    statistic DOUBLE R's W or V.{P_VALUE}
    q DOUBLE The Benjamini-Hochberg adjusted p-value, within the cohort.{REASON}
    n_seen INTEGER Patients left out because the model was trained on them.{VARIANCE_INFLATION}
    percentiles_a DOUBLE[] The 5th, 25th, 50th, 75th and 95th percentiles of group_a.
    percentiles_b DOUBLE[] The same percentiles of group_b.""",
    ),
    "label_confidence": Table(
        "Agreement of each label with expression, by centroids from the fold's training set.",
        f"""{MODEL_COLUMNS}{PATIENT}{SPLIT}
    label VARCHAR The label.
    predicted VARCHAR The class predicted from the slides.
    ratio DOUBLE Distance to the label's centroid divided by distance to the nearest centroid.
    is_low_confidence BOOLEAN Whether the ratio passes `low_confidence_ratio`.""",
    ),
}
