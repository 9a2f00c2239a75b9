-- A study has one prediction per patient and target.
SELECT study, target, cohort, patient_id FROM stg_calls GROUP BY ALL HAVING count(*) > 1
