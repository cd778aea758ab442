"""Reaching the rate states inside whatever holds them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from optax_ranger._core import trees
from optax_ranger._rate.state import RateState
from optax_ranger._state import find


def _is_rate_state(node: Any) -> bool:
    return isinstance(node, RateState)


def _is_boundary(node: Any) -> bool:
    return isinstance(node, RateState) or trees.is_variable(node)


def plain(state: RateState) -> RateState:
    """`state` without NNX's wrappers."""
    if not trees.is_variable(state.decay_scale):
        return state
    return jax.tree.map(trees.unwrap, state, is_leaf=trees.is_variable)


def rate_states(state: Any) -> list[RateState]:
    """Every rate state in `state`, wrappers and all."""
    find.check_order(state)
    return list(filter(_is_rate_state, jax.tree.leaves(state, is_leaf=_is_boundary)))


def principal(states: list[RateState]) -> RateState:
    """The one that `status` reads: the first with a monitor, else the first."""
    return next((state for state in states if state.rate_settings.monitor), states[0])


def require(who: str, found: list[Any]) -> None:
    """Raises if no rate state was found."""
    if not found:
        raise ValueError(
            f"{who} found no learning-rate state. Pass the state of an optimizer made with "
            "radam, lamb, ranger, with_learning_rate or scale_by_lr_decay, or what holds it. "
            "To get one from a checkpoint, give load a fresh state as `like`."
        )


@functools.cache
def _jitted(transition: Callable[..., RateState]) -> Callable[..., RateState]:
    return jax.jit(transition, keep_unused=True)


def _restore_type(old: Any, new: Any) -> Any:
    """Places `new` as `old` was placed, so that the training step is not compiled again."""
    if isinstance(new, jax.core.Tracer) or not isinstance(old, jax.Array):
        return new
    if old.committed:
        return new if new.sharding == old.sharding else jax.device_put(new, old.sharding)
    return jax.device_put(jax.device_get(new)) if new.committed else new


def apply(
    who: str,
    state: Any,
    transition: Callable[..., RateState],
    arguments: Callable[[RateState], tuple[Any, ...]] = lambda _: (),
) -> Any:
    """`state` with `transition` applied to each rate state; NNX's variables are set in place."""
    find.check_order(state)
    nodes, treedef = jax.tree.flatten(state, is_leaf=_is_boundary)
    # All arguments are checked before anything is set in place.
    found = {i: arguments(node) for i, node in enumerate(nodes) if _is_rate_state(node)}
    require(who, list(found))
    rebuild = False
    for i, args in found.items():
        old = plain(nodes[i])
        new = jax.tree.map(_restore_type, old, _jitted(transition)(old, *args))
        if old is nodes[i]:
            nodes[i], rebuild = new, True
        else:
            variables = jax.tree.leaves(nodes[i], is_leaf=trees.is_variable)
            for variable, value in zip(variables, jax.tree.leaves(new), strict=True):
                variable.set_value(value)
    return jax.tree.unflatten(treedef, nodes) if rebuild else state
