"""A least-squares quadratic on the host, where the number of points varies."""

import numpy as np
import scipy.linalg


def fit_quadratic(points: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its Hessian, and its gradient at the origin."""
    dimension = points.shape[1]
    first, second = np.triu_indices(dimension)
    terms = np.column_stack([points[:, first] * points[:, second], points, np.ones(len(points))])
    found = scipy.linalg.lstsq(terms, values, lapack_driver="gelsy")[0]
    upper = np.zeros((dimension, dimension))
    upper[first, second] = found[: len(first)]
    return upper + upper.T, found[len(first) : -1]
