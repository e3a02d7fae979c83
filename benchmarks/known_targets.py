"""Targets whose moments are known, and which can be drawn from directly."""

from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import transforms
from scipy import special


class Known(NamedTuple):
    distribution: dist.Distribution
    mean: np.ndarray
    sd: np.ndarray
    is_gaussian: bool = False

    def model(self):
        numpyro.sample("x", self.distribution)


def covariance(dimension, correlation):
    """Neighbours are correlated, and the scales span a factor of 100."""
    lags = np.abs(np.subtract.outer(np.arange(dimension), np.arange(dimension)))
    scales = np.logspace(-1, 1, dimension)
    return correlation**lags * np.outer(scales, scales)


def plain(distribution, is_gaussian=False):
    moments = np.asarray(distribution.mean), np.sqrt(distribution.variance)
    return Known(distribution, *moments, is_gaussian)


def independent(distribution, dimension):
    return plain(distribution.expand([dimension]).to_event(1))


def gaussian(dimension):
    return plain(dist.MultivariateNormal(0.0, covariance(dimension, 0.9)), is_gaussian=True)


def mixed_log_gamma(dimension, shape):
    factor = np.linalg.cholesky(covariance(dimension, 0.7))
    chain = [transforms.ExpTransform().inv, transforms.LowerCholeskyAffine(0 * factor[0], factor)]
    distribution = dist.TransformedDistribution(dist.Gamma(np.full(dimension, shape)), chain)
    variance = special.polygamma(1, shape) * np.sum(factor**2, axis=1)
    return Known(distribution, special.digamma(shape) * factor.sum(axis=1), np.sqrt(variance))


def student(dimension, freedom):
    factor = np.linalg.cholesky(covariance(dimension, 0.6))
    return plain(dist.MultivariateStudentT(freedom, np.zeros(dimension), factor))


def log_normal(dimension, sd):
    normal = dist.MultivariateNormal(0.0, sd**2 * (np.eye(dimension) + 1) / 2)
    mean = np.full(dimension, np.exp(sd**2 / 2))
    distribution = dist.TransformedDistribution(normal, transforms.ExpTransform())
    return Known(distribution, mean, mean * np.sqrt(np.expm1(sd**2)))


# Functions, so that the arrays are made once the precision has been chosen.
TARGETS = {
    "log-gamma(2), correlated, 2": lambda: mixed_log_gamma(2, 2.0),
    "log-gamma(3), correlated, 10": lambda: mixed_log_gamma(10, 3.0),
    "log-gamma(4), correlated, 50": lambda: mixed_log_gamma(50, 4.0),
    "Student-t(6), 5": lambda: independent(dist.StudentT(6.0), 5),
    "Student-t(8), correlated, 20": lambda: student(20, 8.0),
    "logistic, 50": lambda: independent(dist.Logistic(), 50),
    "beta(2, 5), 3": lambda: independent(dist.Beta(2.0, 5.0), 3),
    "Dirichlet, 8": lambda: plain(dist.Dirichlet(np.linspace(0.8, 5, 8))),
    "log-normal, correlated, 10": lambda: log_normal(10, 0.5),
    "gamma(2), 30": lambda: independent(dist.Gamma(2.0), 30),
    "Gaussian, correlated, 2": lambda: gaussian(2),
    "Gaussian, correlated, 50": lambda: gaussian(50),
}
