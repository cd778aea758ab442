"""A stage's probes during one update: read what became of the last updates, and note the next."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ranger._core import schema, trees, xla
from optax_ranger._core.leaves import Leaves, cast, dtype_of, is_gradient, working_dtype
from optax_ranger._core.rows import RowGradient
from optax_ranger._transforms.global_norm import split_over
from optax_ranger._transforms.scaling import elements, table
from optax_ranger._transforms.scaling.factor import Factor, Precision, observe
from optax_ranger._transforms.scaling.table import Rows, Samples


def _read(x: jax.Array, numbers: jax.Array, shard: jax.Array) -> jax.Array:
    found = elements.read(x, numbers, shard.dtype)
    if axes := split_over(found, shard):
        is_own = jax.lax.axis_index(axes) == shard.astype(int)
        found = jax.lax.psum(jnp.where(is_own, found, 0), axes)
    return found


@jax.jit
def _where_now(param: jax.Array, row: jax.Array) -> jax.Array:
    samples = Rows.of(row).samples
    return _read(param, samples.numbers, samples.shard)


@jax.jit
def _sample(update: jax.Array, param: jax.Array, guide: jax.Array, row: jax.Array) -> jax.Array:
    """One leaf's next samples, packed. Unless the last were precise, they are where `guide` is."""
    old = Rows.of(row)
    keep, shard = old.factor.is_precise, old.samples.shard
    numbers, score = elements.search(guide, param, old.samples.numbers, keep)
    if axes := split_over(score, shard):
        own = jax.lax.axis_index(axes)
        best = jax.lax.pmax(jnp.where(score == jax.lax.pmax(score, axes), own, 0), axes)
        numbers = jax.lax.pmax(jnp.where(own == best, numbers, 0), axes)
        shard = jnp.where(keep, shard, best.astype(shard.dtype))
    start, update = (_read(x, numbers, shard) for x in (param, update))
    return table.pack_samples(Samples(numbers, start, update, shard))


class Reading(NamedTuple):
    """What the probes show at the start of an update."""

    before: Factor  # what the last update assumed
    now: Factor
    note: jax.Array  # what the stage noted then
    is_blank: jax.Array  # there was no last update, or it left no probes
    noise: jax.Array  # a number from -1 to 1 that changes as the probes move


@jax.jit
def _reading(rows: jax.Array, ends: jax.Array, precision: Precision, memory: ArrayLike) -> Reading:
    old = Rows.of(rows)
    measured = observe(old.factor, old.samples.start, old.samples.update, ends, precision, memory)
    change, is_frozen = old.told[:, 0], old.told[:, 1] != 0
    value = change * old.factor.value
    told = old.factor._replace(
        value=value, peak=jnp.abs(value), is_frozen=is_frozen, is_doubtful=is_frozen
    )
    now = (jnp.where(change != 0, *pair) for pair in zip(told, measured, strict=True))
    digits = jax.lax.bitcast_convert_type(ends[:, 0].astype(np.float32), np.uint32)
    noise = (digits * np.uint32(0x9E3779B9) >> 24).astype(ends.dtype) / 127.5 - 1
    is_blank = (old.name == 0).all(1)
    return Reading(old.factor, Factor(*xla.computed_once(*now)), old.note, is_blank, noise)


