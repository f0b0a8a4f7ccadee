"""The infrastructure of all runs: configurations, the store, executors and output files."""
