"""Adam's moments and the direction made of them, shared by RAdam and LAMB."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ranger._core import checks, masks
from optax_ranger._core.leaves import cast, real_dtype, widest_float, working_dtype, zeros

# Stands in for a rate of 0, whose logarithm would put NaN into gradients.
_SMALLEST_RATE = 1e-30


class Rate(NamedTuple):
    """The decay rate `b` of an average, in the two forms that keep their digits as b nears 1."""

    complement: Any  # 1 - b
    alpha: Any  # -log(b)

    @classmethod
    def of(cls, b: Any) -> "Rate":
        """A Python number is converted on the host, before it is rounded to float32."""
        if not isinstance(b, jax.Array):
            return cls(1 - float(b), -math.log(max(float(b), _SMALLEST_RATE)))
        b = jnp.maximum(cast(b, widest_float()), _SMALLEST_RATE)
        return cls(1 - b, -jnp.where(b > 0.5, jnp.log1p(jnp.maximum(b, 0.5) - 1), jnp.log(b)))

    def correction(self, t: jax.Array) -> jax.Array:
        """`1 - b**t`."""
        return -jnp.expm1(-t * self.alpha)


class Coefficients(NamedTuple):
    """A step's scalars: `u = (mu·m + gradient·g) / (sqrt(nu·v + root) + eps) + decay·p`.

    Bias corrections, the rectifier and the unrectified case are all folded into these, so that
    each leaf is one expression with no select.
    """

    mu_step: Any
    nu_step: Any
    mu: Any
    nu: Any
    root: Any
    eps: Any
    decay: Any
    gradient: Any = None

    def like(self, leaf: jax.Array) -> "Coefficients":
        """In the dtypes in which each meets a leaf of `leaf`'s working dtype."""
        dtype = working_dtype(leaf)
        on_magnitudes = ("nu_step", "nu", "root", "eps")
        return self._replace(
            **{
                name: cast(value, real_dtype(dtype) if name in on_magnitudes else dtype)
                for name, value in self._asdict().items()
                if value is not None
            }
        )


def coefficients(
    count: jax.Array, b1: Any, b2: Any, eps: Any, eps_root: Any, decay: Any, nesterov: bool = False
) -> Coefficients:
    """Adam's coefficients at update `count`, from 1."""
    t = cast(count, widest_float())
    first, second = Rate.of(b1), Rate.of(b2)
    mu, gradient = 1 / first.correction(t), None
    if nesterov:
        mu, gradient = (1 - first.complement) / first.correction(t + 1), first.complement * mu
    nu = 1 / second.correction(t)
    values = Coefficients(
        first.complement, second.complement, mu, nu, eps_root, eps, decay, gradient
    )
    return jax.tree.map(lambda x: cast(x, t.dtype), values)


@jax.jit
def in_one_vector(c: Coefficients) -> Coefficients:
    """The same values, which a GPU then reads from one vector.

    XLA's GPU backend merges kernels of one shape that share an operand, unless that is a scalar.
    So the leaves that are given these take a few launches between them instead of one each.
    """
    values, treedef = jax.tree.flatten(c)
    vector = jax.lax.platform_dependent(
        jnp.stack(values), cuda=jax.lax.optimization_barrier, default=lambda vector: vector
    )
    return jax.tree.unflatten(treedef, list(vector))


def _is_float_dtype(dtype: Any) -> bool:
    try:
        return jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        return False


def check_arguments(
    b1: Any, b2: Any, eps: Any, eps_root: Any, weight_decay: Any, mask: Any, mu_dtype: Any
) -> None:
    """Checks the arguments that RAdam and LAMB have in common."""
    checks.hyperparameter("b1", b1, least=0, below=1)
    checks.hyperparameter("b2", b2, least=0, below=1)
    checks.hyperparameter("eps", eps, least=0)
    checks.hyperparameter("eps_root", eps_root, least=0)
    if not callable(weight_decay):
        checks.hyperparameter("weight_decay", weight_decay, least=0)
    masks.check_mask("mask", mask)
    if isinstance(mu_dtype, jax.Array):
        raise checks.static_args_error("mu_dtype", mu_dtype)
    if mu_dtype is not None and not _is_float_dtype(mu_dtype):
        raise ValueError(f"mu_dtype must be a floating-point dtype or None, got {mu_dtype!r}.")


def init_mu(params: Any, mu_dtype: Any) -> Any:
    """First moments of zero. Complex ones stay complex whatever `mu_dtype` is."""
    return zeros(
        params, lambda p: working_dtype(p) if mu_dtype is None or jnp.iscomplexobj(p) else mu_dtype
    )


def init_nu(params: Any) -> Any:
    """Second moments of zero."""
    return zeros(params, lambda p: real_dtype(working_dtype(p)))


def squared_magnitude(x: jax.Array) -> jax.Array:
    """`|x|²`, real for complex `x`."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def in_working_dtype(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
    """The gradient in the precision of the second moment, which `init` took from the parameter."""
    return cast(g, m.dtype if jnp.iscomplexobj(m) else v.dtype)


def advance(g: jax.Array, m: jax.Array, v: jax.Array, c: Coefficients) -> tuple[Any, Any]:
    """The moments after the gradient `g`."""
    # Not b·v + (1 - b)·g²: in float32 those two weights miss a sum of 1 by up to 0.3% of 1 - b.
    m = cast(m, g.dtype)
    return m + c.mu_step * (g - m), v + c.nu_step * (squared_magnitude(g) - v)


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a slope of 0 at 0: a zero gradient must not put NaN in `jax.grad`."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    root = sqrt(primals[0])
    return root, tangents[0] * jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0)


def direction(g: Any, m: jax.Array, v: jax.Array, p: Any, c: Coefficients) -> jax.Array:
    """The formula of `Coefficients`. `p` is None for a leaf without weight decay."""
    numerator = c.mu * m if c.gradient is None else c.mu * m + c.gradient * g
    u = numerator / cast(sqrt(c.nu * v + c.root) + c.eps, m.dtype)
    return u if p is None else u + c.decay * cast(p, m.dtype)


def decay_at(weight_decay: Any, updates_done: jax.Array) -> Any:
    """The weight decay of the next update."""
    return weight_decay(updates_done) if callable(weight_decay) else weight_decay


def decayed_leaves(weight_decay: Any, mask: Any, updates: Any, params: Any) -> list[bool]:
    """Whether each leaf has weight decay."""
    selected = masks.flags("mask", mask, updates)
    # An array counts as a decay even if it is 0, since under jit that cannot be known.
    if not (callable(weight_decay) or isinstance(weight_decay, jax.Array) or weight_decay):
        return [False] * len(selected)
    if params is None:
        raise ValueError(
            "weight_decay needs params: call update(grads, state, params). With "
            "optax.inject_hyperparams and no decay, static_args=['weight_decay'] does too."
        )
    return selected
