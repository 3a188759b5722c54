"""Readers of users' files, the model file, and writers of results. The readers do not import JAX."""
