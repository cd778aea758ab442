"""Reading a few elements of Adam's updates, without storing the updates.

XLA stores a quotient that two kernels read, so merely looking at an update would cost a copy of the
weights. Instead the step is traced twice. Of the first, only the elements that are read are ever
computed, and the second waits for those.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import optax

from optax_ranger._core import schema, xla
from optax_ranger._core.effects import calls_back
from optax_ranger._core.leaves import Leaves, is_gradient
from optax_ranger._core.rows import RowGradient
from optax_ranger._core.trees import PyTree
from optax_ranger._transforms.moments import Moments
from optax_ranger._transforms.radam import ScaleByRAdamState
from optax_ranger._transforms.scaling.probes import Probes

_Scalars = TypeVar("_Scalars")
_Kept = TypeVar("_Kept")


def _is_adam(node: object) -> bool:
    return isinstance(node, ScaleByRAdamState | optax.ScaleByAdamState)


def _has_only_adam(state: optax.OptState) -> bool:
    """Whether all moments are plain Adam's. Other steps are dear to repeat, or need no trial."""

    def has_moments(node: object) -> bool:
        found = schema.of(node)
        return found is not None and any(x.per_parameter for x in found.fields.values())

    stages = list(filter(has_moments, jax.tree.leaves(state, has_moments)))
    return bool(stages) and all(map(_is_adam, stages))


def _trial_steps(
    inner: optax.GradientTransformationExtraArgs,
    state: optax.OptState,
    leaves: Leaves,
    extra: Mapping[str, object],
) -> dict[int, jax.Array] | None:
    """The trained leaves' updates, to be read before the real step; None if that is no gain."""
    is_dense = not any(isinstance(g, RowGradient) for g in leaves.gradients)
    is_traced = any(
        isinstance(g, jax.core.Tracer) for g in jax.tree.leaves((state, leaves.gradients))
    )
    if not (is_traced and is_dense and _has_only_adam(state)):
        return None

    @jax.jit
    def trial() -> dict[int, jax.Array]:
        found, _ = leaves.through(inner, state, leaves.unflatten(leaves.params), extra)
        return {i: found[i] for i in leaves.trained}

    return None if calls_back(trial.trace().jaxpr.effects) else trial()


def _waiting(
    state: optax.OptState, leaves: Leaves, read: Mapping[int, jax.Array]
) -> optax.OptState:
    """`state`, in which each leaf's moments wait for what was `read` of its trial update."""
    paths = jax.tree.leaves_with_path(leaves.unflatten(leaves.gradients), is_gradient)
    by_path = {paths[i][0]: x for i, x in read.items()}

    def leaf(path: tuple[object, ...], x: jax.Array) -> jax.Array:
        return xla.after(by_path[path], x) if path in by_path else x

    def stage(node: PyTree) -> PyTree:
        if not _is_adam(node):
            return node
        names = [name for name in Moments._fields if hasattr(node, name)]
        return node._replace(**{x: jax.tree.map_with_path(leaf, getattr(node, x)) for x in names})

    return jax.tree.map(stage, state, is_leaf=_is_adam)


def through(
    inner: optax.GradientTransformationExtraArgs,
    state: optax.OptState,
    leaves: Leaves,
    extra: Mapping[str, object],
    probed: Probes,
    step: Callable[[int, jax.Array, _Scalars], tuple[jax.Array, _Kept]],
    scalars: _Scalars,
) -> tuple[dict[int, jax.Array], dict[int, _Kept], optax.OptState]:
    """A stage's noted updates, what it keeps for each leaf, and the state of `inner`.

    `step(i, u, scalars)` makes the first two of the inner update `u`. All that it keeps must depend
    on `scalars`, through which it is made to wait.
    """
    trial = _trial_steps(inner, state, leaves, extra) or {}
    noted = {i: probed.note(i, step(i, u, scalars)[0]) for i, u in trial.items()}
    params, updates, kept = leaves.unflatten(leaves.params), {}, {}
    steps, state = leaves.through(inner, _waiting(state, leaves, noted), params, extra)
    for i in leaves.trained:
        if i in noted:
            updates[i], kept[i] = step(i, steps[i], xla.after(noted[i], scalars))
        else:
            update, kept[i] = step(i, steps[i], scalars)
            updates[i] = probed.passing(i, update)
    return updates, kept, state
