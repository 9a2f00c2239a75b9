"""Figures and images for reports."""
