"""RAdam's variance rectification, in a form that keeps its digits in float32.

The paper's `ρ_t = ρ_∞ - 2t·b2^t / (1 - b2^t)` subtracts two numbers near `2 / (1 - b2)` to get
one near `t`. With `α = -log(b2)` and Langevin's function `L(y) = coth y - 1/y`, the same value
is `ρ_t = t + L(α/2) - t·L(tα/2)`, which does not cancel while `tα` is small.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ranger._core.leaves import cast
from optax_ranger._transforms.moments import Beta


def _langevin(y: jax.Array) -> jax.Array:
    """`coth y - 1/y` for `y <= 1`, by its continued fraction."""
    terms = 9 if y.dtype == jnp.float64 else 5
    denominator: float | jax.Array = 2.0 * terms + 1
    for k in range(terms - 1, 0, -1):
        denominator = 2.0 * k + 1 + y * y / denominator
    return y / denominator


def rectifier(t: jax.Array, b2: Beta, threshold: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Whether `ρ_t >= threshold`, and `r_t`, which has a meaning only if so."""
    alpha, complement = cast(b2.alpha, t.dtype), cast(b2.complement, t.dtype)
    rho_inf = 2 / complement - 1
    x = t * alpha
    early = x < 2
    # Each form is fed harmless values where the other is used, to keep NaN out of gradients.
    shortfall = t * _langevin(jnp.minimum(x, 2) / 2) - _langevin(jnp.minimum(alpha, 2) / 2)
    late_x = jnp.where(early, 2, x)
    late = rho_inf + 2 * t * jnp.exp(-late_x) / jnp.expm1(-late_x)

    def rho_minus(k: int | jax.Array) -> jax.Array:
        # t - k comes first: ρ_5 is a hair below 5, and would round up to it.
        return jnp.where(early, (t - k) - shortfall, late - k)

    tractable = (rho_minus(cast(threshold, t.dtype)) >= 0) & (rho_minus(4) > 0)
    excess = jnp.where(tractable, rho_minus(4), 1)
    limit = jnp.where(tractable, rho_inf - 4, 1)
    squared = (excess / limit) * ((excess + 2) / (limit + 2)) * ((limit + 4) / (excess + 4))
    return tractable, jnp.sqrt(squared)
