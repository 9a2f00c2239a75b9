"""The `morphometric_subtypes` method: unsupervised subtypes from nuclear morphometry."""
