"""The kinds of state. Each step depends on the state, the batch and the key, and on their order."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import optax_ranger as orx
from benchmarks import toy


class Kind(NamedTuple):
    """`create()` gives a fresh state, and `step(state, x, key)` the next one and its loss."""

    create: Callable
    step: Callable
    has_decay: bool = False


def _loss(w, x, key):
    return 1 + jnp.mean((x * jax.random.uniform(key, minval=0.9) - w) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def _descend(w, x, key):
    loss, grad = jax.value_and_grad(_loss)(w, x, key)
    return w - 0.1 * grad, loss


def _sharded():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(np.zeros(8, np.float32), jax.NamedSharding(mesh, jax.P("data")))


def _mixed():
    # A mask that has always held an infinity must raise no alarm.
    return {"w": np.zeros(2, np.float32), "rng": [jax.random.key(1), "text"], "mask": -np.inf}


def _mixed_step(state, x, key):
    w, loss = _descend(jnp.array(state["w"]), x, state["rng"][0])
    state["w"][:] = w  # in place, while a save may be under way
    return {**state, "rng": [jax.random.fold_in(state["rng"][0], 1), "text"]}, loss


_DECAY = orx.LRDecay(0.5, when=[orx.OnStall(1), orx.OnEpochEnd(1)])
_RANGER = orx.ranger(0.1, sync_period=3, lr_decay=_DECAY)
_SGD = optax.sgd(0.1)


def _train_state():
    return TrainState.create(apply_fn=None, params=jnp.zeros(2), tx=_RANGER)


@jax.jit
def _train_state_step(state, x, key):
    loss, grads = jax.value_and_grad(_loss)(state.params, x, key)
    updates, opt_state = state.tx.update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state), loss


class _Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros(2))


def _nnx():
    model = _Model()
    return model, nnx.Optimizer(model, _SGD, wrt=nnx.Param)


@nnx.jit
def _nnx_update(model, optimizer, x, key):
    loss, grads = nnx.value_and_grad(lambda model: _loss(model.w[...], x, key))(model)
    optimizer.update(model, grads)
    return loss


def bits(state):
    return toy.bits(nnx.state(state) if isinstance(state, tuple) else _without_text(state))


def _without_text(state):
    return jax.tree.map(lambda x: np.array(list(x.encode())) if isinstance(x, str) else x, state)


KINDS = {
    "one donated array": Kind(lambda: jnp.zeros(2), _descend),
    "sharded": Kind(_sharded, _descend),
    "NumPy, a key, text and an infinity": Kind(_mixed, _mixed_step),
    "NNX": Kind(_nnx, lambda state, x, key: (state, _nnx_update(*state, x, key))),
    "Ranger with decays": Kind(_train_state, _train_state_step, has_decay=True),
}
