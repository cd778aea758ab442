"""The weights to evaluate, read out of an optimizer's state."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_ranger._core import trees
from optax_ranger._core.leaves import cast, dtype_of, is_trained
from optax_ranger._state import find
from optax_ranger._transforms.lookahead import LookaheadState
from optax_ranger._transforms.smoothing import SmoothParamsState


@jax.jit
def _choose(use_param: Any, param: Any, copy: Any) -> jax.Array:
    # A state under vmap or pmap has one flag for each entry of the leading axes.
    use_param = jnp.expand_dims(use_param, range(use_param.ndim, param.ndim))
    return jnp.where(use_param, param, cast(copy, dtype_of(param)))


def _overlay(who: str, params: Any, copies: list[tuple[Any, Any]]) -> Any:
    """`params` with each `(tree, unset)` of `copies` laid over it by path, unless `unset`."""
    leaves = dict(trees.leaves_with_paths(params))
    taken = set()
    for tree, unset in copies:
        for path, copy in trees.leaves_with_paths(tree):
            if path not in leaves or jnp.shape(leaves[path]) != jnp.shape(copy):
                raise ValueError(
                    f"{who}: the optimizer holds {trees.show(path)} of shape {jnp.shape(copy)}, "
                    "and params does not. Pass the parameters that it updates; a wrapper that "
                    "changes their structure, such as optax.flatten, cannot be seen through."
                )
            if path in taken:
                raise ValueError(
                    f"{who}: several optimizers in this state hold {trees.show(path)}. "
                    "Pass the state of one, with its params."
                )
            taken.add(path)
            if is_trained(copy):
                leaves[path] = _choose(unset, leaves[path], copy)
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values())


def slow_params(state: Any, params: Any = None) -> Any:
    """Lookahead's slow weights, which are the ones to evaluate and to publish.

    They are the parameters as they were right after the last sync (Zhang et al., 2019,
    arXiv:1907.08610). Parameters that no lookahead updates are returned as they are, so the same
    evaluation code serves every optimizer.

    Args:
        state: Anything that holds the optimizer's state: that state, a `TrainState`,
            `(params, opt_state)`, NNX's `(model, optimizer)`, or the dicts from `load`.
        params: The current parameters, or an NNX model. Not needed where `state` has them.

    Returns:
        A tree like the parameters; for an NNX model, an `nnx.State` for `nnx.update`.

    Examples:
        >>> tx = orx.ranger(0.1)
        >>> w = jnp.array(2.0)
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w)
        >>> w = optax.apply_updates(w, update)
        >>> print(f"{w:.1f} {orx.slow_params(state, w):.1f}")
        1.9 2.0
    """
    find.check_order(state)
    copies = [
        (found.slow_snapshot, trees.unwrap(found.since_sync) == 0)
        for found in find.find(state, LookaheadState)
    ]
    return _overlay("slow_params", find.params_of(state, params, "slow_params"), copies)


def smoothed_params(state: Any, params: Any = None) -> Any:
    """The running average of the parameters that `smooth_params` keeps.

    After update n it is `avg + max(rate, 9/(n + 9))·(p - avg)`, as in Marian (Junczys-Dowmunt et
    al., 2018, arXiv:1804.00344).

    Args:
        state: Anything that holds the optimizer's state, as for `slow_params`.
        params: If given, the average is returned in their structure and dtypes, and those
            that are not smoothed are returned as they are. Otherwise it is at least float32.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), orx.smooth_params())
        >>> w = jnp.array(2.0)
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w)
        >>> print(f"{orx.smoothed_params(state):.1f}")
        1.1
    """
    found = find.find(state, SmoothParamsState)
    if not found:
        raise ValueError("This state holds no average: end the chain with smooth_params().")
    if params is None and len(found) == 1:
        return jax.tree.map(trees.unwrap, found[0].smoothed, is_leaf=trees.is_variable)
    copies = [(x.smoothed, trees.unwrap(x.smoothed_count) == 0) for x in found]
    return _overlay("smoothed_params", find.params_of(state, params, "smoothed_params"), copies)
