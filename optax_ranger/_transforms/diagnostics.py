"""Recording the norms of the gradients, the updates and the parameters."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, schema, trees, xla
from optax_ranger._core.leaves import Leaves, is_trained
from optax_ranger._transforms import global_norm

NORMS = ("grad_norm", "update_norm", "param_norm")


@schema.state(
    "diagnostics",
    inner_state=schema.INNER,
    grad_norm=schema.DIAGNOSTIC,
    update_norm=schema.DIAGNOSTIC,
    param_norm=schema.DIAGNOSTIC,
    leaf_norms=schema.DIAGNOSTIC,
)
class DiagnosticsState(NamedTuple):
    """The state of `with_diagnostics`. The keys of `leaf_norms` are like "grad_norm/PATH"."""

    inner_state: optax.OptState
    grad_norm: jax.Array
    update_norm: jax.Array
    param_norm: jax.Array
    leaf_norms: dict[str, jax.Array] | None


def _paths(params: optax.Params) -> dict[trees.Path, str]:
    return {path: trees.show(path) for path, p in trees.leaves_with_paths(params) if is_trained(p)}


def _squares(
    measured: Mapping[str, optax.Params], paths: Iterable[trees.Path], state: jax.Array
) -> dict[str, dict[trees.Path, jax.Array]]:
    """The sums of squares in each of the `measured` trees, by leaf."""
    leaves = {name: dict(trees.leaves_with_paths(tree)) for name, tree in measured.items()}
    found: dict[str, dict[trees.Path, jax.Array]] = {name: {} for name in measured}
    for path in paths:
        own = {name: x[path] for name, x in leaves.items() if is_trained(x.get(path))}
        for name, total in zip(own, global_norm.squares(*own.values()), strict=True):
            found[name][path] = global_norm.of_all_shards(total, state)
    return found


def with_diagnostics(
    tx: optax.GradientTransformation, *, per_leaf: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Records the global norms of each step's gradients, updates and parameters.

    `diagnostics` reads them as `grad_norm`, `update_norm` and `param_norm`. They are float32, and
    0 before the first step. The parameters' norm is the one before the update. Recording changes
    no update, though XLA may round the last bit differently, as after any change to a jitted step.
    Put it outside `skip_spikes`, so that it also records the steps that are skipped.

    Args:
        tx: The whole optimizer.
        per_leaf: Whether to record the three norms of every parameter too, as `grad_norm/PATH` and
            so on.

    Examples:
        >>> tx = orx.with_diagnostics(optax.sgd(0.1))
        >>> w = jnp.array([6.0, 8.0])
        >>> update, state = tx.update(jnp.array([3.0, 4.0]), tx.init(w), w)
        >>> {name: round(float(x), 3) for name, x in orx.diagnostics(state).items()}
        {'grad_norm': 5.0, 'param_norm': 10.0, 'update_norm': 0.5}
    """
    from optax_ranger._core import rewrite

    checks.transformation("tx", tx)
    checks.switch("per_leaf", per_leaf)
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> DiagnosticsState:
        def zero() -> jax.Array:
            return jnp.zeros((), jnp.float32)

        paths = _paths(params).values()
        leaf_norms = {f"{name}/{path}": zero() for name in NORMS for path in paths}
        return DiagnosticsState(
            inner.init(params), zero(), zero(), zero(), leaf_norms if per_leaf else None
        )

    def update(
        updates: optax.Updates,
        state: DiagnosticsState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, DiagnosticsState]:
        checks.has_params("with_diagnostics", params)
        Leaves(updates, params)  # It refuses a RowGradient, whose rows may repeat.
        paths = _paths(params)

        step = rewrite.Step(lambda: inner.update(updates, state.inner_state, params, **extra_args))
        measured = updates, step.updates(after=state.param_norm), params
        squares = _squares(dict(zip(NORMS, measured, strict=True)), paths, state.grad_norm)
        grad_norm, update_norm, param_norm = (global_norm.norm(squares[x].values()) for x in NORMS)
        # The parameters are then read before they are replaced, and so need no copy.
        steps = step.updates(after=update_norm + param_norm)

        leaf_norms = None
        if per_leaf:
            leaf_norms = {
                f"{name}/{text}": global_norm.norm([found[path]] if path in found else [])
                for name, found in squares.items()
                for path, text in paths.items()
            }
        recorded = jax.tree.map(
            lambda old, new: xla.overwrite(old, new, never=param_norm < 0),
            state[1:],
            (grad_norm, update_norm, param_norm, leaf_norms),
        )
        return steps, DiagnosticsState(step.state, *recorded)

    return optax.GradientTransformationExtraArgs(init, update)
