"""The steps of a study: its model, predictions, metrics and report."""
