"""Readers for clinical tables, slide links, annotations, targets, mutations and expression."""
