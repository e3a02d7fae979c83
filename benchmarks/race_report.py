"""The tables and the plot of `benchmarks.run`."""

from itertools import product
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks import large
from benchmarks.peers import GRADIENT_PEERS
from benchmarks.tables import print_cells, print_header

OURS = "MFLD", "CBS"


def seconds(runs):
    """The median over the seeds that were right, or over all if none was."""
    finished = [run for run in runs if "seconds" in run]
    rated = [run for run in finished if run["right"]] or finished
    return np.median([run["seconds"] for run in rated]) if rated else np.nan


def num_right(runs):
    return sum(run.get("right", False) for run in runs)


def best_peer(found):
    """The fastest gradient peer that was right on any seed, and its seconds."""
    times = {n: seconds(found[n]) for n in GRADIENT_PEERS if n in found and num_right(found[n])}
    return min(times.items(), key=lambda item: item[1], default=(None, np.nan))


def speed_up(found, ours, peer="best"):
    """NaN if the peer was never right, since its time would be a guess."""
    if peer == "best":
        return best_peer(found)[1] / seconds(found[ours])
    return seconds(found[peer]) / seconds(found[ours]) if num_right(found[peer]) else np.nan


def _cell(runs):
    if not runs:
        return "-"
    if "unfinished" in runs[0]:
        return "unfinished"
    if not num_right(runs):
        return "wrong"
    figure = f"{float(f'{1000 * seconds(runs):.3g}'):,.0f}"
    return figure if num_right(runs) == len(runs) else f"{figure} ({num_right(runs)}/{len(runs)})"


def print_tables(results):
    names = list({name: None for each in results.values() for name in each["runs"]})
    print_header("Posterior, d", *names, "MFLD's speed-up")
    for title, each in results.items():
        found = each["runs"]
        ratio = f"{speed_up(found, 'MFLD'):.2f}" if "MFLD" in found else "-"
        print_cells(f"{title}, {each['dimension']}", *(_cell(found.get(n)) for n in names), ratio)

    print_header("Sampler", "Right", "Warned", "Median evaluations per effective draw")
    for name in names:
        runs = [run for each in results.values() for run in each["runs"].get(name, [])]
        cost = np.median([run["cost"] for run in runs if "cost" in run])
        warned = sum(run.get("warned", False) for run in runs)
        print_cells(name, f"{num_right(runs)}/{len(runs)}", warned, f"{cost:.1f}" if cost else "-")

    print_header("Posteriors", "Kernel", "Against", "Speed-up", "Lowest")
    pairs = [*product(OURS, ("best", "NUTS")), ("CBS", "AIES"), ("CBS", "ESS")]
    for group, is_large in (("of posteriordb", False), ("larger", True)):
        for ours, peer in pairs:
            ratios = {
                title: speed_up(each["runs"], ours, peer)
                for title, each in results.items()
                if (title in large.MODELS) == is_large and {ours, peer} <= {"best", *each["runs"]}
            }
            if ratios := {title: ratio for title, ratio in ratios.items() if np.isfinite(ratio)}:
                mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
                lowest = f"{ratios[worst]:.2f}, {worst}"
                print_cells(f"{len(ratios)} {group}", ours, peer, f"{mean:.2f}", lowest)


def plot(results, path):
    figure = Figure(figsize=(7, 1.2 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(OURS, "os", strict=True):
        rows = [each["runs"] for each in results.values()]
        ratios = [speed_up(found, name) if name in found else np.nan for found in rows]
        axes.scatter(ratios, list(results), marker=marker, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="Speed over the best peer for each posterior (left of 1: a loss)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=110)
