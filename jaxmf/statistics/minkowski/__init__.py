"""The Minkowski functionals: estimators, thresholds and Gaussian theory."""
