"""Reading the copies of the parameters that stages keep: slow, master and smoothed weights."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._core import schema, trees
from optax_ranger._core.leaves import sharded_like
from optax_ranger._core.trees import Leaf, Path
from optax_ranger._state.outline import Outline, Shape, Stage

Copy = tuple[Stage, str, Path]  # a stage, its field, and a parameter's path

SEVERAL_OPTIMIZERS = (
    "several optimizers in this state hold parameters like these. Pass the state of one, with its "
    "params."
)


def _spread(scalar: jax.Array, ndim: int) -> jax.Array:
    """A stage's number, which has the leading axes of `vmap` or `pmap`, for use with a leaf."""
    return scalar[(..., *[None] * (ndim - scalar.ndim))] if np.ndim(scalar) else scalar


@jax.jit
def _select(flag: jax.Array, copy: jax.Array, param: jax.Array) -> jax.Array:
    dtype = max(copy.dtype, param.dtype, key=lambda dtype: dtype.itemsize)
    return jnp.where(_spread(flag, copy.ndim).astype(bool), copy.astype(dtype), param.astype(dtype))


def master_of(stage: Stage, rest: Path) -> Copy | None:
    """The master weight that `stage` is given in place of the parameter at `rest`, if any."""
    for outer in stage.ancestors():
        name = outer.schema.keeps("master")
        if name and rest in outer.leaves.get(name, ()):
            return outer, name, rest
    return None


class Reader:
    """Gives a state's leaves as plain values, however they are stored.

    Its methods return None for a value that depends on a parameter which is not at hand.
    """

    def __init__(
        self, leaf: Callable[[Path], Leaf], parameter: Callable[[Stage, Path], Leaf]
    ) -> None:
        self._leaf, self.parameter = leaf, parameter

    def seen_by(self, stage: Stage, rest: Path) -> Leaf:
        """The parameter that `stage` is given."""
        master = master_of(stage, rest)
        return self.value(master) if master else self.parameter(stage, rest)

    def _context(self, copy: Copy, plain: Mapping[str, Leaf]) -> schema.Context | None:
        """What the codec of `copy` is given."""
        stage, name, rest = copy
        code, codec = self._leaf(stage.at(name, rest)), stage.schema.fields[name].codec
        param = None
        if codec and codec.needs_param and (param := self.seen_by(stage, rest)) is None:
            return None

        def field(other: str) -> jax.Array:
            if stage.schema.fields[other].per_parameter:
                return jnp.asarray(self._leaf(stage.at(other, rest)))
            return _spread(jnp.asarray(self._leaf(stage.at(other))), code.ndim)

        return schema.Context(
            field=field,
            plain=lambda other: jnp.asarray(plain[other]),
            param=None if param is None else sharded_like(jnp.asarray(param), code),
            dtype=code.dtype,
        )

    def decoded(self, copy: Copy) -> Leaf:
        """A leaf's plain value, whether or not it is in use."""
        stage, name, rest = copy
        code, codec = self._leaf(stage.at(name, rest)), stage.schema.fields[name].codec
        if codec is None:
            return code
        context = self._context(copy, {})
        return context and codec.decode(jnp.asarray(code), context)

    def encoded(self, copy: Copy, plain: Mapping[str, Leaf]) -> Leaf:
        """What to store in a leaf, given the plain values of its parameter by field."""
        stage, name, _ = copy
        if (codec := stage.schema.fields[name].codec) is None:
            return plain[name]
        context = self._context(copy, plain)
        return context and codec.encode(jnp.asarray(plain[name]), context)

    def value(self, copy: Copy, param: Leaf = None) -> Leaf:
        """A leaf's plain value, or the parameter while that stands in for it."""
        stage, name, rest = copy
        valid_if = stage.schema.fields[name].valid_if
        if valid_if is None:
            return self.decoded(copy)
        flag = self._leaf(stage.at(valid_if))
        on_host = not isinstance(flag, jax.Array)
        if on_host and np.all(flag):
            return self.decoded(copy)
        param = self.seen_by(stage, rest) if param is None else param
        if param is None:
            return self.decoded(copy) if np.all(flag) else None
        if on_host and not np.any(flag):
            return param
        decoded = self.decoded(copy)
        return _select(flag, decoded, sharded_like(param, decoded))


def copies(
    who: str,
    state: Outline,
    which: schema.Weights,
    shapes: Mapping[Path, Shape],
    starts: Mapping[Path, Path] | None = None,
) -> dict[Path, Copy]:
    """The outermost copy that is kept of each parameter in `shapes`.

    `starts` says, by owner, where in the parameters those of each optimizer begin. Without it,
    every optimizer in the state must be of these parameters.
    """
    found: dict[Path, Copy] = {}
    for stage in state.stages.values():
        name = stage.schema.keeps(which)
        if not name or any(outer.schema.keeps(which) for outer in stage.ancestors()):
            continue
        if starts is not None and stage.owner not in starts:
            continue
        for rest, shape in stage.leaves.get(name, {}).items():
            path = (starts[stage.owner] if starts else ()) + rest
            if shapes.get(path) != shape:
                raise ValueError(
                    f"{who}: the optimizer holds {trees.show(rest)} of shape {shape}, "
                    "and params does not. Pass the parameters that it updates; a wrapper that "
                    "changes their structure, such as optax.flatten, cannot be seen through."
                )
            if path in found:
                raise ValueError(f"{who}: {SEVERAL_OPTIMIZERS}")
            found[path] = stage, name, rest
    return found
