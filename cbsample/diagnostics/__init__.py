"""Whether to believe a run, and what to do if not."""
