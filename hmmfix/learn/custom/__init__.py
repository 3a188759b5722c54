"""Fitting a function from parameters of the user's own to a model."""
