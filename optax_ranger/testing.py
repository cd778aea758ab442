"""A test that your own training step resumes exactly."""

import tempfile
from collections.abc import Callable, Iterable
from typing import TypeVar

import chex
import jax
import numpy as np

from optax_ranger._checkpoint.api import load, save
from optax_ranger._core import checks, trees
from optax_ranger._core.trees import PyTree
from optax_ranger._state import layout

__all__ = ["assert_resume_equivalent"]

Input = TypeVar("Input")


def _copy(state: PyTree) -> PyTree:
    """A state with its own buffers and NNX objects, since a step may donate or change them."""
    state = jax.tree.map(
        lambda x: trees.nnx().clone(x) if trees.is_mutable(x) else x,
        state,
        is_leaf=trees.is_mutable,
    )
    leaves = layout.leaves(state).items()
    copies = {k: x.copy() if isinstance(x, jax.Array | np.ndarray) else x for k, x in leaves}
    return layout.rebuild(state, copies)


def _on_host(state: PyTree) -> dict[str, np.ndarray]:
    found = {}
    for key, leaf in layout.leaves(state).items():
        kind = layout.describe(key, leaf)["kind"]
        if kind != "function":
            found[layout.show(key)] = np.array(jax.random.key_data(leaf) if kind == "key" else leaf)
    return found


def _compare(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray], when: str) -> None:
    chex.assert_trees_all_equal_structs(actual, expected, custom_message=when)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected, custom_message=when)
    for name, value in expected.items():
        if actual[name].tobytes() != value.tobytes():
            with np.printoptions(threshold=6, edgeitems=3, floatmode="unique"):
                raise AssertionError(
                    f"{when} {name} differs.\n  unbroken: {value}\n  resumed:  {actual[name]}"
                )


def assert_resume_equivalent(
    step_fn: Callable[[PyTree, Input], PyTree],
    state: PyTree,
    inputs: Iterable[Input],
    *,
    at: int | Iterable[int] | None = None,
) -> None:
    """Asserts that saving and restoring in the middle of training is bitwise reproducible.

    It runs `state = step_fn(state, x)` over `inputs`. Then, for each number of steps in `at`, it
    restores that step's Orbax checkpoint into a fresh state and runs on, comparing every step. So
    it finds what training depends on that is not in the state, such as a Python counter.

    Args:
        step_fn: One step. It may donate the state, or change NNX objects in place.
        state: The first state, or a function that builds a fresh one.
        inputs: One input for each step.
        at: The numbers of steps after which to resume; by default all, from 0.

    Raises:
        AssertionError: Naming the first step and leaf that differ.

    Examples:
        >>> from optax_ranger.testing import assert_resume_equivalent
        >>> tx = orx.ranger(0.1, sync_period=2)
        >>> def step(state, grad):
        ...     update, opt_state = tx.update(grad, state[1], state[0])
        ...     return optax.apply_updates(state[0], update), opt_state
        >>> w = jnp.ones(2)
        >>> assert_resume_equivalent(jax.jit(step), (w, tx.init(w)), [w, -w, w], at=[1])
    """
    inputs = list(inputs)
    points = range(len(inputs) + 1) if at is None else at
    stops = sorted(set(points if isinstance(points, Iterable) else [points]))
    if not inputs or not stops:
        raise ValueError("inputs and at must not be empty: nothing would be tested.")
    for stop in stops:
        checks.integer("Each of at", stop, least=0, most=len(inputs))
    # An NNX module is callable too.
    is_builder = callable(state) and not trees.is_nnx_object(state) and not trees.children(state)
    fresh = state if is_builder else lambda: _copy(state)

    with tempfile.TemporaryDirectory() as folder:
        current, expected = fresh(), []
        for done in range(len(inputs) + 1):
            current = step_fn(current, inputs[done - 1]) if done else current
            expected.append(_on_host(current))
            if done in stops:
                save(folder, done, current)
        for stop in stops:
            current = load(folder, fresh(), step=stop)
            for done in range(stop, len(inputs) + 1):
                current = step_fn(current, inputs[done - 1]) if done > stop else current
                when = f"Resumed after {stop} steps, at step {done}:"
                _compare(_on_host(current), expected[done], when)
