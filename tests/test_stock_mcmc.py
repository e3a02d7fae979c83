"""The kernels under `numpyro.infer.MCMC`."""

import pickle
import subprocess
import sys
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import numpyro.infer
import pytest
from arviz_stats.base import array_stats

from cbsample import CBS, MFLD, ConvergenceWarning, get_particles
from cbsample.kernels.state import CHAIN_FIELDS
from tests.helpers import KEY, Y, assert_moments, assert_posterior, chains, model, stock


@pytest.mark.parametrize(
    ("num_chains", "chain_method"),
    [(1, "sequential"), (2, "sequential"), (2, "parallel"), (2, jax.vmap), (3, "vectorized")],
)
def test_chain_methods(kernel, num_chains, chain_method, capsys):
    mcmc = stock(kernel(model), num_chains=num_chains, chain_method=chain_method, thinning=2)
    mcmc.run(jax.random.PRNGKey(0), Y, extra_fields=CHAIN_FIELDS)
    assert chains(mcmc)["mu"].shape == (num_chains, 1000)
    assert_posterior(mcmc)
    assert len({float(chain[-1]) for chain in chains(mcmc)["mu"]}) == num_chains

    fields = mcmc.get_extra_fields(group_by_chain=True)
    assert all(field.shape == (num_chains, 1000) for field in fields.values())
    assert fields["settled"].all()
    # Unreported particles rest, even through most of the warm-up.
    particles = get_particles(mcmc)
    num_particles = len(particles["mu"])
    assert fields["num_evaluations"][0, 0] < 150 * num_particles
    assert np.diff(fields["num_evaluations"][0]).mean() < num_particles
    assert np.all(particles["rate"] > 0)
    assert particles["mu"][0] == chains(mcmc)["mu"][0, -1]

    converted = az.from_numpyro(mcmc)
    assert not np.isnan(converted.sample_stats["lp"]).any()
    assert "tree_depth" not in converted.sample_stats
    assert converted.posterior["mu"].shape == (num_chains, 1000)
    mcmc.print_summary()
    assert "rate" in capsys.readouterr().out


def test_draws_are_nearly_independent_where_one_step_is_not_enough():
    def potential(x):
        return jnp.sum(jnp.exp(x) - 1.5 * x)  # logs of gamma variables

    mcmc = stock(CBS(potential_fn=potential, find_modes=False), num_warmup=1000)
    mcmc.run(KEY, init_params=np.zeros(10))
    draws = chains(mcmc)
    assert mcmc.last_state.i == 3000
    assert np.median(array_stats.ess(np.moveaxis(draws, 2, 0))) > 1000  # single steps give 450
    assert_moments(np.exp(draws[..., 0]), 1.5, 1.5**0.5)


def test_more_vectorized_chains_than_default_particles():
    mcmc = stock(MFLD(model), num_chains=40, num_samples=100, chain_method="vectorized")
    mcmc.run(KEY, Y)
    assert_posterior(mcmc)
    assert get_particles(mcmc)["mu"].shape == (40,)


@pytest.mark.parametrize("num_chains", [1, 2])
def test_warmup_resume_and_new_data(kernel, num_chains):
    options = {"num_chains": num_chains, "chain_method": "vectorized", "jit_model_args": True}
    mcmc = stock(kernel(model), **options)
    mcmc.progress_bar = True  # as users have it; NumPyro turns it off under CI
    mcmc.warmup(KEY, Y, collect_warmup=True)
    assert chains(mcmc)["mu"].shape == (num_chains, 300)

    runs = []
    for seed in (1, 1, 2):
        mcmc.run(jax.random.key(seed), Y)
        runs.append(chains(mcmc)["mu"])
    assert_posterior(mcmc)
    assert np.array_equal(runs[0], runs[1])
    assert not np.array_equal(runs[0], runs[2])

    # The new potentials are far higher, so a chain that kept its old one would never move.
    spread_out = Y + np.array([30, -30, 0.5, 0, 0])
    mcmc.post_warmup_state = mcmc.last_state
    with pytest.warns(ConvergenceWarning, match="data or the model changed"):
        mcmc.run(mcmc.last_state.rng_key, spread_out)
        jax.block_until_ready(mcmc.last_state)
    assert_posterior(mcmc, spread_out)
    assert not np.any(mcmc.last_state.settled)

    mcmc.post_warmup_state = None
    mcmc.run(KEY, Y + 100)
    assert_posterior(mcmc, Y + 100)


def test_a_short_warmup_warns_and_stays_exact(kernel):
    mcmc = stock(kernel(model), num_warmup=5, num_samples=10_000)
    with pytest.warns(ConvergenceWarning, match="before the ensemble had settled"):
        mcmc.run(KEY, Y, extra_fields=("settled",))
        jax.block_until_ready(mcmc.last_state)
    assert not mcmc.get_extra_fields()["settled"].any()
    assert_posterior(mcmc)


def test_pickle_and_resume_in_a_new_process(kernel, tmp_path):
    mcmc = stock(kernel(model))
    mcmc.warmup(KEY, Y)
    path = tmp_path / "mcmc.pickle"
    path.write_bytes(pickle.dumps(mcmc))
    script = (
        "import jax, pathlib, pickle, sys; path = pathlib.Path(sys.argv[1]);"
        "mcmc = pickle.loads(path.read_bytes()); mcmc.run(jax.random.key(1), *mcmc._args);"
        "path.write_bytes(pickle.dumps(mcmc))"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, cwd=Path(__file__).parents[1])
    resumed = pickle.loads(path.read_bytes())
    assert_posterior(resumed)
    assert resumed.last_state.i == 300 + 2000


@pytest.mark.parametrize(("kernel", "num_chains"), [(CBS, 2), (MFLD, 1)])
def test_potential_fn_from_identical_integers(kernel, num_chains):
    def potential(z):
        return (z["a"] - 0.5) ** 2 / 2 + ((z["b"][0] / 3) ** 2).sum() / 2

    shape = (num_chains,) if num_chains > 1 else ()
    start = {"a": np.zeros(shape, int), "b": (np.zeros((*shape, 2), int),)}
    mcmc = stock(kernel(potential_fn=potential), num_chains=num_chains, chain_method="vectorized")
    mcmc.run(KEY, init_params=start)
    assert_moments(chains(mcmc)["a"], 0.5, 1)
    assert_moments(chains(mcmc)["b"][0][..., 1], 0, 3)
    assert get_particles(mcmc)["b"][0].shape[1:] == (2,)


def test_as_gibbs_blocks():
    blocks = [(CBS(model), ["mu"]), (MFLD(model), ["rate"])]
    mcmc = stock(numpyro.infer.Gibbs(blocks))
    mcmc.run(KEY, Y)
    assert_posterior(mcmc)


def test_gibbs_blocks_must_not_split_a_dependent_support():
    def nested():
        numpyro.sample("below", dist.Uniform(0, numpyro.sample("top", dist.Exponential())))

    blocks = [(CBS(nested), ["top"]), (CBS(nested), ["below"])]
    with pytest.raises(ValueError, match=r"\['below'\] depends on a site in another"):
        stock(numpyro.infer.Gibbs(blocks)).run(KEY)
