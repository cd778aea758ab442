"""The order of the keys in a state's dicts, which JAX sorts and a Python loop may depend on."""

from collections.abc import Mapping

import jax

Orders = dict[str, list[str]]


def _dicts(state: object) -> list[dict[object, object]]:
    found = []

    def note(node: object) -> bool:
        if type(node) is dict:
            found.append(node)
        return False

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
