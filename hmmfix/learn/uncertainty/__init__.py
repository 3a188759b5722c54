"""How well the data determines a fit: standard errors, flat directions and separation."""
