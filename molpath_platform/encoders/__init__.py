"""Tile encoders: presets, weights, plugins and inference."""
