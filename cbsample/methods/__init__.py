"""Each way to run an ensemble: a step joined to its warm-up."""
