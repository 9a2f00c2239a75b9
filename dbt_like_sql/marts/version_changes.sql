-- Each patient's predictions from the current and the previous model version.
-- previous_version: The latest other version of the study's model.
-- change: new (not scored before), call (another class), or score (the same class).
-- previous_predicted: The class that the previous version predicted.
-- previous_confidence: The previous version's confidence.
-- previous_risk: The previous version's log relative hazard.
-- previous_value: The previous version's predicted value.
WITH previous AS (
    SELECT study, arg_max(model_version, trained_at) AS previous_version
    FROM models_history
    WHERE NOT is_current AND replaced_at IS NULL
    GROUP BY study
), results AS (
    SELECT * FROM patient_predictions_history WHERE variant IS NULL AND replaced_at IS NULL
)
SELECT
    now.study, now.target, now.cohort, now.patient_id, previous_version, now.model_version,
    CASE
        WHEN was.study IS NULL THEN 'new'
        WHEN was.predicted != now.predicted THEN 'call'
        ELSE 'score'
    END AS change,
    now.label, was.predicted AS previous_predicted, now.predicted,
    was.confidence AS previous_confidence, now.confidence,
    was.risk AS previous_risk, now.risk, was.value AS previous_value, now.value
FROM results AS now
JOIN previous USING (study)
LEFT JOIN results AS was
    ON was.model_version = previous_version AND was.study = now.study
    AND was.target IS NOT DISTINCT FROM now.target
    AND was.cohort = now.cohort AND was.patient_id = now.patient_id
WHERE now.is_current
ORDER BY now.study, now.target, change, now.cohort, now.patient_id
