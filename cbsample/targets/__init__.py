"""What is sampled: a flat, batched potential traced from a model or a `potential_fn`."""
