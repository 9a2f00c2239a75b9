-- Patients whose predicted class differs from their molecular label, by descending confidence.
-- image_call: The class predicted from the slides.
-- molecular_call: The patient's label: for a gene or PAM50, the molecular result.
-- label_score: The predicted probability of the label.
-- label_ruled_out: Whether the label lies outside the prediction set.
-- expression_call: The PAM50 call from expression, where the cohort has one.
SELECT
    study, target, cohort, patient_id, split, predicted AS image_call, label AS molecular_call,
    confidence, score AS label_score, NOT list_contains(prediction_set, label) AS label_ruled_out,
    unfamiliar, expression_call, model_version
FROM stg_calls
JOIN (
    SELECT study, target, cohort, patient_id, class AS label, score
    FROM patient_scores
    WHERE variant IS NULL
) USING (study, target, cohort, patient_id, label)
LEFT JOIN (
    SELECT cohort, patient_id, call AS expression_call FROM pam50_calls WHERE is_used
) USING (cohort, patient_id)
WHERE NOT is_correct
ORDER BY study, target, cohort, confidence DESC, patient_id
