"""Combines stages, without adding a wrapper that the settings do not call for."""

import optax


def chain(*stages: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Like `optax.chain`, except that a single stage keeps its own state structure."""
    return optax.with_extra_args_support(stages[0]) if len(stages) == 1 else optax.chain(*stages)


def accumulated(
    tx: optax.GradientTransformationExtraArgs, batches: int, *, mean: bool
) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx` so that it accumulates the gradients of this many batches for each update."""
    if batches == 1:
        return tx
    wrapped = optax.MultiSteps(tx, batches, use_grad_mean=mean)
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)
