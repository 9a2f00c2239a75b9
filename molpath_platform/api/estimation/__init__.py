"""Estimate the tiles, time and disk space of a run, by timing its real steps on a sample."""
