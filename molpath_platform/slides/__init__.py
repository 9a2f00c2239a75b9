"""Slide discovery, reading, tissue detection, tiling, quality control and stain normalisation."""
