"""Our steps beside PyTorch's, and beside the limit that the memory's bandwidth sets."""

import statistics

import jax
import optax
import torch

import optax_ranger as orx
from benchmarks import pytorch, report, steps, timing, transformer

_SIZE, _ROUNDS = "30M", 15
_SGD_TRAFFIC = 3  # It reads the parameters and the gradients, and writes the parameters.
_COMPACT_TRAFFIC = {"radam": 4.5, "ranger": 6 + 0.5 / steps.SYNC_PERIOD, "lamb": 6.25}


def _contenders(params, grads):
    """Yields each step's name, the arrays that it must move, and the step."""
    adam = steps.TRAFFIC["radam"]
    for peer in pytorch.PEERS:
        yield f"PyTorch's {peer}", adam, pytorch.contender(peer, _SIZE)
    yield "Optax's AdamW", adam, steps.compiled(optax.adamw(steps.RATE), params, grads)
    for who, traffic in {"ours": steps.TRAFFIC, "compact": _COMPACT_TRAFFIC}.items():
        for name in traffic:
            label = report.NAMES[name] if who == "ours" else f"Compact {report.NAMES[name]}"
            yield label, traffic[name], steps.contender(who, name, params, grads)
    pushed = orx.ranger(steps.RATE, slow_momentum=0.5)
    traffic = steps.TRAFFIC["ranger"] + 2 / steps.SYNC_PERIOD
    yield "Ranger with slow momentum", traffic, steps.compiled(pushed, params, grads)
    averaged = orx.primal_averaging(orx.radam(steps.RATE))
    yield "Primal averaging around RAdam", adam + 4, steps.compiled(averaged, params, grads)


def measure():
    params, grads = (transformer.parameters(_SIZE, seed) for seed in (0, 1))
    found = list(_contenders(params, grads))
    sgd = {"sgd": steps.compiled(optax.sgd(steps.RATE), params, grads)}
    seconds = timing.interleaved({x: run for x, _, run in found} | sgd, steps.SYNC_PERIOD, _ROUNDS)
    an_array = [x / _SGD_TRAFFIC for x in seconds["sgd"]]
    rows = [
        {
            "step": name,
            "traffic": traffic,
            "over_pytorch": timing.ratio(seconds[name], seconds["PyTorch's AdamW, fused"]),
            "over_radam": timing.ratio(seconds[name], seconds["RAdam"]),
            "over_limit": timing.ratio(seconds[name], [traffic * x for x in an_array]),
        }
        for name, traffic, _ in found
    ]
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    bandwidth = round(weights / statistics.median(an_array) / 1e9, 1)
    return {"torch": torch.__version__.partition("+")[0], "gb_per_s": bandwidth, "rows": rows}
