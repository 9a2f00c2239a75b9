-- For each site and tiling: slides set aside, and the fraction of tissue lost to pen and blur.
-- n_slides: The number of slides.
-- n_set_aside: The number of unusable slides.
-- median_tiles: The median number of tiles kept.
-- pen_share: The fraction of tissue tiles with ink.
-- blur_share: The fraction of decoded tiles that were out of focus.
SELECT
    cohort, site, tiling,
    count(*) AS n_slides,
    count(*) FILTER (status = 'set_aside') AS n_set_aside,
    median(kept) AS median_tiles,
    sum(pen) / nullif(sum(kept + pen + blur + unreadable + not_sampled), 0) AS pen_share,
    sum(blur) / nullif(sum(kept + blur), 0) AS blur_share
FROM stg_slides
LEFT JOIN slide_quality USING (cohort, slide_id)
GROUP BY cohort, site, tiling
ORDER BY cohort, site, tiling
