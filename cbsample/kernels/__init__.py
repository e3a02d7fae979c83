"""The NumPyro kernels, and the plumbing that they share."""
