-- Each study's overall patient-level metrics and baseline metrics, with folds pooled.
-- source: slides, covariates, combined, or the baseline: site, colour or clinical.
SELECT study, target, model_version, cohort, split, 'slides' AS source, metric, value, ci_low, ci_high, n, p, q
FROM metrics
WHERE level = 'patient' AND fold IS NULL AND class IS NULL AND variant IS NULL
UNION ALL
SELECT study, target, model_version, cohort, split, baseline, metric, value, ci_low, ci_high, n, p, q
FROM baselines
WHERE fold IS NULL AND class IS NULL AND variant IS NULL
UNION ALL
SELECT
    study, target, model_version, cohort, split, if(variant = 'clinical', 'covariates', variant),
    metric, value, ci_low, ci_high, n, p, q
FROM metrics
WHERE fold IS NULL AND class IS NULL AND variant IN ('clinical', 'combined')
    AND study IN (SELECT study FROM added_value)
ORDER BY ALL
