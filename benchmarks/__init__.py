"""Benchmarks of MolPath against peer libraries. Run `python -m benchmarks --help`."""
