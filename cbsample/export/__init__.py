"""A run as ArviZ data."""
