"""Keras's Adam and per-tensor clipping, which differ from Optax's, built from Optax's parts."""

import math

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core.leaves import cast, is_trained, widest_float, working_dtype


def scale_by_adam(b1: float, b2: float, eps: float, amsgrad: bool) -> optax.GradientTransformation:
    """Adam with `eps` added, and AMSGrad's maximum taken, before the bias correction of `v`."""
    log_b2 = math.log(b2) if b2 else -math.inf
    uncorrected = optax.scale_by_amsgrad(b1, b2, eps, bias_correction_nu=False)

    def update(
        updates: optax.Updates, state: optax.ScaleByAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        root = jnp.sqrt(-jnp.expm1((cast(state.count, widest_float()) + 1) * log_b2))
        if amsgrad:
            new, state = uncorrected.update(updates, state)
            new = optax.tree.scale(root, new)
        else:
            new, state = optax.scale_by_adam(b1, b2, eps / root).update(updates, state)
        return new, state

    return optax.GradientTransformation(
        (uncorrected if amsgrad else optax.scale_by_adam()).init, update
    )


def clip_each_norm(max_norm: float) -> optax.GradientTransformation:
    """Clips the norm of each leaf by itself."""

    def clip(g: jax.Array) -> jax.Array:
        if not is_trained(g):
            return g
        wide = cast(g, working_dtype(g))
        return cast(optax.projections.projection_l2_ball(wide, max_norm), g.dtype)

    return optax.stateless(lambda updates, _: jax.tree.map(clip, updates))
