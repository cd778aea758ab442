"""The states in `third-release/`, which release 0.3.0 (commit c2ca380) wrote by running this file.

They are never written again. They stand in the middle of a lookahead's window, with a reset that is
still to be done. They have that release's probes, and its bool leaves.
"""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optax_ranger as orx

FOLDER = Path(__file__).resolve().parent / "third-release"
STOP, END = 21, 32
W = np.linspace(-0.5, 0.5, 64).reshape(8, 8)


def ranger(rate=0.05, **options):
    return orx.ranger(rate, slow_step_size=0.8, weight_decay=0.1, **options)


def scaled(factor, **options):
    return optax.chain(ranger(0.05 / factor, **options), optax.scale(factor))


_RESET = orx.LRDecay(0.5, [orx.OnUpdate(STOP, 100)], reset_optimizer=True)
GROUPS = {
    "plain": ranger(),
    "momentum": ranger(slow_momentum=0.5),
    "reset": orx.skip_spikes(ranger(lr_decay=_RESET), window=32),
    "master": orx.with_master_weights(ranger()),
    "scaled up": scaled(8.0, slow_momentum=0.5),
    "scaled down": scaled(0.125),
    "compact": orx.lookahead(orx.radam(0.05), slow_momentum=0.5, compact=True),
    "compact, scaled": optax.chain(orx.lookahead(orx.radam(0.01), compact=True), optax.scale(5.0)),
    "compact master": orx.with_master_weights(ranger(compact=True), compact=True),
}
TX = optax.partition(GROUPS, {name: name for name in GROUPS})


def start():
    dtypes = {name: jnp.bfloat16 if "master" in name else np.float32 for name in GROUPS}
    params = {x: {"w": jnp.asarray(W, t), "b": jnp.asarray(W[0], t)} for x, t in dtypes.items()}
    return {"params": params, "opt_state": TX.init(params)}


def gradient(w):
    """Constant, so that a difference in rounding does not grow."""
    return jnp.cos(3.0 * jnp.arange(w.size)).reshape(w.shape)


def stepper(tx):
    @jax.jit
    def step(state):
        params = state["params"]
        updates, opt_state = tx.update(jax.tree.map(gradient, params), state["opt_state"], params)
        return {"params": optax.apply_updates(params, updates), "opt_state": opt_state}

    return step


_STEP = stepper(TX)


def train(state, steps, step=_STEP):
    for _ in range(steps):
        state = step(jax.device_get(state))
    return state


def run(folder, steps, state=None, step=_STEP, **options):
    with orx.Run(folder, state or start(), range(END), steps=steps, **options) as run:
        for _ in run:
            run.state = train(run.state, 1, step)
    return run


def flat(params):
    return np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(params)])


def stacked(params):
    return np.stack([flat(params[name]) for name in GROUPS])


def half_start(tx):
    params = {"w": jnp.asarray(W, jnp.bfloat16)}
    return {"params": params, "opt_state": tx.init(params)}


class Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(W, jnp.bfloat16))


def nnx_start():
    model = Model()
    tx = orx.with_master_weights(scaled(8.0, slow_momentum=0.5))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, jax.tree.map(gradient, nnx.state(model, nnx.Param)))


def sweep_start():
    """Two members, of which a later stage scales each by its own factor."""

    def member(factor):
        params = {"w": jnp.asarray(W, np.float32)}
        return {"params": params, "opt_state": scaled(factor).init(params)}

    return jax.vmap(member)(_FACTORS)


_FACTORS = np.float32([1, 8])


def sweep_step(state):
    return _sweep_step(state, _FACTORS)


_sweep_step = jax.jit(jax.vmap(lambda state, factor: stepper(scaled(factor))(state)))


def _store(name, state, for_flax):
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(state)))
    (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(for_flax))
    with ocp.CheckpointManager(FOLDER / f"{name}-orbax") as manager:
        manager.save(STOP, args=ocp.args.StandardSave(state))


if __name__ == "__main__":
    saved = run(FOLDER / "run", STOP, keep_last=1).state
    _store("state", saved, saved)
    eqx.tree_serialise_leaves(FOLDER / "state.eqx", saved)
    results = {
        "published": stacked(orx.load_params(FOLDER / "run")),
        "end": stacked(train(saved, END - STOP)["params"]),
    }

    after = optax.chain(orx.with_master_weights(ranger(0.2)), optax.scale(0.25))
    saved = run(FOLDER / "stage-after-master", STOP, half_start(after), stepper(after), keep_last=1)
    results["stage after master"] = flat(train(saved.state, END - STOP, stepper(after))["params"])

    saved = run(FOLDER / "sweep", STOP, sweep_start(), sweep_step, keep_last=1).state
    results["sweep"] = np.asarray(train(saved, END - STOP, sweep_step)["params"]["w"])

    pair = nnx_start()
    for done in range(1, END + 1):
        nnx_step(*pair)
        if done == STOP:
            _store("nnx", nnx.state(pair), nnx.to_pure_dict(nnx.state(pair)))
    results["nnx"] = flat(pair[0].w[...])
    np.savez(FOLDER / "results.npz", **results)
