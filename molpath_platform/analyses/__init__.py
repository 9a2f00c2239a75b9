"""Survival analyses, group tests and gene annotation, on plain tables."""
