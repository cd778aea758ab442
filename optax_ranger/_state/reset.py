"""Resetting an optimizer's memory of gradients, and nothing else."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_ranger._core import schema

# Optax's states that hold progress or settings, with those of their fields that do not.
_OPTAX_RESET_FIELDS = {
    "ApplyEvery": (),
    "ApplyIfFiniteState": ("inner_state",),
    "ConditionallyMaskState": ("inner_state",),
    "ConditionallyTransformState": ("inner_state",),
    "InjectHyperparamsState": ("inner_state",),
    "InjectStatefulHyperparamsState": ("inner_state",),
    "MultiStepsState": ("inner_opt_state",),
    "ReduceLROnPlateauState": (),
    "ScaleByScheduleState": (),
    "WeightDecaySchedule": (),
}


def _reset_fields(node: Any) -> tuple[str, ...] | None:
    if found := schema.of(node):
        return tuple(n for n, field in found.fields.items() if field.holds in ("memory", "inner"))
    return _OPTAX_RESET_FIELDS.get(type(node).__name__)


def reset_if(condition: jax.Array, state: Any, fresh: Any) -> Any:
    """`fresh` if `condition` holds, else `state`; progress and settings always stay."""

    def choose(old: Any, new: Any) -> Any:
        fields = _reset_fields(old)
        if fields is None:
            # A select is exact for inf, bools and keys, where blending by 0 and 1 is not.
            # `fresh` has None where it was made from gradients that leave a parameter out.
            return jnp.where(condition, jnp.zeros_like(old) if new is None else new, old)
        return old._replace(
            **{name: reset_if(condition, getattr(old, name), getattr(new, name)) for name in fields}
        )

    return jax.tree.map(choose, state, fresh, is_leaf=lambda node: _reset_fields(node) is not None)
