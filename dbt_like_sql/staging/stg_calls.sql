-- Each study's main class prediction for each patient, and whether it is correct.
-- unsure: Whether the prediction set contains more than one class.
-- is_correct: Whether the predicted class equals the label. Null without a label.
SELECT
    study, target, model_version, cohort, patient_id, split, label, predicted, confidence,
    prediction_set, len(prediction_set) > 1 AS unsure, unfamiliar, predicted = label AS is_correct
FROM patient_predictions
WHERE predicted IS NOT NULL AND variant IS NULL
ORDER BY study, target, cohort, patient_id
