-- Patients with at least 25% of tiles predicted as a second class, by descending second_share.
-- n_tiles: The number of tiles, excluding those with zero attention.
-- first_class: The most frequent predicted class.
-- first_share: The fraction of tiles predicted as first_class.
-- second_class: The second most frequent predicted class.
-- second_share: The fraction of tiles predicted as second_class.
WITH counts AS (
    SELECT study, target, model_version, cohort, patient_id, predicted, n_tiles AS n
    FROM tile_calls
    WHERE variant IS NULL
), ranked AS (
    SELECT
        study, target, model_version, cohort, patient_id, sum(n)::INTEGER AS n_tiles,
        list(predicted ORDER BY n DESC, predicted) AS classes, list(n ORDER BY n DESC) AS sizes
    FROM counts
    GROUP BY ALL
)
SELECT
    study, target, cohort, patient_id, n_tiles,
    classes[1] AS first_class, sizes[1] / n_tiles AS first_share,
    classes[2] AS second_class, sizes[2] / n_tiles AS second_share, model_version
FROM ranked
WHERE second_share >= 0.25
ORDER BY study, target, cohort, second_share DESC, patient_id
