"""Fitting: starts, EM, exact and unrolled gradients, and the choice of a model."""
