"""Schema, loading and validation of `molpath.yaml` and of exported model manifests."""
