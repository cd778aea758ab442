"""One jitted `update` and `apply_updates`, with donation, beside Optax's and PyTorch's."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ranger as orx
from benchmarks import timing, transformer

RATE, DECAY, SYNC_PERIOD = 1e-3, 0.01, 6
# The least that a step can move, in arrays of the parameters' size.
TRAFFIC = {"radam": 7, "ranger": 7 + 2 / SYNC_PERIOD, "lamb": 10}


def ours(name, compact=False):
    decay = orx.LRDecay(0.5, when=[orx.OnStall(3), orx.OnEpochEnd(25)])
    options = {"weight_decay": DECAY} if name == "lamb" else {}
    options |= {"compact": True} if compact else {}
    return getattr(orx, name)(RATE, lr_decay=decay, **options)


def theirs(name):
    if name == "lamb":
        return optax.lamb(RATE, weight_decay=DECAY)
    return (
        optax.lookahead(optax.radam(RATE), SYNC_PERIOD, 0.5)
        if name == "ranger"
        else optax.radam(RATE)
    )


def contender(who, name, params, inputs, gradient=lambda params, inputs: inputs):
    """A compiled step of "ours", "compact" or "optax".

    `inputs` are the gradients, or what `gradient` makes them from.
    """
    tx = theirs(name) if who == "optax" else ours(name, compact=who == "compact")
    is_pair = (who, name) == ("optax", "ranger")

    def step(state, inputs):
        params, opt_state = state
        grads = gradient(params.fast if is_pair else params, inputs)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = jax.tree.map(jnp.copy, optax.LookaheadParams(params, params) if is_pair else params)
    return timing.Compiled(step, (params, tx.init(params)), inputs)


def torch_contenders(params, grads):
    """PyTorch's RAdam and timm's Lamb, as far as they are installed."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"

    def stepper(make):
        tensors = [torch.tensor(np.asarray(p), device=device) for p in jax.tree.leaves(params)]
        for tensor, g in zip(tensors, jax.tree.leaves(grads), strict=True):
            tensor.grad = torch.tensor(np.asarray(g), device=device)
        optimizer = make(tensors)

        def run(steps):
            for _ in range(steps):
                optimizer.step()
            if device == "cuda":
                torch.cuda.synchronize()

        return run

    found = {("torch", "radam"): stepper(lambda p: torch.optim.RAdam(p, RATE, foreach=True))}
    if importlib.util.find_spec("timm"):
        from timm.optim import Lamb

        options = {"weight_decay": DECAY, "max_grad_norm": None}
        found["torch", "lamb"] = stepper(lambda p: Lamb(p, RATE, **options))
    return found


def _steps_a_round():
    return SYNC_PERIOD * (1 if jax.default_backend() == "cpu" else 5)


def _compared(seconds, name, limit):
    """The times of one optimizer beside Optax's, and beside the `limit` in seconds."""
    own, peer = seconds["ours", name], seconds["optax", name]
    return {
        "ours_ms": timing.milliseconds(own),
        "optax_ms": timing.milliseconds(peer),
        "speedup": timing.ratio(peer, own),
        "share_of_limit": round(1e3 * limit / timing.milliseconds(own), 2),
    }


def optimizer_steps(size, bandwidth, names=tuple(TRAFFIC), with_torch=True):
    """A row of figures for each optimizer."""
    params, grads = transformer.parameters(size), transformer.parameters(size, seed=1)
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    on_cpu = jax.default_backend() == "cpu"
    is_large = size == "300M" and on_cpu
    rows = []
    # At the largest size, only one pair fits in a small machine's memory.
    for group in [[name] for name in names] if is_large else [names]:
        pairs = [(who, name) for name in group for who in ("ours", "optax")]
        compiled = {pair: contender(*pair, params, grads) for pair in pairs}
        others = torch_contenders(params, grads) if with_torch and not is_large else {}
        seconds = timing.interleaved(compiled | others, _steps_a_round(), 3 if is_large else 7)
        alone = None if on_cpu else timing.on_device(compiled, 2 * SYNC_PERIOD, 7)
        for name in group:
            own, limit = seconds["ours", name], TRAFFIC[name] * weights / bandwidth
            row = {"tree": size, "optimizer": name, "weights_bytes": weights}
            row |= _compared(seconds, name, limit)
            if alone:
                row["on_device"] = _compared(alone, name, limit)
            for who in ("ours", "optax"):
                row[f"{who}_scratch"] = round(compiled[who, name].scratch_bytes / weights, 3)
                row[f"{who}_compile_s"] = round(compiled[who, name].compile_seconds, 2)
            if ("torch", name) in seconds:
                row["torch_ms"] = timing.milliseconds(seconds["torch", name])
                row["speedup_over_torch"] = timing.ratio(seconds["torch", name], own)
            if name == "ranger" and "radam" in group:
                row["over_radam"] = timing.ratio(own, seconds["ours", "radam"])
            rows.append(row)
        del compiled, others
    return rows


def training_steps():
    """The same comparison within a whole training step."""
    on_cpu = jax.default_backend() == "cpu"
    size, shape = ("3M", (4, 65)) if on_cpu else ("30M", (16, 257))
    params = transformer.parameters(size)
    tokens = jax.random.randint(jax.random.key(0), shape, 0, len(params["embedding"]))
    rows = []
    for name in TRAFFIC:
        compiled = {
            who: contender(who, name, params, tokens, jax.grad(transformer.loss))
            for who in ("ours", "optax")
        }
        seconds = timing.interleaved(compiled, _steps_a_round(), 5)
        rows.append(
            {
                "tree": size,
                "tokens": shape[0] * (shape[1] - 1),
                "optimizer": name,
                **{f"{who}_ms": timing.milliseconds(values) for who, values in seconds.items()},
                "speedup": timing.ratio(seconds["optax"], seconds["ours"]),
            }
        )
    return rows
