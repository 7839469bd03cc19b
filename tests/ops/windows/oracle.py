"""Convolutions as sums in float64, one tap at a time."""

import itertools

import numpy as np


def by_taps(x, kernel, bias, dy, strides, padding, dilation, input_dilation, groups):
    """The value and the three gradients, with no activation. `dy` is a function of the value."""
    window, (inputs, outputs) = kernel.shape[:-2], kernel.shape[-2:]
    sizes = [(size - 1) * step + 1 + sum(pair) for size, step, pair in zip(x.shape[1:], input_dilation, padding)]
    space = [
        (size - (taps - 1) * gap - 1) // step + 1 for size, taps, gap, step in zip(sizes, window, dilation, strides)
    ]
    links = []
    for tap in np.ndindex(window):
        at = [np.arange(n) * s + t * d - low for n, s, t, d, (low, _) in zip(space, strides, tap, dilation, padding)]
        real = [
            (a % step == 0) & (a >= 0) & (a // step < size) for a, step, size in zip(at, input_dilation, x.shape[1:])
        ]
        read = np.ix_(*(a[ok] // step for a, ok, step in zip(at, real, input_dilation)))
        links.append((tap, (slice(None), *read), (slice(None), *np.ix_(*map(np.flatnonzero, real)))))
    parts = [
        (np.s_[g * inputs : (g + 1) * inputs], np.s_[g * outputs // groups : (g + 1) * outputs // groups])
        for g in range(groups)
    ]
    z, dx, dkernel = np.zeros((len(x), *space, outputs)) + bias, np.zeros_like(x), np.zeros_like(kernel)
    for (tap, read, written), (c, k) in itertools.product(links, parts):
        z[*written, k] += x[*read, c] @ kernel[tap][:, k]
    dz = dy(z)
    for (tap, read, written), (c, k) in itertools.product(links, parts):
        dx[*read, c] += dz[*written, k] @ kernel[tap][:, k].T
        dkernel[tap][:, k] += x[*read, c].reshape(-1, inputs).T @ dz[*written, k].reshape(-1, outputs // groups)
    return z, (dx, dkernel, dz.reshape(-1, outputs).sum(0))
