"""The queries whose results `molpath demo` prints."""

_QUERY_BY_TITLE = {
    "Predictions from slides, by patient": """
        SELECT study, target, cohort, split, n_patients, auc, auc_low, auc_high, accuracy,
               site_auc, clinical_auc
        FROM leaderboard ORDER BY study, target, split DESC""",
    "Survival by prediction": """
        SELECT analysis, group_name, n, events, median AS median_months, p AS logrank_p
        FROM survival_groups JOIN logrank_tests USING (analysis)
        WHERE analysis NOT LIKE '%]' ORDER BY ALL""",
    "Cox model, adjusted": """
        SELECT analysis, term, hazard_ratio, ci_low, ci_high, p FROM cox_terms
        WHERE model = 'adjusted' AND analysis NOT LIKE '%]'""",
}
_ALL_METHODS_QUERY_BY_TITLE = {
    "Morphometric subtypes against the planted ones": """
        SELECT study, cohort, planted, transferred, group_name AS refined, count(*) AS n
        FROM refined_subtypes
        JOIN (SELECT cohort, patient_id, planted FROM patients) USING (cohort, patient_id)
        GROUP BY ALL ORDER BY ALL""",
    "Genes that differ between the human subtypes": """
        SELECT coalesce(nullif(regexp_extract(gene, '^PLANTED|^SIM'), ''), 'markers') AS genes,
               count(*) AS n, count(*) FILTER (is_significant) AS n_significant
        FROM differential_expression WHERE analysis = 'human_biology' GROUP BY ALL ORDER BY ALL""",
    "Which stage of the cascade decided": """
        SELECT shows_in AS grade_shows_in, stage, count(*) AS n, avg(is_correct::INT) AS accuracy
        FROM cascade_routes JOIN stg_calls USING (study, cohort, patient_id)
        JOIN (SELECT cohort, patient_id, shows_in FROM patients) USING (cohort, patient_id)
        GROUP BY ALL ORDER BY ALL""",
}


def get_demo_queries(*, all_methods: bool) -> dict[str, str]:
    """Return the queries by title, for the demo of one method or of `all_methods`."""
    return _QUERY_BY_TITLE | (_ALL_METHODS_QUERY_BY_TITLE if all_methods else {})
