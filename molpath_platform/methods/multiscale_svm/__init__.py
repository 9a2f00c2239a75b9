"""The `multiscale_svm` method: an SVM on the embeddings of concentric tiles."""
