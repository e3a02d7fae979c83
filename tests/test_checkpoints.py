"""Checkpoints and the time limit: nothing is lost, and nothing is resumed that does not fit."""

import itertools
import multiprocessing
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest

from cbsample import CBS, KSDMFLD, MFLD, CheckpointError, ConvergenceWarning
from cbsample.driver.checkpoints.checkpoint import Checkpoint
from cbsample.driver.checkpoints.store import Store
from cbsample.driver.run import Run
from tests import simulated, victim
from tests.helpers import KEY, Y, assert_posterior, chains, driver, fit, model
from tests.simulated import assert_same_draws

STORED = Path(__file__).parent / "checkpoints"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.fixture
def stop_after(monkeypatch):
    """A clock by which `max_seconds` has passed after so many chunks."""

    def set_clock(num_chunks):
        ticks = itertools.chain([False] * num_chunks, itertools.repeat(True))
        is_late = property(lambda run: next(ticks) and run.max_seconds < np.inf)
        monkeypatch.setattr(Run, "is_late", is_late)

    return set_clock


def test_runs_killed_at_random_moments_resume_to_the_same_draws(tmp_path, monkeypatch):
    whole, rng = victim.run(None), np.random.default_rng(0)
    processes = multiprocessing.get_context("forkserver")  # so that they import once
    processes.set_forkserver_preload(["cbsample.driver.mcmc", "cbsample.kernels.cbs"])
    in_write, restored, restore = [], [], Checkpoint.restore

    def note_what_is_restored(checkpoint):
        restore(checkpoint)
        restored.append(checkpoint._run.progress)

    monkeypatch.setattr(Checkpoint, "restore", note_what_is_restored)
    for number in range(20):
        path = tmp_path / f"run{number}"
        moment = rng.integers(1, 2 * whole.num_warmup), rng.uniform(0, 0.004) if number % 4 else 5
        process = processes.Process(target=victim.run_until_killed, args=(path, *moment))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        in_write.append(path.with_suffix(".writing").exists())
        resumed = victim.run(path)
        assert_same_draws(whole, resumed)
        assert resumed.num_evaluations == whole.num_evaluations
    assert 0 < sum(in_write) < 20
    assert any(progress.num_draws for progress in restored)
    assert any(progress.ensembles and not progress.warmed_up for progress in restored)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (CBS(model), {}),
        (MFLD(model), {}),
        (MFLD(model), {"num_warmup": 200, "num_samples": 1500, "thinning": 3}),
        (MFLD(model, adjust=False, step_size=0.005), {"target_ess": 200}),  # which thins itself
        (KSDMFLD(model), {}),
    ],
)
def test_a_run_stopped_at_every_chunk_gives_the_same_draws(kernel, options, path, stop_after):
    whole, stops = fit(kernel, Y, **options), []
    while True:
        stop_after(2)
        with warnings.catch_warnings(action="ignore"):
            mcmc = fit(kernel, Y, checkpoint=path, max_seconds=1000, **options)
        if not mcmc.problems:
            break
        stops.append(mcmc.problems[0].evidence)
        assert "`max_seconds` stopped the run" in stops[-1]
    assert stops
    assert_same_draws(whole, mcmc)
    for name in ("num_evaluations", "num_warmup", "num_samples", "thinning", "objective_trace"):
        np.testing.assert_array_equal(getattr(mcmc, name), getattr(whole, name))


def test_a_finished_run_reopens_and_extends(simulate, path):
    box = simulate(lambda x: np.nan if x[0] > 1.3 else simulated.solve(x))
    first, calls = fit(CBS(simulated.model), checkpoint=path), box.num_calls
    contents = path.read_bytes()
    again = fit(CBS(simulated.model), checkpoint=path)
    assert_same_draws(first, again)
    assert box.num_calls == calls + 2
    assert path.read_bytes() == contents
    assert list(map(str, again.failures)) == list(map(str, first.failures)) != []

    longer = chains(fit(CBS(simulated.model), checkpoint=path, target_ess=5000))["x"]
    assert longer.shape[1] > 2 * first.num_samples
    np.testing.assert_array_equal(longer[:, : first.num_samples], chains(first)["x"])


def test_an_outage_stops_the_run_and_spoils_nothing(simulate, path):
    whole = fit(CBS(simulated.model))
    last = whole.num_evaluations // 2
    box = simulate(lambda x: simulated.solve(x) if box.num_calls < last else 1 / 0)
    with pytest.raises(RuntimeError, match=r"stopped working(.|\n)*ZeroDivisionError"):
        fit(CBS(simulated.model), checkpoint=path)
    simulate()
    simulated.assert_posterior(fit(CBS(simulated.model), checkpoint=path))


def test_chance_failures_neither_lock_a_checkpoint_nor_hide_an_edit(simulate, path):
    seen = set()

    def fails_when_called_again(x):
        is_new = x.tobytes() not in seen
        seen.add(x.tobytes())
        return simulated.solve(x) if is_new else np.nan

    simulate(fails_when_called_again)
    with pytest.warns(ConvergenceWarning, match="not deterministic"):
        first = fit(CBS(simulated.model), checkpoint=path)
        simulate()
        assert_same_draws(first, fit(CBS(simulated.model), checkpoint=path))
    simulate(lambda x: simulated.solve(x) + 1)
    assert_refused(path, "another model, simulator or data", CBS(simulated.model))


