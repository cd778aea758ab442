"""Accuracy on Fashion-MNIST against the learning rate, and against the batch size.

    python -m benchmarks.fashion /usr/share/datasets/fashion-mnist

The folder holds the four gzipped IDX files, as in Debian's package dataset-fashion-mnist. The data
is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, 2017, arXiv:1708.07747).
"""

import argparse
import gzip
import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import optax_ranger as orx
from benchmarks import report

SEEDS = 3
RATES = np.logspace(-4, -1, 7)
BATCH_SIZES = (128, 512, 2048, 8192)
# LAMB's rate is a share of each layer's norm, so its grid of the same size lies higher.
GRIDS = {"adamw": np.logspace(-3, -1, 5), "lamb": np.logspace(-2.5, -0.5, 5)}
_TRAINING = 6 * 8192  # Every batch size divides it, so that equal epochs see equal examples.


class Model(nn.Module):
    """Two hidden layers, with 0.1M parameters."""

    @nn.compact
    def __call__(self, x):
        for width in (128, 64):
            x = nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(10)(x)


def read(folder):
    """Training, validation and test data. The validation set is the rest of the training file."""

    def part(name):
        images, labels = (
            np.frombuffer(
                gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes()), np.uint8
            )
            for kind in ("images-idx3", "labels-idx1")
        )
        return (images[16:].reshape(-1, 784) / np.float32(255) - 0.286) / 0.353, labels[8:]

    x, y = part("train")
    cuts = (x[:_TRAINING], y[:_TRAINING]), (x[_TRAINING:], y[_TRAINING:]), part("t10k")
    return jax.device_put(cuts)


def accuracies(make, rates, batch_size, epochs, data, dtype=np.float32):
    """Validation and test accuracy in percent after the last epoch, by rate and seed."""

    def train(rate, seed, data):
        (x, y), *held_out = data
        tx, keys = make(rate), jax.random.split(jax.random.key(seed), epochs + 1)

        def loss(params, chosen):
            logits = Model().apply(params, x[chosen])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y[chosen]).mean()

        def step(state, chosen):
            updates, opt_state = tx.update(jax.grad(loss)(state[0], chosen), state[1], state[0])
            return (optax.apply_updates(state[0], updates), opt_state), None

        params = jax.tree.map(lambda p: p.astype(dtype), Model().init(keys[0], x[:1]))
        order = jax.vmap(lambda key: jax.random.permutation(key, len(x)))(keys[1:])
        state, _ = jax.lax.scan(step, (params, tx.init(params)), order.reshape(-1, batch_size))
        final = orx.slow_params(state)
        return [100 * (Model().apply(final, x).argmax(-1) == y).mean() for x, y in held_out]

    jitted = jax.jit(train)
    found = [[jitted(np.float32(rate), seed, data) for seed in range(SEEDS)] for rate in rates]
    validation, test = np.moveaxis(np.asarray(found, float).round(2), -1, 0).tolist()
    print(f"batch {batch_size}: {np.mean(test, 1).round(1)}", flush=True)
    return {"rates": list(rates), "validation": validation, "test": test}


def by_rate(data, epochs):
    """A constant rate with no warm-up: the case that RAdam's paper is about."""
    optimizers = {"adam": optax.adam, "radam": orx.radam, "ranger": orx.ranger}
    return {name: accuracies(make, RATES, 128, epochs, data) for name, make in optimizers.items()}


def by_batch_size(data, epochs):
    """Warm-up over a tenth of training, then linear decay; weight decay on kernels only."""
    kernels, results = orx.exclude(min_ndim=2), {name: {} for name in GRIDS}
    for batch_size in BATCH_SIZES:
        total = epochs * _TRAINING // batch_size
        for name, rates in GRIDS.items():

            def make(rate, name=name, total=total):
                schedule = orx.warmup_linear_decay_schedule(rate, total)
                if name == "adamw":
                    return optax.adamw(schedule, weight_decay=0.01, mask=kernels)
                return orx.lamb(schedule, weight_decay=0.01, mask=kernels, trust_mask=kernels)

            results[name][batch_size] = accuracies(make, rates, batch_size, epochs, data)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder of the gzipped IDX files")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--output", type=Path, default=report.FASHION)
    arguments = parser.parse_args()
    try:
        data = read(arguments.folder)
    except OSError as error:
        parser.error(f"cannot read Fashion-MNIST: {error}")
    result = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "epochs": arguments.epochs,
        "by_rate": by_rate(data, arguments.epochs),
        "by_batch_size": by_batch_size(data, arguments.epochs),
    }
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(result) + "\n")
    if arguments.output == report.FASHION:
        report.write_fashion()


if __name__ == "__main__":
    main()
