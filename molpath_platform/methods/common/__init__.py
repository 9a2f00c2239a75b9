"""Models and training code that several methods share."""
