"""A small regression with every kind of leaf, and a stage that scales each element as told."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import optax_ranger as orx

RATE, STEPS = 0.03, 122  # It ends two steps after a sync.
_random = np.random.default_rng(0)
START = {
    "bias": np.zeros(16),
    "embedding": 0.5 * _random.standard_normal((40, 8)),
    "gain": np.array(1.5),
    "kernel": 0.3 * _random.standard_normal((8, 16)),
    "layers": 0.1 * _random.standard_normal((12, 16, 2)),
    "scale": np.ones(16),
}
_TOKENS = _random.integers(8, 40, 64)  # The embedding's first 8 rows get no gradient.
_TARGETS = np.float32(0.5 * _random.standard_normal((40, 16))[_TOKENS])


def each(default=1.0, **factors):
    """A factor for each element, from those of some leaves."""
    spread = (np.broadcast_to(factors.get(name, default), x.shape) for name, x in START.items())
    return np.concatenate([np.float32(x).ravel() for x in spread])


_DEPTH = np.arange(12)[::-1, None, None]
STEADY = {
    **{f"{factor:g}": each(factor) for factor in (0.01, 0.1, 0.995, 0.997, 1.004, 3)},
    "one for each leaf": each(embedding=0.1, gain=2, kernel=0.3, scale=0.5),
    "a tenth below the top two layers": each(layers=np.where(_DEPTH < 2, 1, 0.1)),
    "a decay by depth": each(layers=0.75**_DEPTH),
    "one for each element": each() * 10 ** _random.uniform(-2, 0.5, each().size),
    "a freeze": each(bias=0, gain=0, kernel=0, layers=_DEPTH % 2),
}


def course(factors, steps=STEPS):
    """The factors of every step: from one for each element, or from a function of the step."""
    rows = factors(np.arange(steps))[:, None] * each() if callable(factors) else factors
    return np.broadcast_to(np.float32(rows), (steps, each().size))


def start(dtype=np.float32):
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), START)


def loss(params):
    p = jax.tree.map(lambda x: x.astype(np.float32), params)
    hidden = jnp.tanh(p["embedding"][_TOKENS] @ p["kernel"] + p["bias"])
    hidden, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), hidden, p["layers"])
    return jnp.mean((hidden * p["scale"] * p["gain"] - _TARGETS) ** 2)


def _scale(updates, state, params=None, *, factors, **extra):
    vector, unravel = ravel_pytree(updates)
    return unravel(vector * factors.astype(vector.dtype)), state


SCALE = optax.GradientTransformationExtraArgs(optax.identity().init, _scale)


def flat(params):
    return jnp.concatenate([x.astype(np.float32).ravel() for x in jax.tree.leaves(params)])


class Result(NamedTuple):
    weights: jax.Array  # the fast and the slow ones
    losses: jax.Array
    longest_move: jax.Array


def _step(tx, carry, factors):
    params, state = carry
    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = tx.update(gradients, state, params, factors=factors, value=value)
    new = optax.apply_updates(params, updates)
    return (new, state), (value, jnp.abs(flat(new) - flat(params)).max())


def trainer(tx, dtype=np.float32):
    """A function from a `course` to the `Result`."""

    @jax.jit
    def train(factors):
        first = start(dtype), tx.init(start(dtype))
        (params, state), (losses, moves) = jax.lax.scan(
            functools.partial(_step, tx), first, factors
        )
        weights = jnp.stack([flat(params), flat(orx.slow_params(state, params))])
        return Result(weights, losses, moves.max())

    return train


@functools.cache
def after_and_inside(wrap, rate=RATE):
    fast = orx.radam(rate)
    return trainer(optax.chain(wrap(fast), SCALE)), trainer(wrap(optax.chain(fast, SCALE)))


def shares_apart(found, expected):
    """How far apart the fast and the slow weights are, over the distance trained."""
    distance = np.linalg.norm(expected.weights - flat(start()), axis=-1)
    return np.linalg.norm(found.weights - expected.weights, axis=-1) / distance
