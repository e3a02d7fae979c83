"""All defaults, on the shapes of target that break other samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from cbsample import CBS, KSDMFLD, MFLD, ConvergenceWarning
from cbsample.driver.exploring import Explorer
from cbsample.dynamics.atlas import Modes, Straightened, Whitened, atlas_in
from cbsample.exploration.peaks import Peak
from cbsample.exploration.probes import Range
from tests import awkward, simulated
from tests.helpers import KEY, assert_moments, chains, driver, fit, stock
from tests.simulated import assert_same_draws

HALF_NORMAL = stats.halfnorm.mean(), stats.halfnorm.std()


def atlas(mcmc):
    return atlas_in(mcmc.last_state.ensemble.warmup)


def assert_two_modes(x):
    heavy, weight = x[..., 0] > 15, 1 - awkward.LIGHT_WEIGHT
    assert_moments(heavy, weight, (weight * (1 - weight)) ** 0.5)
    own = heavy.astype(int)
    assert_moments((x[..., 1] - awkward.MEANS[own, 1]) / awkward.SDS[own], 0, 1)


@pytest.mark.parametrize(
    ("shape", "first", "second"),
    [
        ("nan", HALF_NORMAL, (0, 1)),
        ("forbidden", HALF_NORMAL, (0, 1)),
        ("sentinel", HALF_NORMAL, (0, 1)),
        ("units", (3e-9, 1e-9), (3e9, 1e9)),
        ("islands", (2, 0.1), (2, 0.1)),
        ("decoy", (30, 0.4), (-20, 0.4)),
    ],
)
def test_one_mode(kernel, shape, first, second):
    for seed in range(3):
        mcmc = driver(kernel(awkward.model))
        mcmc.run(jax.random.key(seed), shape)
        assert_moments(chains(mcmc)["x"][..., 0], *first)
        assert_moments(chains(mcmc)["x"][..., 1], *second)
        assert not isinstance(atlas(mcmc), Modes)


def test_an_ensemble_that_straddles_a_mode_without_mass_starts_again():
    mcmc = driver(MFLD(awkward.model))
    for seed in range(20):  # about one in five straddles it
        mcmc.run(jax.random.key(seed), "islands")
        assert mcmc.num_evaluations < 50_000


def test_looking_for_modes_costs_an_easy_posterior_under_a_fifth(kernel):
    with_it, without = (fit(kernel(awkward.model, find_modes=b), "normal") for b in (True, False))
    assert_same_draws(with_it, without)
    assert without.num_evaluations < with_it.num_evaluations < 1.2 * without.num_evaluations


def test_a_distant_mode_gets_its_weight(kernel):
    assert_two_modes(chains(fit(kernel(awkward.model), "two_modes"))["x"])
    with pytest.raises(AssertionError):
        assert_two_modes(chains(fit(kernel(awkward.model, find_modes=False), "two_modes"))["x"])


def test_a_look_that_was_cut_short_is_reported_and_made_up_for(monkeypatch):
    with pytest.warns(ConvergenceWarning, match="look for other modes"):
        fit(MFLD(awkward.model), "two_modes", max_evaluations=4000)
    mcmc = driver(MFLD(awkward.model))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cbsample.exploration.scout.find_modes", interrupt)
        mcmc.run(KEY, "two_modes")
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(KEY, "two_modes")
    assert_two_modes(chains(mcmc)["x"])


def test_an_ensemble_is_kept_when_descents_find_only_other_modes(monkeypatch):
    def find_two_decoys(scout, *_):
        scout.peaks = [Peak.of(np.full(3, x), 50.0, np.eye(3)) for x in (-9.0, 9.0)]

    monkeypatch.setattr("cbsample.exploration.scout._Scout.descend_from", find_two_decoys)
    mcmc = fit(MFLD(awkward.model), "normal")
    assert atlas(mcmc) is None
    assert_moments(chains(mcmc)["x"][..., 0], 0, 1)


def test_a_fixed_warmup_leaves_no_chain_in_a_decoy():
    assert_moments(chains(fit(MFLD(awkward.model), "decoy", num_warmup=100))["x"][..., 0], 30, 0.4)


def test_a_prior_that_cannot_be_drawn_from_counts_as_flat():
    class Undrawable(dist.Normal):
        def sample(self, key, sample_shape=()):
            raise ImportError

    problem = CBS(lambda: numpyro.sample("x", Undrawable())).bind((), {}, None, 0)
    assert Range.of(problem).is_flat.all()


def test_slow_draws_are_kept_until_there_are_better_ones(monkeypatch):
    monkeypatch.setattr(Explorer, "review_warmup", lambda *_: False)
    finish = Explorer._finish
    monkeypatch.setattr(Explorer, "_finish", lambda *a, **k: finish(*a, **k) and interrupt())
    with pytest.warns(ConvergenceWarning, match="Ctrl-C stopped the run after"):
        mcmc = fit(CBS(awkward.model, find_modes=False), "banana")
    assert chains(mcmc)["x"].shape[1] == mcmc.num_samples // mcmc.thinning > 0


def test_an_angle_whose_mode_straddles_its_boundary(kernel):
    angle = chains(fit(kernel(awkward.model), "normal", np.pi - 0.1))["angle"]
    assert_moments(angle % (2 * np.pi), np.pi - 0.1, stats.vonmises(20).std())


def test_too_many_modes_are_reported(monkeypatch):
    monkeypatch.setattr("cbsample.exploration.scout.MAX_MODES", 2)
    with pytest.warns(ConvergenceWarning, match="break the symmetry"):
        fit(MFLD(awkward.model), "lattice", num_samples=100)


def test_cbs_straightens_a_banana_and_resumes_in_its_map(tmp_path):
    mcmc, again = (fit(CBS(awkward.model), "banana", checkpoint=tmp_path / "run") for _ in range(2))
    assert isinstance(atlas(mcmc), Straightened)
    assert mcmc.num_evaluations < 100_000
    assert_same_draws(mcmc, again)
    x = chains(mcmc)["x"]
    assert_moments(x[..., 0], 0, 1)
    assert_moments(x[..., 1] - x[..., 0] ** 2, 0, 0.1)


def test_mfld_whitens_many_correlations_and_resumes_in_its_chart(tmp_path):
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(150, 150)))[0]
    scales = np.logspace(-1, 1, 150)

    def potential(x):
        return jnp.sum((x @ axes / scales - 1) ** 2) / 2

    mcmc, again = (
        driver(MFLD(potential_fn=potential), checkpoint=tmp_path / "run") for _ in range(2)
    )
    for each in (mcmc, again):
        each.run(KEY, init_params=np.zeros(150))
    assert isinstance(atlas(mcmc), Whitened)
    assert mcmc.num_evaluations < 150_000  # a metric of low rank takes over a million
    assert_same_draws(mcmc, again)
    for axis in (0, 75, 149):
        assert_moments(chains(mcmc) @ axes[:, axis], scales[axis], scales[axis])


def test_mfld_reaches_the_neck_of_a_funnel():
    mcmc = fit(MFLD(awkward.model), "funnel")
    log_scale = chains(mcmc)["x"][..., 0]
    assert_moments(log_scale, 0, 3)
    assert_moments(log_scale < stats.norm(0, 3).ppf(0.05), 0.05, (0.05 * 0.95) ** 0.5)
    assert mcmc.get_extra_fields()["diverging"].mean() < 0.01


def bimodal_prior():
    mixing = dist.Categorical(jnp.array([awkward.LIGHT_WEIGHT, 1 - awkward.LIGHT_WEIGHT]))
    components = dist.Normal(awkward.MEANS * [100, 1], awkward.SDS[:, None]).to_event(1)
    numpyro.sample("x", dist.MixtureSameFamily(mixing, components))


def test_stock_chains_find_the_priors_modes_from_inside_vmap():
    mcmc = stock(CBS(bimodal_prior), num_chains=2, chain_method=jax.vmap)
    mcmc.run(KEY)
    assert_two_modes(chains(mcmc)["x"])


def test_ksd_gives_each_mode_its_quota():
    mcmc = driver(KSDMFLD(potential_fn=awkward.two_modes))
    mcmc.run(KEY, init_params=np.zeros(2))
    x = np.asarray(mcmc.get_particles())
    heavy = x[:, 0] > 15
    assert abs(heavy.mean() - (1 - awkward.LIGHT_WEIGHT)) < 2.5 / len(x)  # random: 5.2 / 128
    assert_moments(((x - awkward.MEANS[heavy * 1]) / awkward.SDS[heavy * 1, None]).T, 0, 1)


def test_a_simulator_with_two_modes_resumes_without_paying_twice(simulate, tmp_path):
    def solve(x):
        return np.array([5 * (x[0] ** 2 - 1), 4 * x[1]])

    box = simulate(solve)
    whole = fit(CBS(simulated.model))
    x = chains(whole)["x"]
    assert_moments(x[..., 0], 0, np.sqrt(np.mean(x[..., 0] ** 2)))  # the modes are mirror images
    assert box.num_calls == whole.num_evaluations

    fixed = fit(CBS(simulated.model), num_samples=1000, num_warmup=100)
    assert isinstance(atlas(fixed), Modes)
    box, path = simulate(solve), tmp_path / "run"
    stopped = driver(CBS(simulated.model), num_samples=1000, num_warmup=100, checkpoint=path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cbsample.exploration.scout._as_modes", interrupt)
        stopped.run(KEY)
    stopped.run(KEY)
    assert_same_draws(fixed, stopped)
    assert box.num_calls < fixed.num_evaluations + 10  # the checkpoint's own checks


def interrupt(*_):
    raise KeyboardInterrupt
