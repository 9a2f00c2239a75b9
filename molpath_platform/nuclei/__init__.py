"""Nucleus segmentation and measurement."""
