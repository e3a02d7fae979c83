"""The mathematics, as pure functions on arrays. Nothing here knows NumPyro."""
