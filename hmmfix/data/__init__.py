"""The one reader of observations: their layouts, labels, gaps, covariates and lags."""
