-- Slide ids are unique within each cohort.
SELECT cohort, slide_id FROM stg_slides GROUP BY ALL HAVING count(*) > 1
