-- Each patient's predicted classes, site and usable slide count.
-- n_slides: The number of usable slides of the patient.
SELECT
    study, target, cohort, patient_id, site, n_slides, split, label, predicted, confidence,
    prediction_set, unsure, unfamiliar, is_correct
FROM stg_calls
JOIN (
    SELECT cohort, patient_id, min(site) AS site, count(*) FILTER (status = 'ok') AS n_slides
    FROM stg_slides
    GROUP BY cohort, patient_id
) USING (cohort, patient_id)
ORDER BY study, target, cohort, patient_id
