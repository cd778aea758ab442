"""The mean of the microbatches' gradients.

Two things could change with the number of devices: the order of the sum over the microbatches, and
the code that the compiler makes for one of them. So the devices take the microbatches in rounds. In
each, every device works out one gradient in isolation, receives its own slice of all of that
round's gradients, and adds these to its total one by one. Only those additions, and the product
that makes a mean of them, work on arrays whose shape depends on the number of devices.
"""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from optax_ranger._core import checks
from optax_ranger._core.leaves import cast, is_trained, working_dtype
from optax_ranger._core.trees import PyTree
from optax_ranger._elastic.devices import Devices, on_every_device, shard_map
from optax_ranger._elastic.divisors import check_batch, check_devices
from optax_ranger._elastic.isolation import isolated
from optax_ranger._elastic.keys import check_key, with_own_streams


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Split:
    """A tree's leaves by kind, each list with None in the places of the other kinds."""

    floats: list[jax.Array | None]
    other_arrays: list[jax.Array | None]
    # Such as an Equinox model's functions and settings.
    static: tuple[Hashable, ...] = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "_Split":
        leaves, treedef = jax.tree.flatten(tree)
        is_array = [isinstance(x, jax.Array | np.ndarray | np.generic) for x in leaves]
        pairs = list(zip(leaves, is_array, strict=True))
        return cls(
            [x if array and is_trained(x) else None for x, array in pairs],
            [x if array and not is_trained(x) else None for x, array in pairs],
            tuple(None if array else x for x, array in pairs),
            treedef,
        )

    def join(self, floats: list[jax.Array | None]) -> PyTree:
        """The tree, with these in place of its floats."""
        kinds = zip(floats, self.other_arrays, self.static, strict=True)
        return self.treedef.unflatten(next(x for x in leaf if x is not None) for leaf in kinds)


class _Terms(NamedTuple):
    """What one microbatch adds to the sums."""

    value: jax.Array
    grads: list[jax.Array | None]
    aux: list[jax.Array | None]  # its floats


def _weighted(terms: _Terms, weight: jax.Array) -> _Terms:
    """A weight of 0 gives 0 even for NaN, which is what a mean over no tokens comes to."""

    def weighted(x: jax.Array) -> jax.Array:
        x = cast(x, working_dtype(x))
        return jnp.where(weight == 0, 0, cast(weight, x.dtype) * x)

    found: _Terms = jax.tree.map(weighted, terms)
    return found


def _scalar(weight: ArrayLike) -> ArrayLike:
    if jnp.ndim(weight):
        raise ValueError(
            "weight must give one number for a microbatch, such as mask.sum(), and gave an array "
            f"of shape {jnp.shape(weight)}."
        )
    return weight


def _takes_a_key(loss_fn: Callable[..., Any]) -> bool:
    """Whether `loss_fn` has a third positional parameter."""
    try:
        inspect.signature(loss_fn).bind_partial(None, None, None)
    except TypeError:
        return False
    return True


