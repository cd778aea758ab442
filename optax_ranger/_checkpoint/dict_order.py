"""The order of the keys in a state's dicts, which JAX sorts and a Python loop may depend on."""

from collections.abc import Mapping

import jax

from optax_ranger._core import schema
from optax_ranger._core.trees import PyTree

Orders = dict[str, list[str]]


def _dicts(state: object) -> list[dict[object, object]]:
    """Returns the dicts in JAX's order, but not those of a lookahead's `travelled`.

    Releases up to 0.3 had no such field, and their numbers must still hold.
    """
    found, skipped = [], set[int]()

    def note(node: PyTree) -> bool:
        if schema.has_role(node, "lookahead"):
            skipped.add(id(node.travelled))
        elif type(node) is dict and id(node) not in skipped:
            found.append(node)
        return id(node) in skipped

    jax.tree.leaves(state, is_leaf=note)
    return found


def record(state: object) -> Orders:
    """The keys of each dict that is not sorted, by its number in JAX's traversal."""
    return {
        str(number): list(map(str, node))
        for number, node in enumerate(_dicts(state))
        if list(node) != sorted(node)  # type: ignore[type-var]
    }


def restore(state: object, orders: Mapping[str, list[str]]) -> None:
    """Puts the keys of a state that was just rebuilt in their recorded order."""
    for number, node in enumerate(_dicts(state) if orders else ()):
        keys, order = {str(key): key for key in node}, orders.get(str(number), [])
        if sorted(order) == sorted(keys):
            for name in order:
                node[keys[name]] = node.pop(keys[name])
