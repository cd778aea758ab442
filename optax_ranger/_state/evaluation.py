"""The weights to evaluate, read out of an optimizer's state."""

import jax
import optax

from optax_ranger._core import schema, trees
from optax_ranger._core.leaves import cast, dtype_of, in_device_memory, is_trained, sharded_like
from optax_ranger._core.trees import Leaf, Path, PyTree
from optax_ranger._state import classless, find, outline, ties, upgrade, weights
from optax_ranger._state.outline import Outline


def _nnx_objects(state: PyTree, kind: str) -> dict[Path, PyTree]:
    """The outermost NNX objects of the class `nnx.<kind>`, by path."""

    def matches(node: object) -> bool:
        return trees.is_nnx_object(node) and isinstance(node, getattr(trees.nnx(), kind))

    if trees.nnx() is None:
        return {}
    return {path: node for path, node in trees.leaves_with_paths(state, matches) if matches(node)}


def _find_parameters(who: str, state: PyTree, found: Outline) -> Path:
    models = list(_nnx_objects(state, "Module"))
    if len(models) == 1 and not any(trees.is_within(path, models[0]) for path in found.stages):
        return models[0]
    return find.parameters(found, remedy=f"call {who}(state, params)")


def _evaluated(copy: weights.Copy, param: Leaf, leaves: dict[Path, Leaf]) -> Leaf:
    reader = weights.Reader(
        lambda path: in_device_memory(trees.read(leaves[path])), lambda *_: param
    )
    value = sharded_like(cast(reader.value(copy, param), dtype_of(param)), param)
    # A Python number that training has not moved is a setting, such as a dropout rate.
    if type(param) is float and (isinstance(value, jax.core.Tracer) or value == param):
        return param
    return value


def _check_one_optimizer(who: str, found: Outline, copies: dict[Path, weights.Copy]) -> None:
    """Parameters that are passed do not say whose they are, if two models have the same paths."""
    held = {(rest, stage.leaves[name][rest]) for stage, name, rest in copies.values()}
    # An average may be a named part of a chain, and is no optimizer.
    stages = (x for x in found.stages.values() if x.held & held and not x.schema.keeps("smoothed"))
    if len({stage.owner for stage in stages}) > 1:
        raise ValueError(f"{who}: {weights.SEVERAL_OPTIMIZERS}")


def _overlay(who: str, which: schema.Weights, state: PyTree, params: PyTree) -> PyTree:
    """The parameters, with the copies that the optimizer keeps laid over them."""
    state = upgrade.upgraded_wrappers(state)
    found, starts = classless.with_copies(outline.of_state(state)), None
    if params is None:
        root = _find_parameters(who, state, found)
        params, starts = trees.node_at(state, root), find.starts(found, root)
    if trees.is_nnx_object(params):
        filters = [optimizer.wrt for optimizer in _nnx_objects(state, "Optimizer").values()]
        params = trees.nnx().state(params, filters[0] if len(filters) == 1 else trees.nnx().Param)
    values = {path: trees.read(leaf) for path, leaf in trees.leaves_with_paths(params)}
    shapes = {path: getattr(leaf, "shape", ()) for path, leaf in values.items()}
    copies = weights.copies(who, found, which, shapes, starts)
    if starts is None:
        _check_one_optimizer(who, found, copies)
    leaves = dict(trees.leaves_with_paths(trees.as_pytree(state)))
    evaluated = {
        path: _evaluated(copy, values[path], leaves)
        for path, copy in copies.items()
        if is_trained(values[path])
    }
    evaluated = ties.spread(evaluated, ties.of_state(params))
    return jax.tree.unflatten(
        jax.tree.structure(params), [evaluated.get(path, x) for path, x in values.items()]
    )


def slow_params(state: PyTree, params: optax.Params | None = None) -> optax.Params:
    """Lookahead's slow weights, which are the ones to evaluate and to publish.

    They are the parameters as they were right after the last sync (Zhang et al., 2019,
    arXiv:1907.08610). Under `primal_averaging` they are its average, and under
    `optax.contrib.schedule_free` its evaluation point. All other parameters are returned as they
    are, so the same evaluation code serves every optimizer.

    Args:
        state: Anything that holds the optimizer's state: that state, a `TrainState`,
            `(params, opt_state)`, NNX's `(model, optimizer)`, or the dicts from `load`.
        params: The current parameters, or an NNX model. They are needed only if `state` does not
            hold them, or holds several trees that could be them.

    Returns:
        A tree like the parameters; for an NNX model, an `nnx.State` for `nnx.update`.

    Examples:
        >>> tx = orx.ranger(0.1)
        >>> w = jnp.array(2.0)
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w)
        >>> w = optax.apply_updates(w, update)
        >>> print(f"{w:.1f} {orx.slow_params(state, w):.1f}")
        1.9 2.0
    """
    return _overlay("slow_params", "slow", state, params)


def smoothed_params(state: PyTree, params: optax.Params | None = None) -> optax.Params:
    """The running average of the parameters that `smooth_params` keeps.

    After update n it is `avg + max(rate, 9/(n + 9))·(p - avg)`, as in Marian (Junczys-Dowmunt et
    al., 2018, arXiv:1804.00344).

    Args:
        state: Anything that holds the optimizer's state, as for `slow_params`.
        params: If given, the average is returned in their structure and dtypes, and those
            that are not smoothed are returned as they are. Otherwise it is at least float32.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), orx.smooth_params())
        >>> w = jnp.array(2.0)
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w)
        >>> print(f"{orx.smoothed_params(state):.1f}")
        1.1
    """
    stages = classless.with_copies(outline.of_state(state)).stages.values()
    averages = [stage.at(name) for stage in stages if (name := stage.schema.keeps("smoothed"))]
    if not averages:
        raise ValueError("This state holds no average: end the chain with smooth_params().")
    # An Equinox model is of no use without its functions, which only the parameters have.
    has_functions = any(map(outline.is_function, jax.tree.leaves(state)))
    if params is None and len(averages) == 1 and not has_functions:
        average = trees.node_at(state, averages[0])
        return jax.tree.map(
            lambda x: trees.read(trees.unwrap(x)), average, is_leaf=trees.is_variable
        )
    return _overlay("smoothed_params", "smoothed", state, params)
