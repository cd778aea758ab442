"""The states in `first-release/`, which release 0.1.0 (commit b0bed9d) wrote by running this file.

They are never written again: a later release must open them as they are.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optax_ranger as orx

FOLDER = Path(__file__).resolve().parent / "first-release"


def optimizer():
    """One that has every state class and settings class of that release."""
    decay = orx.LRDecay(
        0.5,
        [orx.OnStall(1, cooldown=1), orx.OnEpochEnd(3), orx.OnUpdate(8, 100)],
        monitor=orx.StallMonitor({"loss": "min", "bleu": "max"}, combine="any", stop_after=5),
    )
    groups = {
        "a": orx.with_master_weights(
            orx.ranger(0.1, sync_period=3, lr_decay=decay, warmup=orx.Warmup(2))
        ),
        "b": optax.chain(orx.lamb(0.1), orx.scale_by_lr_decay(decay), orx.smooth_params()),
    }
    return optax.partition(groups, {"a": "a", "b": "b"})


def start():
    params = {"a": jnp.array([1.0, 2.0]), "b": jnp.array([3.0, 4.0])}
    return {"params": params, "opt_state": optimizer().init(params)}


update = jax.jit(optimizer().update)


def train(state, losses):
    """One update and one validation for each of `losses`."""
    for loss in losses:
        params = state["params"]
        updates, opt_state = update(jax.tree.map(jnp.sin, params), state["opt_state"], params)
        state = {"params": optax.apply_updates(params, updates), "opt_state": opt_state}
        state = orx.report_validation(state, {"loss": loss, "bleu": -loss})
    return state


BEFORE, AFTER = [3.0, 2.0, 2.5, 1.0, 1.5], [1.6, 1.7, 0.5, 0.6, 0.4]

if __name__ == "__main__":
    saved = train(start(), BEFORE)
    (FOLDER / "state.pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
    (FOLDER / "state.msgpack").write_bytes(serialization.to_bytes(saved))
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(FOLDER / "orbax", jax.device_get(saved))
    end = train(saved, AFTER)
    results = {"slow": orx.slow_params(saved), "end": end["params"]}
    np.savez(FOLDER / "results.npz", **{k: np.stack([*x.values()]) for k, x in results.items()})
