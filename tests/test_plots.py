"""`cbsample.plots`, by what they draw, and the history of warm-up behind them."""

import inspect

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

from cbsample import CBS, ConvergenceWarning, plots
from cbsample.diagnostics import history
from cbsample.plots.canvas import choose, label, limits
from tests import simulated
from tests.helpers import KEY, Y, chains, driver, fit, model


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("name", plots.__all__)
def test_an_editor_can_show_the_signature(name):
    assert "ax" in inspect.signature(getattr(plots, name)).parameters


def test_snapshots_thin_out_and_a_restart_replaces_them():
    due = np.flatnonzero(history.is_due(np.arange(4096, dtype=np.int32)))
    np.testing.assert_array_equal(due[:19], [*range(17), 18, 20])
    assert len(due) == 16 + 8 * 8
    steps, ensembles = np.array([0, 1, 2, 0, 1, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 0, 0, 0])
    snapshots = history.Snapshots(steps, np.zeros((8, 2, 1)), *[np.arange(8)] * 3, ensembles)
    first, second = history.by_ensemble([snapshots])
    assert (list(first.objective), list(second.objective)) == ([5, 7], [3, 4])


def test_the_plots_show_the_run(kernel, tmp_path):
    mcmc, (left, right) = fit(kernel(model), Y + 30), pyplot.subplots(ncols=2)[1]
    assert plots.bands(mcmc, "mu", ax=left) is left
    for median in left.lines[:2]:
        assert abs(median.get_ydata()[0]) < 2
        assert median.get_ydata()[-1] == pytest.approx(np.median(chains(mcmc)["mu"]), abs=0.3)
    assert left.get_ylim()[0] > 20  # the start would hide the posterior

    assert plots.particles(mcmc, "rate", "mu", ax=right) is right
    assert (right.get_xlabel(), right.get_ylabel()) == ("rate", "mu")
    assert right.get_legend().get_texts()[1].get_text() == "step 0 (100% out of view)"
    resting = mcmc.get_particles()["mu"][8:]
    np.testing.assert_allclose(right.collections[-1].get_offsets()[8:, 1][: len(resting)], resting)

    steps, values = plots.objective(mcmc).lines[0].get_data()
    np.testing.assert_allclose(values[1:], mcmc.objective_trace[steps[1:] - 1], rtol=1e-6)
    assert plots.adaptation(mcmc).lines[0].get_ydata()[-1] > 0


def test_the_animation_has_a_frame_for_each_snapshot(tmp_path):
    mcmc = driver(CBS(model), num_warmup=5)
    mcmc.warmup(KEY, Y)
    plots.animate(mcmc).save(tmp_path / "warmup.gif", writer="pillow", dpi=30)
    assert Image.open(tmp_path / "warmup.gif").n_frames == 6
    assert len(plots.bands(mcmc).lines[0].get_xdata()) == 6


def test_a_checkpoint_keeps_the_history(tmp_path):
    first, again = (fit(CBS(model), Y, checkpoint=tmp_path / "run.ckpt") for _ in range(2))
    each = [history.by_ensemble(mcmc._history) for mcmc in (first, again)]
    jax.tree.map(np.testing.assert_array_equal, *each)


def test_failures_are_shown_in_the_simulators_arguments(simulate):
    box = simulate(lambda point: np.nan if point[1] > 0.5 else simulated.solve(point))
    with pytest.warns(ConvergenceWarning, match="plots.failures"):
        mcmc = fit(CBS(simulated.model))
    calls, ax = box.num_calls, plots.failures(mcmc)
    assert box.num_calls == calls
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("point[1]", "point[0]")
    failed, posterior = (points.get_offsets()[:, 0] for points in ax.collections)
    assert failed.min() > 0.5 >= posterior.max()
    assert len(failed) == len(mcmc.failures)
    assert plots.failures(mcmc, y="point[1]").get_xlabel() == "point[0]"
    with pytest.raises(ValueError, match="calls no `blackbox`"):
        plots.failures(fit(CBS(model), Y))


def test_limits_pass_over_undefined_values():
    values = np.array([np.nan, np.inf, 0, 1])
    np.testing.assert_allclose(limits(values, values, 1), [-0.05, 1.05])
    assert limits(values[:1], values[:1], 1) == (-1, 1)


def test_quantities_are_named_as_in_arviz():
    shapes = {"a": (), "b[x]": (2, 3)}
    assert choose(shapes, None, "b[x][1, 2]", None) == [
        ("a", ()),
        ("b[x]", (1, 2)),
        ("b[x]", (0, 0)),
    ]
    assert label(("$", (1,))) == r"\$[1]"
    for wrong in ("c", "a[0]", "b[x][2, 0]", "b[x][0]", "b[x][0, y]", 3):
        with pytest.raises(ValueError, match="There is no quantity"):
            choose(shapes, wrong)
