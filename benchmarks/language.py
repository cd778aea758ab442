"""A small transformer that learns to predict English text, byte by byte.

    python -m benchmarks.language

The text is the part of The Python Language Reference that ships with Python as `pydoc_data.topics`
(copyright Python Software Foundation, under the PSF License). It changes a little from one Python
release to the next, so compare losses only between runs with the same `text_digest()`.
"""

import functools
import hashlib
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ranger as orx
from benchmarks import transformer

STEPS, BATCH, CONTEXT = 1000, 16, 32
_WIDTH, _LAYERS = 64, 2


@functools.cache
def text():
    """The training and the validation bytes. Every tenth paragraph is held out."""
    found = (
        " ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    # Some topics quote others whole, which would leak training text into validation.
    paragraphs = list(dict.fromkeys(filter(None, found)))
    training = [paragraph for i, paragraph in enumerate(paragraphs) if i % 10]
    return tuple(
        np.frombuffer("\n".join(part).encode(), np.uint8) for part in (training, paragraphs[::10])
    )


def text_digest():
    return hashlib.sha256(b"".join(map(bytes, text()))).hexdigest()[:12]


def batches(seed, steps=STEPS):
    """Windows at random places in the training text, of shape (steps, BATCH, CONTEXT + 1)."""
    windows = np.lib.stride_tricks.sliding_window_view(text()[0], CONTEXT + 1)
    starts = np.random.default_rng(seed).integers(len(windows), size=(steps, BATCH))
    return windows[starts].astype(np.int32)


def parameters(seed, dtype=jnp.float32):
    params = transformer.parameters((_WIDTH, _LAYERS, 256), seed)
    params["positions"] = 0.02 * jax.random.normal(jax.random.key(seed), (CONTEXT, _WIDTH))
    return jax.tree.map(lambda p: p.astype(dtype), params)


def loss(params, tokens):
    """Computed in float32 whatever the weights' dtype, since a CPU only emulates bfloat16."""
    return transformer.loss(jax.tree.map(lambda p: p.astype(jnp.float32), params), tokens)


@jax.jit
def _mean_loss(params, held_out):
    return jax.lax.map(functools.partial(loss, params), held_out).mean()


def validation_loss(params):
    """Nats a byte on the held-out text."""
    held_out, shape = text()[1], (BATCH, CONTEXT + 1)
    usable = len(held_out) - len(held_out) % np.prod(shape)
    return float(_mean_loss(params, held_out[:usable].reshape(-1, *shape).astype(np.int32)))


def schedule(peak, steps=STEPS):
    """Warm-up over a tenth of training, then linear decay."""
    return orx.warmup_linear_decay_schedule(peak, steps)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _step(tx, params, opt_state, tokens):
    updates, opt_state = tx.update(jax.grad(loss)(params, tokens), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def train(tx, seed=0, *, dtype=jnp.float32, steps=STEPS):
    """The validation loss of the slow weights after training. One `tx` is compiled once."""
    params = parameters(seed, dtype)
    opt_state = tx.init(params)
    for tokens in batches(seed, steps):
        params, opt_state = _step(tx, params, opt_state, tokens)
    return validation_loss(orx.slow_params(opt_state, params))


def main():
    start = time.process_time()
    found = train(orx.radam(schedule(1e-2), b2=0.95))
    sizes = " and ".join(f"{len(part):,}" for part in text())
    print(f"Text {text_digest()}: {sizes} bytes for training and validation.")
    print(f"Validation loss {found:.3f} nats a byte, in {time.process_time() - start:.0f} core-s.")


if __name__ == "__main__":
    main()
