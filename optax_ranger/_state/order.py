"""Refusing a chain whose stages are in an order that cannot work."""

from collections import OrderedDict

import jax

from optax_ranger._core import schema, trees
from optax_ranger._core.trees import PyTree


def _is_decay(node: PyTree) -> bool:
    return schema.has_role(node, "rate") and node.rate_settings.decay is not None


def _decays_after_lookahead(node: PyTree) -> tuple[set[bool], set[bool]]:
    """Raises on a decay chained after a lookahead; returns whether each one below is masked."""
    if schema.has_role(node, "lookahead"):
        _decays_after_lookahead(node.fast_state)
        return {False}, set()
    if _is_decay(node):
        return set(), {False}
    lookaheads: set[bool] = set()
    decays: set[bool] = set()
    for _, child in trees.children(node) or ():
        more_lookaheads, more_decays = _decays_after_lookahead(child)
        # Two masked stages are the usual way to give separate parameters separate optimizers.
        overlap = any(not (a and b) for a in lookaheads for b in more_decays)
        if overlap and type(node) in (tuple, OrderedDict):
            raise ValueError(
                "A learning-rate decay is chained after a lookahead, where it would scale the "
                "sync as well as the step. Pass it as lr_decay to ranger, or chain it inside "
                "lookahead(...). If these are separate optimizers, hold them in a dict."
            )
        lookaheads |= more_lookaheads
        decays |= more_decays
    if schema.has_role(node, "masked"):
        return {True for _ in lookaheads}, {True for _ in decays}
    return lookaheads, decays


def check_order(state: PyTree) -> None:
    """Raises if one of our decays is chained after a lookahead."""

    def is_stage(node: object) -> bool:
        found = schema.of(node)
        return found is not None and (found.role == "lookahead" or _is_decay(node))

    stages = list(filter(is_stage, jax.tree.leaves(state, is_leaf=is_stage)))
    lookaheads = [stage for stage in stages if schema.has_role(stage, "lookahead")]
    if lookaheads and len(lookaheads) < len(stages):  # Only then is the slow walk needed.
        _decays_after_lookahead(state)
    else:
        for stage in lookaheads:
            check_order(stage.fast_state)