class Probes:
    """The probes of the trained leaves, which go by their position in `leaves`.

    `weights` is the stage's tree of the parameters' shape, and `memory` is as for `observe`.

    Attributes:
        reading: What the probes show, with an entry for each of `leaves.trained`.
    """

    def __init__(
        self, stored: jax.Array, leaves: Leaves, weights: optax.Params, memory: ArrayLike
    ) -> None:
        self._stored, self._leaves = jax.lax.stop_gradient(jnp.asarray(stored)), leaves
        counts = (len(jax.tree.leaves(x)) for x in leaves.flatten(weights))
        self._places = np.array([0, *itertools.accumulate(counts)])[leaves.trained]
        self._is_whole = len(self._places) == len(stored)
        rows = self._stored if self._is_whole else self._stored[self._places]
        paths = trees.leaves_with_paths(leaves.unflatten(leaves.gradients), is_gradient)
        self._paths = [paths[i][0] for i in leaves.trained]
        self._params = {
            i: cast(leaves.params[i], dtype_of(leaves.params[i])) for i in leaves.trained
        }
        self._rows, self._samples = self.by_leaf(rows), dict[int, jax.Array]()
        if leaves.trained:
            ends = jnp.stack([_where_now(self._params[i], row) for i, row in self._rows.items()])
            dtypes = [p.dtype for p in self._params.values()]
            precision = Precision.of(dtypes, list(map(leaves.update_dtype, leaves.trained)))
            self.reading: Reading = _reading(rows, ends, precision, memory)
        else:
            old = Rows.of(rows)
            self.reading = Reading(old.factor, old.factor, old.note, old.note == 0, old.note)

    def by_leaf(self, column: jax.Array) -> dict[int, jax.Array]:
        """The entries of an array that has one for each trained leaf."""
        entries = xla.unstack(column) if len(column) else ()
        return dict(zip(self._leaves.trained, entries, strict=True))

    def note(self, i: int, update: jax.Array) -> jax.Array:
        """Notes a few elements of a leaf's update. Its writes must come `after` the result."""
        update, gradient = cast(update, self._leaves.update_dtype(i)), self._leaves.gradients[i]
        guide = update if isinstance(gradient, RowGradient) else jnp.asarray(gradient)
        self._samples[i] = _sample(update, self._params[i], guide, self._rows[i])
        return self._samples[i]

    def passing(self, i: int, update: jax.Array, *others: jax.Array) -> jax.Array:
        """A leaf's update, once it is noted, and once `others` have been read from the leaf."""
        update = xla.shareable(cast(update, working_dtype(update)))
        for earlier in (self.note(i, update), *others):
            update = xla.after(earlier, update)
        return update

    def tell(self, inner_state: optax.OptState) -> optax.OptState:
        """`inner_state`, whose lookaheads know of any change in this stage's factors.

        Master weights apply a new factor at once, so a lookahead inside would measure it too late.
        """
        before, now = self.reading.before, self.reading.now
        is_news = (now.value != before.value) | (now.divisor != before.divisor)
        change = jnp.where(
            is_news | now.is_frozen | before.is_frozen, now.divisor / before.divisor, 0
        )
        # A last row of zeros serves the leaves that are not trained.
        news = jnp.pad(jnp.stack([change, cast(now.is_frozen, change.dtype)], 1), ((0, 1), (0, 0)))
        row_at = {path: row for row, path in enumerate(self._paths)}

        def told(node: trees.PyTree) -> trees.PyTree:
            found = schema.of(node)
            if found is None or "probes" not in found.fields or not (name := found.keeps("slow")):
                return node
            paths = (path for path, _ in trees.leaves_with_paths(getattr(node, name)))
            own = news[np.array([row_at.get(path, -1) for path in paths] or [-1])]
            stored = jnp.asarray(node.probes)
            return node._replace(probes=stored.at[:, table.TOLD].set(cast(own, stored.dtype)))

        return jax.tree.map(told, inner_state, is_leaf=lambda x: schema.has_role(x, "lookahead"))

    def largest(self, x: jax.Array) -> jax.Array:
        """A number for the table. Inside `shard_map`, it is the largest of the shards'."""
        x = jax.lax.stop_gradient(x)
        axes = split_over(x, self._stored)
        return jax.lax.pmax(x, axes) if axes else x

    def stored(self, notes: ArrayLike | list[jax.Array] = 0) -> jax.Array:
        """The table after this update, with a number of the stage's own for each row."""
        if not self._paths:
            return self._stored
        samples = jnp.stack([self._samples[i] for i in self._leaves.trained])
        notes = jnp.broadcast_to(jnp.array(notes, samples.dtype), len(samples))
        rows = table.pack(self._paths, samples, notes, self.reading.now)
        return rows if self._is_whole else jnp.zeros_like(self._stored).at[self._places].set(rows)


@jax.jit
def _reading_of_one(stored: jax.Array, param: jax.Array, name: jax.Array) -> Reading:
    row, precision = table.row_named(stored, name), Precision.of([param.dtype], [param.dtype])
    found: Reading = _reading(row[None], _where_now(param, row)[None], precision, 1)
    return found


def reading_at(at: schema.Context) -> Reading:
    """For a codec: what its leaf's probes show. Each number broadcasts to the parameter."""
    stored, param = at.probes(), jnp.asarray(at.param)
    stored = table.init(None) if stored is None else jnp.asarray(stored)
    replicas, read = stored.shape[:-2], _reading_of_one
    for _ in replicas:
        read = jax.vmap(read, (0, 0, None))
    found = read(stored, param, np.array(table.name_of(at.path), stored.dtype))
    shape = (*replicas, *[1] * (param.ndim - len(replicas)))
    spread: Reading = jax.tree.map(lambda x: x.reshape(shape), found)
    return spread


def is_frozen(stored: jax.Array, path: trees.Path) -> bool:
    """Whether a stored table says, in every replica, that the leaf at `path` does not move."""
    replicas = jnp.asarray(stored).reshape(-1, *stored.shape[-2:])
    name = jnp.array(table.name_of(path), replicas.dtype)
    return all(Rows.of(table.row_named(x, name)).factor.is_frozen for x in replicas)
