"""The steps that read a cohort's tables and list its slides."""
