"""The factor that later stages applied to each leaf, from how far its probed elements moved.

Arrays have a row for each leaf, and the probes' have a column for each element.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from optax_ranger._core import xla

# A fall by more than this is believed only by and by: it could be over by the next update.
_LARGEST_FALL = 10
# Where rounding may hide every move, a guess goes this far below another leaf's factor, or below 1.
_LOWEST_SHARE, _LOWEST_GUESS = 1 / 16, 1 / 256
_NEARLY, _SLIP, _TOGETHER = 1.1, 2**-6, 2**-4
_PRECISE = 1e-3  # the relative width of a range that is narrow enough
_ENDLESS = 1e30  # in place of infinity, whose differences are NaN


class Precision(NamedTuple):
    """How coarsely each leaf's parameters and updates are rounded."""

    eps: ArrayLike
    smallest: ArrayLike  # the smallest last place of a parameter
    update_eps: ArrayLike

    @classmethod
    def of(cls, params: Sequence[DTypeLike], updates: Sequence[DTypeLike]) -> "Precision":
        """For leaves with these dtypes."""
        kinds = [list(map(jnp.finfo, dtypes)) for dtypes in (params, updates)]
        # XLA flushes subnormal numbers to zero, but for those of float16.
        smallest = [max(float(x.tiny) * float(x.eps), 4e-38) for x in kinds[0]]
        update_eps = [max(float(x.eps), 4e-6) for x in kinds[1]]
        columns = [float(x.eps) for x in kinds[0]], smallest, update_eps
        return cls(*(np.array(column, np.float32)[:, None] for column in columns))


class Factor(NamedTuple):
    """What is known of each leaf's factor."""

    value: jax.Array  # exactly 1 unless the probes rule that out, and never 0
    peak: jax.Array  # its largest magnitude of late, or 0 before the first measurement
    is_frozen: jax.Array  # nothing moved that should have, so `value` is a guess
    is_doubtful: jax.Array  # a guess, or the word of one element, which may have met a clamp
    is_erratic: jax.Array  # it has fallen and come straight back
    was_unlike: jax.Array  # no one factor explains the last moves
    is_precise: jax.Array  # the last probes were good enough to keep

    @property
    def applied(self) -> jax.Array:
        """The factor, with 0 for a frozen leaf."""
        return jnp.where(self.is_frozen, 0, self.value)

    @property
    def divisor(self) -> jax.Array:
        """What to divide a move by. It errs on the large side, so that no move overshoots."""
        least = jnp.where(self.is_erratic, self.peak, self.peak / _LARGEST_FALL)
        return jnp.sign(self.value) * jnp.maximum(jnp.abs(self.value), least)

    @property
    def gain(self) -> jax.Array:
        """What to multiply a move by, where too short a move does less harm than too long a one."""
        unscaled = jnp.sign(self.value) * jnp.maximum(self.peak, 1)
        return 1 / jnp.where(self.is_doubtful, unscaled, self.divisor)


class _Range(NamedTuple):
    """The factors that would explain a move. It is empty if `low > high`."""

    low: jax.Array
    high: jax.Array

    def holds(self, x: ArrayLike) -> jax.Array:
        return (self.low <= x) & (x <= self.high)


def _ranges(start: jax.Array, update: jax.Array, end: jax.Array, precision: Precision) -> _Range:
    """For each probe, the factors `c` for which `start + c·update` rounds to `end`."""
    eps, smallest, update_eps = (jnp.asarray(x, end.dtype) for x in precision)
    # float32 may be the master weights of an outer stage, which rounds them once more.
    eps = jnp.maximum(eps, 4 * np.finfo(end.dtype).eps)
    integer = np.dtype(f"i{end.dtype.itemsize}")
    bits, exponent = jnp.abs(end).view(integer), np.array(np.inf, end.dtype).view(integer)
    # Half the gap to each neighbour. Toward zero from a power of two, that is half as wide.
    outward, inward = (
        jnp.maximum(eps * (x & exponent).view(end.dtype), smallest) / 2
        for x in (bits, jnp.maximum(bits - 1, 0))
    )
    is_outward = (update > 0) == (end > 0)
    less, more = jnp.where(is_outward, inward, outward), jnp.where(is_outward, outward, inward)
    moved = (end - start) * jnp.sign(update)
    margin, scale = update_eps * jnp.abs(moved), 1 / jnp.maximum(jnp.abs(update), 1 / _ENDLESS)
    return _Range((moved - margin - less) * scale, (moved + margin + more) * scale)


class _Evidence(NamedTuple):
    """What each leaf's probes say together."""

    found: _Range
    has_moved: jax.Array
    has_witnesses: jax.Array  # two different elements have moved
    is_precise: jax.Array


def _evidence(start: jax.Array, update: jax.Array, end: jax.Array, each: _Range) -> _Evidence:
    tells = (jnp.abs(update) > 1 / _ENDLESS) & (each.low > -_ENDLESS) & (each.high < _ENDLESS)
    moved = tells & (end != start)
    identity, room = start + 3 * update, _PRECISE * jnp.abs(each.low) - (each.high - each.low)
    # One maximum over the probes gives all of these, and a minimum is that of the negatives.
    of_moved = [
        jnp.where(moved, x, -_ENDLESS) for x in (each.low, -each.high, identity, -identity, room)
    ]
    of_all = [jnp.where(tells, x, -_ENDLESS) for x in (each.low, -each.high)]
    low, high, most, least, room, still_low, still_high = jnp.stack(of_moved + of_all).max(2)
    has_moved = low > -_ENDLESS
    # Where others have moved, an element that has not is held by a clamp or a mask.
    found = _Range(jnp.where(has_moved, low, still_low), -jnp.where(has_moved, high, still_high))
    return _Evidence(found, has_moved, most > -least, room > 0)


