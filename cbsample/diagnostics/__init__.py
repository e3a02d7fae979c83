"""Whether a run has converged, and what to do if not."""
