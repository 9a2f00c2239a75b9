"""The `response_cascade` method: a tile CNN, then an SVM and a forest on nuclear features."""
