"""The direction of rectified Adam."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, masks, schema
from optax_ranger._core.leaves import Leaves, cast, per_leaf, widest_float
from optax_ranger._transforms import moments
from optax_ranger._transforms.moments import Coefficients
from optax_ranger._transforms.rectifier import rectifier

# Merged leaves wait for one another's gradients, which for large ones would cost memory.
_MERGE_UP_TO = 2**16


@schema.state(
    "adam",
    count=schema.STATISTIC,
    mu=schema.MOMENT,
    nu=schema.MOMENT,
    nu_max=schema.MOMENT,
    weight_decay_count=schema.CLOCK,
)
class ScaleByRAdamState(NamedTuple):
    """The state of `scale_by_radam`."""

    count: jax.Array  # type: ignore[assignment]  # updates since the moments were zero
    mu: Any
    nu: Any
    nu_max: Any  # None without AMSGrad
    weight_decay_count: jax.Array  # all updates: a reset must not rewind a schedule


@per_leaf()
def _leaf(g: Any, m: Any, v: Any, v_max: Any, p: Any, c: Coefficients) -> tuple[Any, ...]:
    g = moments.in_working_dtype(g, m, v)
    c = c.like(g)
    new_m, v = moments.advance(g, m, v, c)
    v_max = None if v_max is None else jnp.maximum(v_max, v)
    u = moments.direction(g, new_m, v if v_max is None else v_max, p, c)
    return u, cast(new_m, m.dtype), v, v_max


def _rectified(c: Coefficients, tractable: jax.Array, r: jax.Array, skip: bool) -> Coefficients:
    """Scales Adam's step by `r`; before that is possible, makes the denominator 1."""
    size = jnp.where(tractable, r, 0 if skip else 1)
    return c._replace(
        mu=c.mu * size,
        gradient=None if c.gradient is None else c.gradient * size,
        nu=jnp.where(tractable, c.nu, 0),
        root=jnp.where(tractable, c.root, 1),
        eps=jnp.where(tractable, c.eps, 0),
        decay=jnp.where(tractable, c.decay, 0) if skip else c.decay,
    )


def scale_by_radam(
    b1: jax.typing.ArrayLike = 0.9,
    b2: jax.typing.ArrayLike = 0.999,
    eps: jax.typing.ArrayLike = 1e-8,
    eps_root: jax.typing.ArrayLike = 0.0,
    threshold: jax.typing.ArrayLike = 5.0,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    unrectified: str = "momentum",
    eps_before_correction: bool = False,
    mu_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `radam`, before the learning rate and its minus sign.

    It is `r_t·m̂ / (sqrt(v̂ + eps_root) + eps) + weight_decay·p` once `ρ_t >= threshold`, and
    `m̂ + weight_decay·p` until then (Liu et al., 2020, arXiv:1908.03265). The arguments are
    those of `radam`.

    Examples:
        >>> tx = orx.scale_by_radam()
        >>> direction, state = tx.update(jnp.array(3.0), tx.init(jnp.array(1.0)))
        >>> print(f"{direction:.3f}")
        3.000
    """
    moments.check_arguments(b1, b2, eps, eps_root, weight_decay, mask, mu_dtype)
    checks.hyperparameter("threshold", threshold, least=4)
    checks.choice("unrectified", unrectified, ("momentum", "skip"))

    def init(params: Any) -> ScaleByRAdamState:
        masks.flags("mask", mask, params)
        return ScaleByRAdamState(
            count=jnp.zeros((), jnp.int32),
            mu=moments.init_mu(params, mu_dtype),
            nu=moments.init_nu(params),
            nu_max=moments.init_nu(params) if amsgrad else None,
            weight_decay_count=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, ScaleByRAdamState]:
        leaves = Leaves(updates, params, state.mu)
        decayed = moments.decayed_leaves(weight_decay, mask, updates, params)
        count = optax.safe_increment(state.count)
        decay = moments.decay_at(weight_decay, state.weight_decay_count)
        c = moments.coefficients(count, b1, b2, eps, eps_root, decay, nesterov)
        if eps_before_correction:
            c = c._replace(eps=c.eps * jnp.sqrt(c.nu))
        tractable, r = rectifier(cast(count, widest_float()), moments.Rate.of(b2), threshold)
        c = _rectified(c, tractable, r, skip=unrectified == "skip")

        mu, nu, nu_max = leaves.of(state.mu), leaves.of(state.nu), leaves.of(state.nu_max)
        new, merging = {}, moments.in_one_vector(c)
        for i in leaves.trained:
            p = leaves.params[i] if decayed[i] else None
            own = merging if jnp.size(mu[i]) <= _MERGE_UP_TO else c
            new[i], mu[i], nu[i], nu_max[i] = _leaf(
                leaves.gradients[i], mu[i], nu[i], nu_max[i], p, own
            )
        return leaves.updates(new), ScaleByRAdamState(
            count=count,
            mu=leaves.tree(mu),
            nu=leaves.tree(nu),
            nu_max=leaves.tree(nu_max) if amsgrad else None,
            weight_decay_count=optax.safe_increment(state.weight_decay_count),
        )

    return optax.GradientTransformationExtraArgs(init, update)
