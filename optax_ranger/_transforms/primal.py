"""Generalized primal averaging: a lookahead that syncs a little at every update.

The paper keeps an iterate z and its average x, and the parameters y lie between them. Any two give
the third, and x turns out to be a running average of y. So only that is stored, and it follows
wherever the parameters really go.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ranger._core import checks, schema, xla
from optax_ranger._core.leaves import (
    Leaves,
    cast,
    is_trained,
    map_numeric,
    per_leaf,
    widen,
    widest_float,
    working_dtype,
    zeros,
)
from optax_ranger._transforms.master import check_outermost
from optax_ranger._transforms.moments import Beta
from optax_ranger._transforms.scaling import handling, preview, probes, table


def _averaged(p: jax.Array, old: jax.Array, share: jax.Array) -> jax.Array:
    """x, once it has taken in the parameters. Before the first update, it is the parameters."""
    p = cast(p, old.dtype)
    if not is_trained(old):
        return p
    return jnp.where(share == 0, p, old + cast(share, old.dtype) * xla.shareable(p - old))


def _decode(old: jax.Array, at: schema.Context) -> jax.Array:
    return _averaged(jnp.asarray(at.param), old, at.field("newest_share"))


def _encode(x: jax.Array, at: schema.Context) -> jax.Array:
    if not is_trained(x):
        return cast(x, at.dtype)
    x, p, share = (cast(value, at.dtype) for value in (x, at.param, at.field("newest_share")))
    return p + (x - p) / jnp.where(share == 1, 1, 1 - share)


@schema.state(
    "primal averaging",
    inner_state=schema.INNER,
    earlier_average=schema.weights("slow", valid_if="newest_share").encoded(
        schema.Codec(_decode, _encode, needs_param=True, stores_weights=True)
    ),
    newest_share=schema.PROGRESS,
    probes=schema.PROBES,
)
class PrimalAveragingState(NamedTuple):
    """The state of `primal_averaging`. `slow_params` reads the average from it."""

    inner_state: optax.OptState
    earlier_average: optax.Params  # x as it was before the last update
    newest_share: jax.Array  # the weight that the parameters have in the next x, or 0 at first
    probes: jax.Array


class _Coefficients(NamedTuple):
    """`x += share·(y - x)`, and then `y += step·u + lead·(y - x)`."""

    share: jax.Array
    step: jax.Array
    lead: jax.Array


@per_leaf()
def _step(
    u: jax.Array, p: jax.Array, old: jax.Array, c: _Coefficients, gain: jax.Array
) -> xla.Pair:
    x = _averaged(p, old, c.share)
    u, y, step, lead, gain = (cast(value, x.dtype) for value in (u, p, c.step, c.lead, gain))
    return step * u + (gain * lead) * (y - x), x


def _check_no_slow_weights(inner_state: optax.OptState) -> None:
    """A stage with slow weights must see the weights that it moves, and here it would not see z."""

    def has_slow_weights(node: object) -> bool:
        return bool((found := schema.of(node)) and found.keeps("slow"))

    if any(map(has_slow_weights, jax.tree.leaves(inner_state, has_slow_weights))):
        raise ValueError(
            "primal_averaging takes the place of a lookahead or another average, and cannot wrap "
            "one. Give it the fast optimizer: radam instead of ranger, for example."
        )


def primal_averaging(
    tx: optax.GradientTransformation, mu_x: ArrayLike = 0.99, mu_y: ArrayLike = 0.7
) -> optax.GradientTransformationExtraArgs:
    """Generalized primal averaging (GPA) around any optimizer: a lookahead with no period.

    With `u` the update of `tx`, and both `z` and `x` starting from the parameters:

        z += u
        x = mu_x·x + (1 - mu_x)·z
        p = mu_y·x + (1 - mu_y)·z

    Defazio et al., 2025, "Smoothing DiLoCo with Primal Averaging for Faster Training of LLMs",
    arXiv:2512.17131. Evaluate `slow_params(state, params)`, which is `x`. The state has 4 bytes a
    parameter more than that of `tx`. Later stages of a chain may scale its updates.

    Args:
        tx: The optimizer, with its learning rate and its schedule. It sees the parameters `p`, and
            must keep no slow weights of its own.
        mu_x: The decay rate of the average, which reaches back about `1/(1 - mu_x)` updates.
        mu_y: How far the parameters lie from `z` toward the average, from 0 to below 1.

    Examples:
        >>> tx = orx.primal_averaging(optax.sgd(1.0), mu_x=0.9, mu_y=0.5)
        >>> w = jnp.array(2.0)
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w)
        >>> w = optax.apply_updates(w, update)
        >>> print(f"{w:.2f} {orx.slow_params(state, w):.2f}")  # z is 1
        1.45 1.90
    """
    checks.transformation("tx", tx)
    checks.hyperparameter("mu_x", mu_x, least=0, below=1)
    checks.hyperparameter("mu_y", mu_y, least=0, below=1)
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> PrimalAveragingState:
        inner_state, average = inner.init(widen(params)), zeros(params, working_dtype)
        check_outermost("primal_averaging", inner_state, params)
        _check_no_slow_weights(inner_state)
        share = jnp.zeros((), widest_float())
        return PrimalAveragingState(inner_state, average, share, table.init(average))

    def update(
        updates: optax.Updates,
        state: PrimalAveragingState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PrimalAveragingState]:
        checks.has_params("primal_averaging", params)
        checks.state_class("primal_averaging", state, PrimalAveragingState)
        leaves, share = Leaves(updates, params, rows=True), jnp.asarray(state.newest_share)
        of_x, of_y = (cast(Beta.of(mu).complement, share.dtype) for mu in (mu_x, mu_y))
        pull = (1 - of_y) * of_x
        c = xla.stored(_Coefficients(share, step=of_y + pull, lead=pull / of_y))
        probed = probes.Probes(state.probes, leaves, state.earlier_average, handling.MEMORY)
        gains = probed.by_leaf(probed.reading.now.gain)
        average = leaves.flatten(state.earlier_average)

        def step(i: int, u: jax.Array, c: _Coefficients) -> xla.Pair:
            return _step(u, leaves.params[i], average[i], c, gains[i])

        new, kept, inner_state = preview.through(
            inner, state.inner_state, leaves, extra_args, probed, step, c
        )
        for i in leaves.others():  # A frozen leaf has an average too, which comes to rest on it.
            kept[i] = map_numeric(lambda p, x: _averaged(p, x, share), leaves.params[i], average[i])
        averages = leaves.unflatten([kept[i] for i in range(len(average))])
        return leaves.updates(new), PrimalAveragingState(
            inner_state, averages, of_x / c.step, probed.stored()
        )

    return optax.GradientTransformationExtraArgs(init, update)