def test_a_larger_budget_finishes_a_warmup_that_was_cut_short(path):
    with pytest.warns(ConvergenceWarning, match="settled"):
        fit(CBS(model), Y, checkpoint=path, max_evaluations=1000)
    assert_posterior(fit(CBS(model), Y, checkpoint=path))


def test_a_run_stopped_in_warmup_goes_on_from_its_last_state(stop_after):
    mcmc = driver(CBS(model), max_seconds=1000)
    stop_after(1)
    with pytest.warns(ConvergenceWarning, match="in warm-up, so there are no draws"):
        mcmc.run(KEY, Y)
    assert mcmc.get_samples()["mu"].shape == (0,)
    mcmc.post_warmup_state, mcmc.max_seconds = mcmc.last_state, None
    mcmc.run(KEY, Y)
    assert_posterior(mcmc)


def assert_refused(path, message, kernel, *args, key=KEY, **options):
    contents = path.read_bytes()
    with pytest.raises(CheckpointError, match=message):
        driver(kernel, checkpoint=path, **options).run(key, *args)
    assert path.read_bytes() == contents


def test_another_run_is_refused(simulate, path):
    fit(CBS(model), Y, checkpoint=path)
    assert_refused(path, "latent sites", CBS(simulated.model))
    assert_refused(path, "kernel='CBS', not 'MFLD'", MFLD(model), Y)
    assert_refused(path, "other data", CBS(model), Y + 1e-6)
    assert_refused(path, "num_particles=None, not 80", CBS(model, num_particles=80), Y)
    assert_refused(path, "num_warmup", CBS(model), Y, num_warmup=100)
    assert_refused(path, "rng_key", CBS(model), Y, key=jax.random.key(1))
    with pytest.raises(ValueError, match="Call `run` alone"):
        driver(CBS(model), checkpoint=path).warmup(KEY, Y)

    path.unlink()
    fit(CBS(lambda: model(Y)), checkpoint=path)
    assert_refused(path, "other data", CBS(lambda: model(Y + 1e-6)))
    path.unlink()
    fit(CBS(simulated.model), checkpoint=path)
    simulate(lambda x: simulated.solve(x) * 1.01)
    assert_refused(path, "another model, simulator or data", CBS(simulated.model))


def test_a_damaged_or_foreign_file_is_refused(path):
    fit(CBS(model), Y, checkpoint=path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2 :: 997] = bytes(255 - b for b in whole[len(whole) // 2 :: 997])
    for contents in (whole[: len(whole) // 2], flipped, b"my notes\n" * 100):
        path.write_bytes(contents)
        assert_refused(path, "is damaged, or is no checkpoint", CBS(model), Y)
    for change, message in {
        "DELETE FROM records WHERE kind = 'draws'": "draws are missing",
        "PRAGMA user_version = 99": "Upgrade cbsample",
        "PRAGMA application_id = 0": "did not write it",
    }.items():
        path.write_bytes(whole)
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(change)
        assert_refused(path, message, CBS(model), Y)
    with pytest.raises(CheckpointError, match="could not be opened"):
        fit(CBS(model), Y, checkpoint=path.parent)


@pytest.mark.parametrize("exists", [False, True])
def test_a_checkpoint_that_another_process_holds_is_refused(path, exists):
    if exists:
        fit(CBS(model), Y, checkpoint=path)
    script = (
        "import sys; from cbsample.driver.checkpoints.store import Store;"
        "store = Store(sys.argv[1]); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as holder:
        holder.stdout.readline()
        assert_refused(path, "in use by another run", CBS(model), Y)
        holder.kill()
    assert_posterior(fit(CBS(model), Y, checkpoint=path))


@pytest.mark.parametrize("limit", ["disk", "quota"])
def test_a_full_disk_keeps_the_draws_and_the_last_checkpoint(path, limit, monkeypatch):
    first = fit(CBS(model), Y, checkpoint=path)
    contents, write = path.read_bytes(), Store.write

    def write_with_little_room(store, *arguments):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit == "disk":  # SQLite's error is that of a full disk
            (pages,) = store._database.execute("PRAGMA page_count").fetchone()
            store._database.execute(f"PRAGMA max_page_count = {pages + 1}")
        else:  # the system refuses the bytes, part of the way through
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(contents) + 5000, before[1]))
        try:
            write(store, *arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    mcmc = driver(CBS(model), checkpoint=path, target_ess=20_000)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="free space"):
        patch.setattr(Store, "write", write_with_little_room)
        mcmc.run(KEY, Y)
    assert mcmc.num_samples > first.num_samples
    assert_same_draws(first, fit(CBS(model), Y, checkpoint=path))


@pytest.mark.parametrize(
    ("name", "kernel", "args"),
    [
        ("simulator", CBS(simulated.model), ()),
        ("cbs", CBS(model), (Y,)),
        ("mfld", MFLD(model), (Y,)),
    ],
)
def test_format_1_opens_and_goes_on(name, kernel, args, path):
    """These files are a promise to users. Never rewrite them: migrate what they hold."""
    shutil.copy(STORED / f"format-1-{name}.ckpt", path)
    with closing(Store(path)) as store:
        records = [record.arrays for record in store.read("draws")]
    mcmc = fit(kernel, *args, checkpoint=path)
    for site, values in chains(mcmc).items():
        stored = np.concatenate([arrays[f"z/{site}"] for arrays in records], axis=1)
        np.testing.assert_array_equal(values[:, : stored.shape[1]], stored)
    (assert_posterior if args else simulated.assert_posterior)(mcmc)
