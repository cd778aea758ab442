"""A small decoder of today's kind: RMS norms, rotary positions, normalized queries and keys.

With learned positions and no such norms, a run's loss depends mostly on the step at which attention
begins to work, and seeds differ by more than optimizers do.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.training.text import CONTEXT, VOCABULARY

WIDTH, LAYERS, HEAD = 64, 2, 32


def parameters(seed):
    random = np.random.default_rng(seed)

    def matrix(rows, columns, scale=1.0):
        return jnp.array(random.normal(0, scale / rows**0.5, (rows, columns)), jnp.float32)

    def layer():
        return {
            **{name: matrix(WIDTH, WIDTH) for name in ("query", "key", "value")},
            "out": matrix(WIDTH, WIDTH, 0.5),
            "up": matrix(WIDTH, 4 * WIDTH),
            "down": matrix(4 * WIDTH, WIDTH, 0.5),
            "scales": (jnp.ones(WIDTH), jnp.ones(WIDTH)),
        }

    return {
        "embedding": matrix(VOCABULARY, WIDTH, 4.0),
        "layers": [layer() for _ in range(LAYERS)],
        "scale": jnp.ones(WIDTH),
        "head": matrix(WIDTH, VOCABULARY, 0.5),
    }


def _normalized(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _rotated(x):
    angles = np.arange(CONTEXT)[:, None] * np.logspace(0, -2, HEAD // 2, dtype=np.float32)
    cos, sin = jnp.float32(np.cos(angles)), jnp.float32(np.sin(angles))
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


def _attention(p, x):
    query, key, value = (
        (x @ p[name]).reshape(-1, CONTEXT, WIDTH // HEAD, HEAD).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = _rotated(_normalized(query)) @ _rotated(_normalized(key)).mT / HEAD**0.5
    # Normalized queries and keys bound the scores, so the softmax needs no shift.
    weights = jnp.exp(scores) * np.tri(CONTEXT, dtype=np.float32)
    attended = weights @ value / weights.sum(-1, keepdims=True)
    return attended.swapaxes(1, 2).reshape(x.shape) @ p["out"]


def loss(params, windows):
    """The cross-entropy of the next character, in nats."""
    x = params["embedding"][windows[:, :-1].ravel()]
    for p in params["layers"]:
        x += _attention(p, _normalized(x) * p["scales"][0])
        x += jnp.square(jax.nn.relu(_normalized(x) * p["scales"][1] @ p["up"])) @ p["down"]
    logits = _normalized(x) * params["scale"] @ params["head"]
    targets = jax.nn.one_hot(windows[:, 1:].ravel(), VOCABULARY)
    return optax.softmax_cross_entropy(logits, targets).mean()
