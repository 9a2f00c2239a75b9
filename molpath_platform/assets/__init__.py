"""Step factories: what each asset reads and computes."""
