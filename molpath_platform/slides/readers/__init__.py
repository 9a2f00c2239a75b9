"""A reader for each family of slide formats. Each returns the `SlideContents` of a file."""