def _revised(old: jax.Array, found: _Range) -> jax.Array:
    """A factor within a positive range that rules out `old`.

    Mirroring `old` at the range's end brings it nearer to a steady factor every time, whereas the
    middle of a wide range may be further off than `old` was.
    """
    middle = (found.low + found.high) / 2
    up, down = jnp.minimum(2 * found.low - old, middle), jnp.maximum(2 * found.high - old, middle)
    return jnp.where(found.holds(1), 1, jnp.where(old < found.low, up, down))


class _Verdict(NamedTuple):
    """What a leaf's own probes make of its factor, which is `sign·size`."""

    size: jax.Array
    sign: jax.Array
    low: jax.Array  # the range of the size
    high: jax.Array
    agrees: jax.Array  # one factor explains all the moves
    has_changed: jax.Array
    is_doubtful: jax.Array


def _judge(old: jax.Array, evidence: _Evidence) -> _Verdict:
    (low, high), has_moved, has_witnesses, _ = evidence
    is_negative = jnp.where(has_moved, low + high, old) < 0
    sign = jnp.where(is_negative, -1, 1).astype(old.dtype)
    low, high = jnp.where(is_negative, -high, low), jnp.where(is_negative, -low, high)
    # Parameters that are also renormalized agree only nearly, which will do far from 1.
    agrees = low <= jnp.where((high > 1.25) | (low < 0.8), _NEARLY * high, high)
    found, before = _Range(jnp.minimum(low, high), jnp.maximum(low, high)), sign * old
    is_alone = (old == 1) & ~has_witnesses
    # Below compact master weights, one element may miss its aim by the rounding of a 16-bit update.
    is_slip = is_alone & ~is_negative & (found.low > 1 - _SLIP) & (found.high < 1 + _SLIP)
    has_changed = agrees & ~found.holds(before) & ~is_slip
    size = jnp.where(has_changed, _revised(before, found), before)
    own = size, sign, *found, agrees, has_changed, has_changed & is_alone
    return _Verdict(*xla.computed_once(*own))


def observe(
    old: Factor,
    start: jax.Array,
    update: jax.Array,
    end: jax.Array,
    precision: Precision,
    memory: ArrayLike,
) -> Factor:
    """`old`, after elements that were given `update` have gone from `start` to `end`.

    The peak halves in `memory` updates.
    """
    evidence = _evidence(start, update, end, _ranges(start, update, end, precision))
    own = _judge(old.value, evidence)
    is_measured = evidence.has_moved & own.agrees

    # Most stages scale all leaves alike, so a leaf follows the best measured one where it can.
    can_lead = is_measured & ~own.is_doubtful
    width = (own.high - own.low) / jnp.where(can_lead, own.high, 1)
    leader = jnp.argmin(jnp.where(can_lead, width, _ENDLESS))
    common = jnp.where(can_lead[leader], own.size[leader], 1)
    went_along = jnp.abs(old.value / old.value[leader] - 1) < _TOGETHER
    # The first fall from 1 needs evidence of its own: this may be the one leaf that is not scaled.
    went_along &= (old.value != 1) | (own.high <= 4 * common)
    follows = can_lead[leader] & own.agrees & (own.sign == own.sign[leader])
    follows &= _Range(own.low, own.high).holds(common) & (own.has_changed | went_along)

    # A leaf that has not moved is frozen, or has a factor so small that rounding hid its move.
    is_stuck = own.has_changed & ~evidence.has_moved
    lowest = jnp.where(can_lead[leader], _LOWEST_SHARE * common, _LOWEST_GUESS)
    usual = jnp.where(old.peak > 0, old.peak, common)
    lowest = jnp.minimum(lowest, _LOWEST_SHARE * usual)
    guess = jnp.where(own.high / 2 >= lowest, own.high / 2, usual)
    value = own.sign * jnp.where(follows, common, jnp.where(is_stuck, guess, own.size))
    # Once, unlike moves are taken for a clamp or a pruning. Twice, they are no scaling.
    value = jnp.where(own.agrees, value, jnp.where(old.was_unlike, 1, old.value))
    value, follows = xla.computed_once(value, follows)

    is_frozen = is_stuck | (old.is_frozen & ~evidence.has_moved)
    is_doubtful = jnp.where(is_measured, own.is_doubtful & ~follows, old.is_doubtful | is_frozen)
    is_known, size, last = is_measured & ~is_doubtful, jnp.abs(value), jnp.abs(old.value)
    came_back = is_known & ~old.is_doubtful & (jnp.minimum(size, old.peak) > 2 * last)
    # Parameters that were replaced look like one huge factor, so a peak above 1 must last.
    height = jnp.minimum(size, jnp.maximum(last, 1))
    faded = old.peak * 0.5 ** (1 / jnp.asarray(memory, end.dtype))
    return Factor(
        value=value,
        peak=jnp.where(is_known, jnp.maximum(height, faded), old.peak),
        is_frozen=is_frozen,
        is_doubtful=is_doubtful,
        is_erratic=old.is_erratic | came_back | came_back[leader],
        was_unlike=~own.agrees,
        is_precise=is_measured & evidence.is_precise & evidence.has_witnesses,
    )
