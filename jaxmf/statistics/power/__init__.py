"""Power-spectrum multipoles, their covariance and their window."""
