"""The time and the peak memory of compiling a step for many leaves, each in a new process."""

import json
import subprocess
import sys
import time

import jax
import jax.numpy as jnp

from benchmarks import overheads, steps, timing, transformer

# The width and the vocabulary of BERT-base. With this many layers of twelve, it has 205 leaves.
_WIDTH, _VOCABULARY, LAYERS = 768, 30522, 17
# The optimizer, whose step is compiled beside whose, and the layers.
_CASES = [
    ("ranger", "ours", "optax", LAYERS),
    ("ranger", "master", "optax", LAYERS),
    ("ranger", "ours", "optax", 125),
    ("radam", "ours", "optax", 167),
    ("radam", "compact", "ours", 42),
]
ROUNDS = 3


def leaves(layers):
    return 12 * layers + 1


def timed(who, name, layers, device):
    """The seconds to trace and compile a step from its shapes, and the result."""
    tx, dtype = steps.optimizer(who, name), jnp.bfloat16 if who == "master" else jnp.float32
    grads = transformer.tree(
        (_WIDTH, layers, _VOCABULARY), lambda *x: jax.ShapeDtypeStruct(x, dtype)
    )
    params = steps.held(who, name, grads)
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("x",)), jax.P())
    arguments = jax.tree.map(
        lambda x: x.update(sharding=sharding), ((params, jax.eval_shape(tx.init, params)), grads)
    )
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(steps.step_of(tx), donate_argnums=0).lower(*arguments).compile()
    return time.perf_counter() - start, compiled


def _child(who, name, layers):
    seconds, _ = timed(who, name, int(layers), jax.devices()[0])
    print(json.dumps([seconds, overheads.peak_megabytes()]))


def _measure(*arguments):
    return json.loads(
        subprocess.check_output([sys.executable, "-m", __name__, *map(str, arguments)])
    )


def many_leaves():
    """Yields a row of ratios for each case."""
    for name, *pair, layers in _CASES:
        rounds = [[_measure(who, name, layers) for who in pair] for _ in range(ROUNDS)]
        (seconds, memory), (peer_seconds, peer_memory) = (
            zip(*own, strict=True) for own in zip(*rounds, strict=True)
        )
        yield {
            "optimizer": name,
            "pair": pair,
            "leaves": leaves(layers),
            "time": timing.ratio(seconds, peer_seconds),
            "memory": timing.ratio(memory, peer_memory),
            "megabytes": round(max(memory)),
        }


if __name__ == "__main__":
    _child(*sys.argv[1:])
