-- Patient-level metrics of the model and the baselines, per study, target and cohort.
-- n_patients: The number of scored patients with a label.
-- auc: The macro AUC from slides.
-- auc_low: The lower bound of the AUC's 95% interval.
-- auc_high: The upper bound of the AUC's 95% interval.
-- accuracy: The fraction of correctly classified patients.
-- site_auc: The AUC from the site alone.
-- clinical_auc: The AUC from the study's `covariates` alone, or else from its `baseline` columns.
-- c_index: The concordance from slides, for a time-to-event target.
-- site_c_index: The concordance from the site alone.
-- clinical_c_index: The concordance from the same columns.
-- r2: The fraction of a numeric target's variance that slides explain.
-- colour_auc: The AUC from the mean and SD of the slides' colour alone.
-- colour_c_index: The concordance from colour alone.
-- auc_within_site: The AUC from slides, between patients of the same site.
-- c_index_within_site: The concordance from slides, between patients of the same site.
-- p: The p-value against chance of the AUC, the concordance or the correlation.
-- q: That p-value, adjusted across the study's targets.
-- combined_auc: The AUC from slides and `covariates` together.
-- combined_c_index: The concordance from slides and `covariates` together.
SELECT
    study, target, cohort, split,
    max(n) FILTER (source = 'slides') AS n_patients,
    max(value) FILTER (source = 'slides' AND metric = 'auc') AS auc,
    max(ci_low) FILTER (source = 'slides' AND metric = 'auc') AS auc_low,
    max(ci_high) FILTER (source = 'slides' AND metric = 'auc') AS auc_high,
    max(value) FILTER (source = 'slides' AND metric = 'accuracy') AS accuracy,
    max(value) FILTER (source = 'site' AND metric = 'auc') AS site_auc,
    coalesce(
        max(value) FILTER (source = 'covariates' AND metric = 'auc'),
        max(value) FILTER (source = 'clinical' AND metric = 'auc')
    ) AS clinical_auc,
    max(value) FILTER (source = 'slides' AND metric = 'c_index') AS c_index,
    max(value) FILTER (source = 'site' AND metric = 'c_index') AS site_c_index,
    coalesce(
        max(value) FILTER (source = 'covariates' AND metric = 'c_index'),
        max(value) FILTER (source = 'clinical' AND metric = 'c_index')
    ) AS clinical_c_index,
    max(value) FILTER (source = 'slides' AND metric = 'r2') AS r2,
    model_version,
    max(value) FILTER (source = 'colour' AND metric = 'auc') AS colour_auc,
    max(value) FILTER (source = 'colour' AND metric = 'c_index') AS colour_c_index,
    max(value) FILTER (source = 'slides' AND metric = 'auc_within_site') AS auc_within_site,
    max(value) FILTER (source = 'slides' AND metric = 'c_index_within_site') AS c_index_within_site,
    max(p) FILTER (source = 'slides' AND metric IN ('auc', 'c_index', 'pearson_r')) AS p,
    max(q) FILTER (source = 'slides' AND metric IN ('auc', 'c_index', 'pearson_r')) AS q,
    max(value) FILTER (source = 'combined' AND metric = 'auc') AS combined_auc,
    max(value) FILTER (source = 'combined' AND metric = 'c_index') AS combined_c_index
FROM stg_patient_metrics
GROUP BY study, target, cohort, split, model_version
ORDER BY target, cohort, split, auc DESC, c_index DESC, r2 DESC, study
