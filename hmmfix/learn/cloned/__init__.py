"""Fitting cloned models, which are too large for the vectors of parameters that other fits search among."""
