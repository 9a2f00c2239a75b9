"""Declarations of the tables of slides, patients and molecular data."""

from molpath_platform.warehouse import unused_inputs
from molpath_platform.warehouse.schema import COHORT, PATIENT, REASON_CODE, SLIDE_ID, STUDY, Table

_SLIDES = f"""{COHORT}{SLIDE_ID}
    patient_id VARCHAR The slide's patient.
    status VARCHAR ok or set_aside.
    reason VARCHAR Why the slide was set aside, and the fix.{REASON_CODE}
    mpp DOUBLE Microns per level-0 pixel.
    mpp_source VARCHAR slide_table, file or cohort.
    site VARCHAR The site from the slide table.
    preparation VARCHAR ffpe or frozen, where known.
    tissue VARCHAR primary, normal, metastasis, recurrence or other, where known.
    format VARCHAR The file's format.
    width_px INTEGER The width at level 0.
    height_px INTEGER The height at level 0.
    objective_power DOUBLE The objective magnification from the file's metadata.
    decoding VARCHAR What the reader chose or corrected, such as the focal plane or colour space.
    path VARCHAR The file path, relative to the cohort's directory.
    fingerprint VARCHAR A hash of the file's content.
    feature_path VARCHAR The linked feature file, if the cohort has `slides` and `features`.
    feature_fingerprint VARCHAR A hash of the linked feature file's content.
    image_reason VARCHAR Why the slide's pixels cannot be used, although it has a feature file.
    annotation_path VARCHAR The slide's file in the cohort's `annotations`.
    nucleus_labels_path VARCHAR The slide's file in the cohort's `nucleus_labels`."""
_MATRIX = f"""{PATIENT}
    sample_id VARCHAR The sample id in the source file.
    tissue VARCHAR The tissue type, from a TCGA barcode or a GDC sample sheet.
    gene VARCHAR The upper-case symbol, or the Ensembl id without its version.
    value DOUBLE The value in the source file. Counts in log2(count + 1) are inverted."""


COHORT_TABLES: dict[str, Table] = {
    "slide_files": Table("Each slide's header metadata and status before tiling.", _SLIDES),
    "slides": Table(
        "Each slide or feature file, and whether it could be used.",
        _SLIDES,
        query="""
            WITH by_tiling AS (
                SELECT
                    cohort,
                    slide_id,
                    min(reason) AS failure,
                    arg_min(coalesce(reason_code, 'other'), reason) AS code
                FROM (
                    SELECT cohort, tiling, slide_id, reason, reason_code FROM slide_quality
                    UNION ALL
                    SELECT cohort, tiling, slide_id, reason, reason_code FROM normalized_tiles
                    UNION ALL
                    SELECT cohort, tiling, slide_id, reason, reason_code FROM embeddings
                    UNION ALL
                    SELECT cohort, tiling, slide_id, reason, reason_code FROM tile_stores
                    UNION ALL
                    SELECT cohort, tiling, slide_id, reason, reason_code FROM slide_nuclei
                )
                GROUP BY cohort, tiling, slide_id
            ), failures AS (
                SELECT cohort, slide_id, min(failure) AS failure, arg_min(code, failure) AS code
                FROM by_tiling
                GROUP BY cohort, slide_id
                HAVING count(failure) = count(*)
            )
            SELECT slide_files.* REPLACE (
                if(failure IS NULL, status, 'set_aside') AS status,
                coalesce(reason, failure) AS reason,
                CASE
                    WHEN reason IS NOT NULL THEN coalesce(reason_code, 'other')
                    WHEN failure IS NOT NULL THEN code
                END AS reason_code
            )
            FROM slide_files LEFT JOIN failures USING (cohort, slide_id)
            ORDER BY cohort, slide_id
        """,
    ),
    "patients": Table(
        "Each patient, with every column of the cohort's patient tables.",
        f"""{PATIENT}
    site VARCHAR The hospital: from `site_column`, the TCGA barcode or a `site` column.""",
        is_open=True,
    ),
    "clinical_columns": Table(
        "The columns of each cohort's patient tables.",
        f"""{COHORT}
    column_name VARCHAR The column, after `rename`.
    kind VARCHAR number or text.
    n_values INTEGER The number of patients with a non-null value.
    n_distinct INTEGER The number of distinct values.
    n_conflicts INTEGER The number of patients with conflicting rows. Their value is null.""",
    ),
    unused_inputs.TABLE_NAME: unused_inputs.TABLE,
    "mutations": Table(
        "Genes with a non-silent somatic variant. A patient with no row was not sequenced.",
        f"""{PATIENT}
    gene VARCHAR The gene's symbol. Null for a sequenced patient with no such variant.
    n_variants INTEGER The number of non-silent variants in the gene.""",
    ),
    "expression": Table("Normalised expression, a row per sample and gene.", _MATRIX),
    "counts": Table("Raw read counts, a row per sample and gene.", _MATRIX),
    "gene_sets": Table(
        "The members of each gene set.",
        """
    collection VARCHAR The GMT file's name.
    gene_set VARCHAR The set's name.
    gene VARCHAR A gene in the set.""",
    ),
    "labels": Table(
        "The label and split attributes of each patient in each study.",
        f"""{STUDY}{PATIENT}
    target VARCHAR The column or gene.
    label VARCHAR The class, or the number as text. Null for an unlabelled patient.
    time DOUBLE The time to the event or to censoring, in days if the unit is known.
    event BOOLEAN Whether the event happened.
    unlabelled VARCHAR Why the patient has no label.
    site VARCHAR The patient's site.
    subtype VARCHAR The patient's value in the column that the method's `subtype` option names.
    given_fold VARCHAR The patient's value in the `folds` column.
    held_out BOOLEAN Whether the patient meets `held_out`.
    baseline VARCHAR The study's `baseline` columns, as JSON.""",
    ),
    "study_slides": Table(
        "The slides that each study includes or excludes.",
        f"""{STUDY}{PATIENT}{SLIDE_ID}
    preparation VARCHAR ffpe or frozen, where known.
    fingerprint VARCHAR A hash of the file's content.
    left_out VARCHAR The exclusion reason. Null for an included slide.""",
    ),
    "pam50_scaling": Table(
        "The range of each subtyping gene over a cohort's primary tumours.",
        f"""{COHORT}
    gene VARCHAR The gene's current symbol.
    low DOUBLE Its 2.5% quantile.
    high DOUBLE Its 97.5% quantile.
    n_samples INTEGER The number of samples used for the quantiles.""",
    ),
    "pam50_calls": Table(
        "Nearest-centroid subtype calls from each primary tumour's expression.",
        f"""{PATIENT}
    sample_id VARCHAR The sample.
    is_used BOOLEAN Whether this is the patient's first sample, used for `patients.pam50_call`.
    call VARCHAR The subtype with the highest correlation.
    classes VARCHAR[] The subtypes, in the order of the next two columns.
    correlations DOUBLE[] Spearman's correlation with each centroid.
    probabilities DOUBLE[] Positive correlations divided by their sum. Null if none is positive.
    profile DOUBLE[] The log expression of the genes in `pam50_scaling`.""",
    ),
}
