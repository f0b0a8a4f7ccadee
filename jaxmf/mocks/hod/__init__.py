"""HOD models, and designs of their parameters."""
