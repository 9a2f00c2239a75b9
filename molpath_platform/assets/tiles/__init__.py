"""The steps that cut, normalise and gate tiles."""