def _mean_over_microbatches(
    terms_of: Callable[[PyTree, jax.Array], tuple[_Terms, PyTree]],
    weight: Callable[[PyTree], ArrayLike] | None,
    batch: PyTree,
    microbatches: int,
    devices: Devices,
) -> tuple[_Terms, PyTree]:
    """The means of `terms_of(microbatch, index)`'s first result, and a stack of its second."""
    rounds = microbatches // devices.size
    dealt = jax.tree.map(lambda rows: devices.deal(rows, rounds), batch)
    indices = jnp.arange(rounds, dtype=jnp.int32) * devices.size + devices.position()
    terms_like, _ = jax.eval_shape(terms_of, *jax.tree.map(lambda x: x[0], (dealt, indices)))
    count_like = jax.ShapeDtypeStruct((), working_dtype(terms_like.value))

    def flat_terms(microbatch: PyTree, index: jax.Array) -> tuple[PyTree, PyTree]:
        terms, others = terms_of(microbatch, index)
        count = cast(1 if weight is None else _scalar(weight(microbatch)), count_like.dtype)
        terms = terms if weight is None else _weighted(terms, count)
        return jax.tree.map(jnp.ravel, (terms, count)), others

    def one_round(totals: PyTree, inputs: tuple[PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
        terms, others = isolated(flat_terms, *inputs)
        return jax.tree.map(devices.add, totals, terms), jax.tree.map(devices.gather, others)

    def means(totals: _Terms, count: jax.Array) -> PyTree:
        count = devices.whole(count, count_like)
        # XLA would turn a quotient into this product for some shapes only.
        share = 1 / jnp.where(count == 0, 1, count)

        def mean(total: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            return devices.whole(cast(total * cast(share, total.dtype), like.dtype), like)

        return jax.tree.map(mean, totals, terms_like)

    totals = jax.tree.map(devices.empty_total, (terms_like, count_like))
    totals, stacks = jax.lax.scan(one_round, totals, (dealt, indices))
    stacks = jax.tree.map(lambda x: x.reshape(microbatches, *x.shape[2:]), stacks)
    return isolated(means, *totals), stacks


def elastic_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int,
    sharding: NamedSharding | None = None,
    has_aux: bool = False,
    weight: Callable[[PyTree], ArrayLike] | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, with the same bits on any number of devices.

    It cuts the batch into `microbatches` parts of consecutive rows, and calls `loss_fn` on part `i`
    with `jax.random.fold_in(key, i)`. The value, the gradient and the floats of `aux` are means
    over the parts, added up in order, in float32 or wider. On one device this is ordinary gradient
    accumulation.

    Args:
        loss_fn: A pure function `(params, microbatch, key)` that gives the microbatch's mean loss.
            It may leave out `key`. It is differentiated by the floating-point arrays in `params`.
            Other leaves, such as an Equinox model's functions, have None for a gradient.
        microbatches: The number of parts. It must divide the batch's rows, and the number of
            devices must divide it. 24 allows 1, 2, 3, 4, 6, 8, 12 and 24 devices.
        sharding: The mesh, and its axes that share the rows, as in
            `NamedSharding(mesh, P("data"))`. With None, no work is shared.
        has_aux: `loss_fn` gives `(loss, aux)`. Arrays of `aux` that are not floats have no mean,
            and are stacked, with an entry for each part.
        weight: A function that gives a microbatch's weight in the means, such as its number of
            unmasked tokens. A part of weight 0 is left out, even if its loss is NaN. If all are,
            the means are 0.

    Returns:
        A jitted function `(params, batch, key=None, *args)` that gives `(value, grads)`, or
        `((value, aux), grads)`. They are replicated, and have the dtypes that they have for a part.
        `args`, such as frozen weights, go to `loss_fn` after the key. NNX's streams of random
        numbers among them are reseeded by the part's key.

    Examples:
        >>> def loss_fn(w, x, key):
        ...     return jnp.mean((w - x) ** 2)
        >>> value_and_grad = orx.elastic_value_and_grad(loss_fn, microbatches=2)
        >>> loss, grad = value_and_grad(jnp.array(0.0), jnp.array([1.0, 2.0, 3.0, 4.0]))
        >>> print(loss, grad)
        7.5 -5.0
    """
    checks.integer("microbatches", microbatches)
    checks.switch("has_aux", has_aux)
    if not isinstance(sharding, NamedSharding | None):
        raise TypeError(
            f'sharding must be None or like NamedSharding(mesh, P("data")), got {sharding!r}.'
        )
    if not (weight is None or callable(weight)):
        raise TypeError(f"weight must be None or a function of a microbatch, got {weight!r}.")
    devices = Devices.of(sharding)
    check_devices(devices.size, microbatches)

    def on_one_device(batch: PyTree, key: jax.Array | None, *split: _Split) -> PyTree:
        params, args = split

        def loss_of(floats: PyTree, microbatch: PyTree, key: jax.Array | None) -> PyTree:
            own, rest = with_own_streams((params.join(floats), args.join(args.floats)), key)
            more = (key, *rest) if rest or _takes_a_key(loss_fn) else ()
            result = loss_fn(own, microbatch, *more)
            return result if has_aux else (result, None)

        @jax.jit  # It is called twice, and traced once.
        def terms_of(microbatch: PyTree, index: jax.Array) -> tuple[_Terms, _Split]:
            own_key = None if key is None else jax.random.fold_in(key, index)
            found, grads = jax.value_and_grad(loss_of, has_aux=True)(
                params.floats, microbatch, own_key
            )
            aux = _Split.of(found[1])
            return _Terms(found[0], grads, aux.floats), dataclasses.replace(aux, floats=[])

        return _mean_over_microbatches(terms_of, weight, batch, microbatches, devices)

    @jax.jit
    def on_all_devices(*arguments: PyTree) -> PyTree:
        rows = sharding or on_every_device(arguments)
        return shard_map(on_one_device, rows, *arguments) if rows else on_one_device(*arguments)

    def value_and_grad(
        params: PyTree, batch: PyTree, key: jax.Array | None = None, *args: PyTree
    ) -> tuple[Any, PyTree]:
        check_key(key, (params, args))
        check_batch(batch, microbatches, devices.size)
        split = _Split.of(params)
        means, aux = on_all_devices(batch, key, split, _Split.of(args))
        value = (means.value, aux.join(means.aux)) if has_aux else means.value
        return value, split.treedef.unflatten(means.grads)

    return value_and_grad
