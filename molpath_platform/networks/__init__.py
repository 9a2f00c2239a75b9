"""Tile encoders and classifiers, their training loop, and device selection."""
