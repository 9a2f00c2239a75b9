-- Each slide with its patient's site.
-- site: The slide's site, or the patient's if that is null or does not come from the slide table.
SELECT
    cohort,
    slide_id,
    patient_id,
    CASE
        WHEN bool_and(lower(slides.site) != lower(patients.site)) OVER same_patient
        THEN patients.site
        ELSE coalesce(slides.site, patients.site)
    END AS site,
    status,
    reason,
    mpp
FROM slides
-- `patients` also has the user's columns, whose names may equal those of `slides`.
LEFT JOIN (SELECT cohort, patient_id, site FROM patients) AS patients USING (cohort, patient_id)
WINDOW same_patient AS (PARTITION BY cohort, patient_id)
ORDER BY cohort, slide_id
