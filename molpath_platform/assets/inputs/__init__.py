"""The steps that produce a method's input: embeddings, pixels or nuclei."""
