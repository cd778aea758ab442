"""The leading axis of a state that holds several members, as from `pmap` or a `vmap` sweep."""

from optax_ranger._rate import locate
from optax_ranger._state import layout


def members_of(state: object) -> tuple[int, ...]:
    """The shape of one value for each member; `()` for a state with no leading axis.

    A learning-rate state has only scalars, and so tells it exactly. Without one, it is the length
    that all of the state's arrays share.
    """
    if rates := locate.groups(state):
        return tuple(locate.plain(locate.principal(list(rates.values()))).decay_scale.shape)
    arrays = (leaf for leaf in layout.leaves(state).values() if hasattr(leaf, "shape"))
    lengths = {tuple(leaf.shape[:1]) for leaf in arrays}
    return lengths.pop() if len(lengths) == 1 else ()
