"""Dagster assets, sensor and schedules. Only this package imports Dagster."""
