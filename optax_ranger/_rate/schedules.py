"""Schedules of other tools that Optax does not have."""

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks
from optax_ranger._core.leaves import cast, widest_float


def warmup_linear_decay_schedule(
    peak_value: float, total_steps: int, warmup_proportion: float = 0.1, end_value: float = 0.0
) -> optax.Schedule:
    """The schedule of TensorFlow Addons' `RectifiedAdam`: linearly up, then linearly down.

    At update `t = count + 1`, with `W = total_steps·warmup_proportion` and
    `D = max(total_steps - W, 1)`, it is `peak·t/W` up to W and then
    `peak + (end - peak)·min(t - W, D)/D`. BERT was trained with this shape (Devlin et al., 2019,
    arXiv:1810.04805).

    Args:
        peak_value: The rate at the end of the warm-up.
        total_steps: The update at which `end_value` is reached.
        warmup_proportion: The share of `total_steps` spent warming up.
        end_value: The rate from `total_steps` on.

    Examples:
        >>> schedule = orx.warmup_linear_decay_schedule(1.0, total_steps=100)
        >>> [round(float(schedule(count)), 2) for count in (0, 9, 54, 99)]
        [0.1, 1.0, 0.5, 0.0]
    """
    checks.number("peak_value", peak_value, least=0)
    checks.number("total_steps", total_steps, above=0)
    checks.number("warmup_proportion", warmup_proportion, least=0, most=1)
    checks.number("end_value", end_value, least=0)

    def schedule(count: jax.typing.ArrayLike) -> jax.Array:
        t, peak, total, proportion, end = _floats(
            count, peak_value, total_steps, warmup_proportion, end_value
        )
        t, rise = t + 1, total * proportion
        fall = jnp.maximum(total - rise, 1)
        left = jnp.maximum(fall - (t - rise), 0) / fall
        return jnp.where(t <= rise, peak * t / jnp.maximum(rise, 1), end + (peak - end) * left)

    return schedule


def inverse_sqrt_schedule(
    peak_value: float, timescale: float, start: float | None = None
) -> optax.Schedule:
    """Marian's `lr-decay-inv-sqrt`: constant, then falling as one over the square root.

    At progress `p` it is `peak·sqrt(timescale / (timescale + max(p - start, 0)))`. With a
    `Warmup` of the same length it is the Transformer's schedule (Vaswani et al., 2017,
    arXiv:1706.03762).

    Args:
        peak_value: The rate up to `start`.
        timescale: The rate has halved three timescales after `start`.
        start: Where the fall begins; `timescale` by default.

    Examples:
        >>> schedule = orx.inverse_sqrt_schedule(1.0, 100)
        >>> [round(float(schedule(count)), 2) for count in (0, 100, 400)]
        [1.0, 1.0, 0.5]
    """
    checks.number("peak_value", peak_value, least=0)
    checks.number("timescale", timescale, above=0)
    begin = timescale if start is None else start
    checks.number("start", begin)

    def schedule(count: jax.typing.ArrayLike) -> jax.Array:
        p, peak, scale, since = _floats(count, peak_value, timescale, begin)
        return peak * jnp.sqrt(scale / (scale + jnp.maximum(p - since, 0)))

    return schedule


def _floats(*values: jax.typing.ArrayLike) -> list[jax.Array]:
    # Python's integers go through float, since counts of tokens overflow int32.
    return [cast(float(x) if isinstance(x, int) else x, widest_float()) for x in values]
