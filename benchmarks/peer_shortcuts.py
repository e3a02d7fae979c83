"""Faster arithmetic for two of the peers' inner loops, with the same results up to rounding.

Calls are the measure, and at 90 dimensions these loops would otherwise take days.
`python -m benchmarks.peer_shortcuts` checks them against the originals.
"""

import numpy as np


def invert_flow_layer(transform, y):
    """zuko runs the whole masked network for each coordinate. Here each unit is computed once."""
    import torch
    from zuko.utils import unpack

    layer = transform.meta.func.__self__
    known_at, stages = layer.order + 1, []

    def add(linear, source, residual=None):
        ready = (linear.mask * stages[source][0]).amax(dim=1)
        if residual is not None:
            ready = torch.maximum(ready, stages[residual][0])
        weight = linear.mask * linear.weight
        stages.append((ready, y.new_zeros(len(weight), len(y)), weight, linear.bias, source))
        return len(stages) - 1

    stages.append((known_at, y.new_zeros(y.shape[::-1])))
    relu, skips, last = set(), {}, 0
    for module in layer.hyper:
        if hasattr(module, "mask"):
            last = add(module, last)
        else:  # a residual block
            relu.add(inner := add(module[0], last))
            skips[add(module[2], inner, last)], last = last, inner + 1
    for step, column in enumerate(torch.argsort(known_at).tolist()):
        for number, (ready, values, weight, bias, source) in enumerate(stages[1:], 1):
            rows = (ready == step).nonzero()[:, 0]
            if number == last:
                rows = torch.arange(layer.total) + column * layer.total
            new = torch.addmm(bias[rows, None], weight[rows], stages[source][1])
            new = new + stages[skips[number]][1][rows] if number in skips else new
            values[rows] = new.relu() if number in relu else new
        stages[0][1][column] = layer.univariate(*unpack(new.T, layer.shapes)).inv(y[:, column])
    return stages[0][1].T


def enclosing_ellipsoid(points, n_max=100, n_batch=20):
    """Khachiyan's algorithm on nautilus's schedule, by matrix products and rank-one updates."""
    lifted = np.column_stack([points, np.ones(len(points))])
    count, size = lifted.shape
    weights, inverse = np.full(count, 1 / count), np.linalg.inv(lifted.T @ lifted / count)
    for _ in range(n_max):
        for row in np.argsort(-np.sum(lifted @ inverse * lifted, axis=1))[:n_batch]:
            image = inverse @ lifted[row]
            if (distance := image @ lifted[row]) >= size:
                step = (distance - size) / (size * (distance - 1))
                inverse -= np.outer(image * (step / (1 - step + step * distance)), image)
                inverse /= 1 - step
                weights *= 1 - step
                weights[row] += step
    offsets = points - (centre := weights @ points)
    precision = np.linalg.inv(covariance := offsets.T * weights @ offsets)
    scale = np.max(np.sum(offsets @ precision * offsets, axis=1))
    return centre, precision / scale, covariance * scale


class _NumPy:
    """NumPy, with contractions through BLAS."""

    def __getattr__(self, name):
        return getattr(np, name)

    def einsum(self, subscripts, *arrays):
        if subscripts == "...i,ij,...j":
            return np.sum(arrays[0] @ arrays[1] * arrays[2], axis=-1)
        return np.einsum(subscripts, *arrays, optimize=True)


def speed_up_pocomc():
    from zuko.transforms import AutoregressiveTransform

    AutoregressiveTransform._inverse = invert_flow_layer


def speed_up_nautilus():
    from nautilus.bounds import basic

    basic.minimum_volume_enclosing_ellipsoid, basic.np = enclosing_ellipsoid, _NumPy()


if __name__ == "__main__":
    import pocomc
    import torch
    from nautilus.bounds.basic import minimum_volume_enclosing_ellipsoid

    points = np.random.default_rng(0).normal(size=(500, 30))
    pairs = zip(
        enclosing_ellipsoid(points), minimum_volume_enclosing_ellipsoid(points), strict=True
    )
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, atol=1e-8)
    with torch.no_grad():
        flow, white = pocomc.Flow(30, "nsf6"), torch.as_tensor(points).float()
        original = flow.inverse(white)[0]
        speed_up_pocomc()
        print("Largest difference:", float((flow.inverse(white)[0] - original).abs().max()))
