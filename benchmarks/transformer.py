"""A transformer's parameters at several sizes, and its loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

# Width, layers and vocabulary. The last has 769 leaves, each of at most 16,384 numbers.
SIZES = {
    "3M": (256, 3, 2560),
    "30M": (512, 8, 9216),
    "300M": (1280, 13, 34816),
    "small leaves": (64, 64, 256),
}
_HEAD = 32


def parameters(size, seed=0):
    """`size` is a name in `SIZES`, or a width, a number of layers and a vocabulary."""
    random = np.random.default_rng(seed)
    return tree(size, lambda *shape: jnp.array(0.02 * random.standard_normal(shape, np.float32)))


def tree(size, normal):
    """The parameters' tree, with `normal(*shape)` for each leaf."""
    width, layers, vocabulary = SIZES.get(size, size)

    def dense(inputs, outputs):
        return {"kernel": normal(inputs * width, outputs * width), "bias": normal(outputs * width)}

    def layer():
        norms = {name: {"scale": normal(width), "bias": normal(width)} for name in ("ln1", "ln2")}
        return {
            "qkv": dense(1, 3),
            "out": dense(1, 1),
            "up": dense(1, 4),
            "down": dense(4, 1),
            **norms,
        }

    return {"embedding": normal(vocabulary, width), "layers": [layer() for _ in range(layers)]}


def _dense(p, x):
    return x @ p["kernel"] + p["bias"]


def _norm(p, x):
    return jax.nn.standardize(x) * (1 + p["scale"]) + p["bias"]


def loss(params, tokens):
    """Next-token cross-entropy, in float32. `params` may also hold learned "positions"."""
    x = params["embedding"][tokens[:, :-1]]
    if "positions" in params:
        x += params["positions"]
    for p in params["layers"]:
        heads = _dense(p["qkv"], _norm(p["ln1"], x)).reshape(*x.shape[:2], -1, _HEAD)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += _dense(p["out"], attended.reshape(x.shape))
        x += _dense(p["down"], jax.nn.gelu(_dense(p["up"], _norm(p["ln2"], x))))
    logits = (x @ params["embedding"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
