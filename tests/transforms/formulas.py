"""The formulas in plain NumPy float64, sharing nothing with the package.

Each function makes the optimizer of one leaf: `step(gradient, param) -> update`.
"""

import functools
import itertools

import mpmath
import numpy as np


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def rectifier(b2, t):
    """The paper's `ρ_t` and `r_t`, at 50 digits. `r_t` is None where it is not real."""
    with mpmath.workdps(50):
        b2 = mpmath.mpf(float(b2))
        limit = 2 / (1 - b2) - 1
        rho = limit - 2 * t * b2**t / (1 - b2**t)
        if rho <= 4:
            return rho, None
        squared = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        return rho, float(mpmath.sqrt(squared))


def _at(value, done):
    return value(done) if callable(value) else value


def scale_by_radam(
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    eps_root=0.0,
    threshold=5.0,
    nesterov=False,
    amsgrad=False,
    weight_decay=0.0,
    unrectified="momentum",
    eps_before_correction=False,
):
    t = m = v = largest = 0

    def step(g, p):
        nonlocal t, m, v, largest
        t, g, p = t + 1, wide(g), wide(p)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * np.abs(g) ** 2
        largest = np.maximum(largest, v)
        u = m / (1 - b1**t)
        if nesterov:
            u = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        rho, r = rectifier(b2, t)
        if rho >= threshold:
            c = 1 - b2**t
            root = np.sqrt((largest if amsgrad else v) / c + eps_root)
            u = r * u / (root + (eps / np.sqrt(c) if eps_before_correction else eps))
        elif unrectified == "skip":
            return np.zeros_like(u)
        return u + _at(weight_decay, t - 1) * p

    return step


def scale_by_lamb(
    b1=0.9,
    b2=0.999,
    eps=1e-6,
    eps_root=0.0,
    weight_decay=0.0,
    norm_bounds=None,
    trust_bounds=None,
    stack_axes=None,
    adapted=True,
):
    t = m = v = 0

    def norm(x):
        axes = tuple(k for k in range(x.ndim) if stack_axes is None or k != stack_axes % x.ndim)
        return np.sqrt(np.sum(np.abs(x) ** 2, axes, keepdims=True))

    def step(g, p):
        nonlocal t, m, v
        t, g, p = t + 1, wide(g), wide(p)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * np.abs(g) ** 2
        u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
        u = u + _at(weight_decay, t - 1) * p
        if not adapted:
            return u
        above, below = np.clip(norm(p), *(norm_bounds or (0, None))), norm(u)
        zero = (above == 0) | (below == 0)
        ratio = np.where(zero, 1, above) / np.where(zero, 1, below)
        return u * np.clip(ratio, *(trust_bounds or (0, None)))

    return step


def with_rate(direction, learning_rate):
    done = itertools.count()
    return lambda g, p: -_at(learning_rate, next(done)) * direction(g, p)


def identity():
    return lambda g, p: wide(g)


def radam(learning_rate, **options):
    return with_rate(scale_by_radam(**options), learning_rate)


def lamb(learning_rate, **options):
    return with_rate(scale_by_lamb(**options), learning_rate)


def centralized(g, min_ndim=2):
    g = wide(g)
    if g.ndim < min_ndim or g.size == 0:
        return g
    return g - g.reshape(-1, g.shape[-1]).mean(0)


def lookahead(make_fast, sync_period=6, slow_step_size=0.5, reset_state=False, slow_momentum=0):
    fast, slow, b, t = make_fast(), None, 0, 0

    def step(g, p):
        nonlocal fast, slow, b, t
        p = wide(p)
        # Equal to the last sync's result, but for the rounding of the parameters.
        slow = p if t % sync_period == 0 else slow
        t, u = t + 1, fast(g, p)
        if t % sync_period:
            return u
        fast = make_fast() if reset_state else fast
        d = u + (p - slow)
        b = slow_momentum * b + d
        return (slow - p) + slow_step_size * (slow_momentum * b + d)

    return step


def taking_back(steps, params, sync_period, slow_step_size, slow_momentum, rounded=wide):
    """Lookahead's definition beside later stages and edits: it takes back a share of its steps.

    Yields each update, the sum of the window's steps, and the snapshot. `params` are those that
    each update was given, and `rounded` is how the snapshot is stored.
    """
    b = 0
    for t, (u, p) in enumerate(zip(wide(steps), wide(params), strict=True)):
        if t % sync_period == 0:
            snapshot, d = wide(rounded(p)), 0
        d = np.where(p == snapshot, 0, d) + u
        if (t + 1) % sync_period == 0:
            b = slow_momentum * b + d
            u = u - d + slow_step_size * (slow_momentum * b + d)
        yield u, d, snapshot


def ranger(
    learning_rate, sync_period=6, slow_step_size=0.5, slow_momentum=0, centralize=False, **options
):
    make_fast = functools.partial(radam, learning_rate, **options)
    step = lookahead(make_fast, sync_period, slow_step_size, slow_momentum=slow_momentum)
    return lambda g, p: step(centralized(g) if centralize else g, p)


def primal_averaging(inner, mu_x, mu_y):
    x = y = z = 0  # The paper's three sequences, as distances from the start.

    def step(g, p):
        nonlocal x, y, z
        z = z + inner(g, wide(p))
        x = mu_x * x + (1 - mu_x) * z
        old, y = y, mu_y * x + (1 - mu_y) * z
        return y - old

    return step


def with_master_weights(inner):
    master = None

    def rounded(x, like):
        return wide(np.asarray(x).astype(like.dtype))

    def step(g, p):
        nonlocal master
        master = wide(p) if master is None else master
        master = np.where(rounded(master, p) == wide(p), master, wide(p))
        master = master + inner(g, master)
        return rounded(master, p) - wide(p)

    return step


def path(step, p, gradients):
    """The parameter after each update."""
    p, found = wide(p), []
    for g in gradients:
        p = np.asarray(p + step(g, p))
        found.append(p)
    return np.stack(found)


def updates_along(step, first, later, gradients):
    """Each update, from the parameters that a run really had: their rounding is then no error."""
    before = [np.asarray(first), *map(np.asarray, np.asarray(later)[:-1])]
    return np.stack([step(g, p) for g, p in zip(gradients, before, strict=True)])
