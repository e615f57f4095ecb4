"""The search space and its cells, on torch alone."""
