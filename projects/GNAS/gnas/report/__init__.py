"""A run's page, and comparisons between runs."""
