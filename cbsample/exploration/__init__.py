"""Work on the host between compiled steps: finding the modes, and fitting a nonlinear map."""
