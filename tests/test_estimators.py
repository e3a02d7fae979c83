"""Batches of rows, and the SGD and SVRG estimates of the drift that are made from them."""

import collections
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cbsample import MFLD
from cbsample.dynamics.estimators import Anchor, Estimator
from cbsample.functionals import Network
from cbsample.targets.rows import Rows
from tests.helpers import KEY, Z_LIMIT

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 2)), RNG.normal(size=23)


@st.composite
def some_rows(draw):
    size = draw(st.integers(1, 3000))
    return Rows(size, draw(st.integers(1, size)))


@settings(max_examples=8)
@given(some_rows())
def test_batches_have_no_repeats_and_a_pass_weights_rows_equally(rows):
    values = jnp.asarray(np.random.default_rng(0).normal(size=rows.size) + 1)

    @jax.jit
    def compute():
        means = [rows.average(lambda i: values[i].mean(), count) for count in (None, rows.size)]
        return rows.draw(KEY, (3,)), means

    batches, means = compute()
    assert all(len(set(batch.tolist())) == rows.batch_size for batch in batches)
    assert batches.min() >= 0 and batches.max() < rows.size
    np.testing.assert_allclose(means, values.mean(), atol=1e-4)


def test_every_subset_is_equally_likely():
    def p_value(batches):
        counts = collections.Counter(map(frozenset, np.asarray(batches).tolist()))
        subsets = map(frozenset, itertools.combinations(range(11), 3))
        return stats.chisquare([counts[subset] for subset in subsets]).pvalue

    batches = jax.jit(lambda: Rows(11, 3).draw(KEY, (50 * math.comb(11, 3),)))()
    assert p_value(batches) > 1e-5
    assert p_value((batches[:, :1] + np.arange(3)) % 11) < 1e-5  # right for each row, but in runs


def test_drawing_a_batch_does_not_touch_every_row():
    batch = jax.jit(Rows(2**31 - 1, 1000).draw)(KEY)  # a permutation would need 8 GB
    assert stats.kstest(np.asarray(batch) / 2**31, "uniform").pvalue > 1e-5


def two_data_sets():
    w = numpyro.sample("w", dist.Normal().expand([4]).to_event(1))
    with numpyro.plate("rows", 23, subsample_size=5) as i:
        numpyro.sample("y", dist.StudentT(4, jnp.asarray(X)[i] @ w[:2]), obs=jnp.asarray(Y)[i])
    with numpyro.plate("more", 7, subsample_size=3):
        numpyro.sample("z", dist.Normal(w[2], jnp.exp(w[3])), obs=numpyro.subsample(Y[:7], 0))


@pytest.fixture(params=["functional", "model"])
def target(request, x64):
    if request.param == "model":
        return MFLD(two_data_sets).bind((), {}, None, 0).target
    return (
        MFLD(functional=Network(X, Y), batch_size=5, num_particles=3).bind((), {}, None, 0).target
    )


def test_a_pass_over_subsampled_plates_is_the_full_density(x64):
    def potential(w):
        terms = dist.Normal().log_prob(w), dist.StudentT(4, X @ w[:2]).log_prob(Y)
        return -sum(map(jnp.sum, (*terms, dist.Normal(w[2], jnp.exp(w[3])).log_prob(Y[:7]))))

    position = RNG.normal(size=(3, 4))
    found = jax.jit(MFLD(two_data_sets).bind((), {}, None, 0).target.evaluate)(position)
    expected = jax.jit(jax.vmap(jax.value_and_grad(potential)))(position)
    np.testing.assert_allclose(found.potential, expected[0])
    np.testing.assert_allclose(found.gradient, expected[1])


def test_sgd_and_svrg_are_unbiased_and_svrg_is_exact_at_its_anchor(target):
    old = np.random.default_rng(1).normal(size=(3, 4))
    new = old + 0.05 * np.random.default_rng(2).normal(size=(3, 4))
    evaluate = jax.jit(target.evaluate)
    anchor, exact = Anchor.at(evaluate(old)), evaluate(new).gradient

    @jax.jit
    @jax.vmap
    def estimates(key):
        sgd, svrg = (Estimator(kind).on_new_batch(key, target, anchor) for kind in ("sgd", "svrg"))
        return sgd(new).gradient, svrg(new).gradient, svrg(old).gradient

    sgd, svrg, at_anchor = estimates(jax.random.split(KEY, 20_000))
    for found in (sgd, svrg):
        error = stats.sem(found, axis=0)
        assert np.all(np.abs(found.mean(axis=0) - exact) < Z_LIMIT * error)
        assert np.any(np.abs(found.mean(axis=0) * 1.05 - exact) > Z_LIMIT * error)
    assert svrg.var(axis=0).sum() < sgd.var(axis=0).sum() / 2
    np.testing.assert_allclose(at_anchor - anchor.particles.gradient, 0, atol=1e-12)


def test_the_anchor_moves_every_m_steps(target):
    estimator, evaluate = Estimator("svrg", 3), jax.jit(target.evaluate)
    renew = jax.jit(estimator.renew)
    start = np.zeros((3, 4))
    anchor, places = Anchor.at(evaluate(start)), []
    for step in range(7):
        rough = anchor.particles._replace(position=start + step / 8)
        particles, anchor = renew(target, rough, anchor)
        places.append(8 * float(anchor.particles.position[0, 0]))
    assert places == [0, 0, 0, 3, 3, 3, 6]
    np.testing.assert_allclose(particles.gradient, evaluate(start + 6 / 8).gradient)
