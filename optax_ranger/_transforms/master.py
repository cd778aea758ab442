"""float32 master weights for 16-bit parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, schema
from optax_ranger._core.leaves import (
    Leaves,
    cast,
    dtype_of,
    is_trained,
    per_leaf,
    widen,
    working_dtype,
    zeros,
)


@schema.state(
    "master",
    inner_state=schema.INNER,
    master_weights=schema.weights("master", valid_if="has_master"),
    has_master=schema.PROGRESS,
)
class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`. Until `has_master`, the parameters stand in."""

    inner_state: Any
    master_weights: Any
    has_master: jax.Array


def check_outermost(who: str, inner_state: Any, params: Any) -> None:
    """Refuses master weights inside `who`, which would show them float32 and so disable them."""

    def is_master(node: Any) -> bool:
        return schema.has_role(node, "master")

    if any(map(is_master, jax.tree.leaves(inner_state, is_master))) and any(
        working_dtype(p) != dtype_of(p) for p in jax.tree.leaves(params)
    ):
        raise ValueError(
            f"with_master_weights cannot keep small steps from inside {who}. "
            f"Write with_master_weights({who}(...)) instead."
        )


@per_leaf()
def _leaf(u: Any, p: Any, master: Any) -> tuple[Any, Any]:
    u = cast(u, master.dtype)
    if p.dtype == master.dtype:
        return u, master + u
    master = master + u
    # XLA may drop a cast to 16 bits and back as excess precision, but never this.
    rounded = jax.lax.reduce_precision(master, 8, jnp.finfo(p.dtype).nmant)
    return cast(cast(rounded, p.dtype), master.dtype) - cast(p, master.dtype), master


def with_master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on a float32 copy of 16-bit parameters, so that small steps add up.

    Each update does `master += u` and returns `round(master) - p`, which takes the parameters to
    the rounded master weights (Micikevicius et al., 2018, arXiv:1710.03740). The copy is made at
    the first update, so weights loaded after `init` are honoured; from then on it is the copy
    that counts. Chain nothing that scales updates after it.

    Args:
        tx: The whole optimizer. It sees float32 gradients and parameters.

    Examples:
        >>> tx = orx.with_master_weights(optax.sgd(1e-3))
        >>> w = jnp.array(1.0, jnp.bfloat16)  # 1 - 0.001 is 1 in bfloat16
        >>> state = tx.init(w)
        >>> for _ in range(100):
        ...     update, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = optax.apply_updates(w, update)
        >>> print(f"{float(w):.2f}")
        0.90
    """
    checks.transformation("tx", tx)
    inner = optax.with_extra_args_support(tx)

    def init(params: Any) -> MasterWeightsState:
        master = zeros(params, working_dtype)
        return MasterWeightsState(inner.init(widen(params)), master, jnp.zeros((), bool))

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, MasterWeightsState]:
        checks.has_params("with_master_weights", params)

        def current(p: Any, master: Any) -> Any:
            if not is_trained(p) or dtype_of(p) == master.dtype:
                return cast(p, master.dtype)
            return jnp.where(state.has_master, master, cast(p, master.dtype))

        weights = jax.tree.map(current, params, state.master_weights)
        leaves = Leaves(updates, params, rows=True)
        steps, inner_state = leaves.through(inner, state.inner_state, weights, extra_args)
        master, new = leaves.of(weights), {}
        for i in leaves.trained:
            new[i], master[i] = _leaf(steps[i], leaves.params[i], master[i])
        return leaves.updates(new), MasterWeightsState(
            inner_state, leaves.tree(master), jnp.ones_like(state.has_master)
        )

    return optax.GradientTransformationExtraArgs(init, update)
