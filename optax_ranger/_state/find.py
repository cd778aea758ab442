"""Finding our states, and the parameters, in whatever the user holds them in."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import optax

from optax_ranger._core import schema, trees


def find(state: Any, kind: Any) -> list[Any]:
    """The outermost states of the NamedTuple class `kind`, also in the dicts that `load` gives."""
    fields = schema.REGISTRY[schema.name_of(kind)].fields
    needed = {name for name, field in fields.items() if field.holds != "inner"}

    def matches(node: Any) -> bool:
        return isinstance(node, kind) or (isinstance(node, Mapping) and needed <= set(node))

    return [
        node if isinstance(node, kind) else kind(*map(node.get, kind._fields))
        for node in jax.tree.leaves(state, is_leaf=matches)
        if matches(node)
    ]


def _looks_like_params(tree: Any) -> bool:
    """Tells the first half of `(params, opt_state)` from the first stage of a chain."""
    if isinstance(tree, Mapping) and set(tree) & {"fast_state", "rate_state", "inner_state"}:
        return False
    holds_state = any(
        isinstance(node, tuple)
        and (type(node).__name__.endswith("State") or type(node).__module__.startswith("optax."))
        for _, node in trees.walk(tree)
    )
    return bool(jax.tree.leaves(tree)) and not holds_state


def params_of(state: Any, params: Any, who: str) -> Any:
    """`params` as a tree of arrays; if it is None, the parameters that `state` holds."""
    nnx = trees.nnx()
    objects = list(filter(trees.is_nnx_object, jax.tree.leaves(state, trees.is_nnx_object)))
    if params is None:
        models = [x for x in objects if isinstance(x, nnx.Module)]
        named = dict(trees.children(state) or ())
        if len(models) == 1:
            params = models[0]
        elif "params" in named:
            params = named["params"]
        elif {"0", "1"} <= set(named) and _looks_like_params(named["0"]):
            params = named["0"]
        else:
            raise ValueError(f"This state holds no parameters: call {who}(state, params).")
    if trees.is_nnx_object(params):
        optimizers = [x for x in objects if isinstance(x, nnx.Optimizer)]
        return nnx.state(params, optimizers[0].wrt if len(optimizers) == 1 else nnx.Param)
    return params


def _is_decay(node: Any) -> bool:
    return getattr(type(node), "holds_rate_settings", False) and node.decay is not None


def _decays_after_lookahead(node: Any) -> tuple[set[bool], set[bool]]:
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
    if isinstance(node, optax.MaskedState):
        return {True for _ in lookaheads}, {True for _ in decays}
    return lookaheads, decays


def check_order(state: Any) -> None:
    """Raises if one of our decays is chained after a lookahead."""

    def is_stage(node: Any) -> bool:
        return schema.has_role(node, "lookahead") or _is_decay(node)

    stages = list(filter(is_stage, jax.tree.leaves(state, is_leaf=is_stage)))
    lookaheads = [stage for stage in stages if schema.has_role(stage, "lookahead")]
    if lookaheads and len(lookaheads) < len(stages):  # Only then is the slow walk needed.
        _decays_after_lookahead(state)
    else:
        for stage in lookaheads:
            check_order(stage.fast_state)
