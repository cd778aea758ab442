"""The time and the peak memory of compiling RAdam for very many leaves, each in a new process."""

import json
import subprocess
import sys

import jax

from benchmarks import overheads, steps, timing, transformer

# Whose step is compiled, beside whose, and for how many layers of twelve leaves.
_PAIRS = [("ours", "optax", 167), ("compact", "ours", 42)]
_ROUNDS = 3


def _child(who, layers):
    params = transformer.parameters((64, int(layers), 256))
    seconds = steps.contender(who, "radam", params, params).compile_seconds
    print(json.dumps([len(jax.tree.leaves(params)), seconds, overheads.peak_megabytes()]))


def _measure(who, layers):
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, who, str(layers)]))


def many_leaves():
    """Yields a row of ratios for each pair."""
    for *pair, layers in _PAIRS:
        rounds = [[_measure(who, layers) for who in pair] for _ in range(_ROUNDS)]
        (leaves, seconds, memory), (_, peer_seconds, peer_memory) = (
            zip(*own, strict=True) for own in zip(*rounds, strict=True)
        )
        yield {
            "pair": pair,
            "leaves": leaves[0],
            "time": timing.ratio(seconds, peer_seconds),
            "memory": timing.ratio(memory, peer_memory),
        }


if __name__ == "__main__":
    _child(*sys.argv[1:])
