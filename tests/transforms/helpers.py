"""Running an optimizer over given gradients, with one compilation."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ranger as orx
from tests.transforms import formulas

# The smallest square leaf whose norms are folded on a CPU.
LARGE = (256, 256)


class Trace(NamedTuple):
    """Parameters, updates and what was watched after each step, and the last state."""

    params: Any
    updates: Any
    watched: Any
    state: Any


def step(tx, params, state, gradients):
    updates, state = tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def scan(tx, params, gradients, state=None, watch=lambda state, params: None):
    """Runs over the first axis of `gradients`. It fails if the state's types change."""

    def body(carry, gradient):
        params, state = carry
        updates, state = tx.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, updates, watch(state, params))

    state = tx.init(params) if state is None else state
    (_, state), outputs = jax.lax.scan(body, (params, state), gradients)
    return Trace(*outputs, state)


def run(tx, params, gradients, state=None, **options):
    """`scan`, compiled, with NumPy results."""
    trace = jax.jit(functools.partial(scan, tx, **options))(params, gradients, state)
    return Trace(*jax.device_get(trace[:3]), trace.state)


def normal(shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return np.asarray(real + 1j * imaginary if is_complex else real).astype(dtype)


def gradients_for(params, steps=8):
    leaves, treedef = jax.tree.flatten(params)
    return treedef.unflatten(
        normal((steps, *p.shape), p.dtype, seed=100 + i) for i, p in enumerate(leaves)
    )


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def at(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def expected_paths(make_step, params, gradients):
    return jax.tree.map(lambda p, g: formulas.path(make_step(), p, g), params, gradients)


def assert_close(actual, expected, tolerance=2e-6):
    """Each leaf is within `tolerance` of its largest expected value: sums may cancel."""

    def check(path, actual, expected):
        actual, expected = formulas.wide(actual), formulas.wide(expected)
        assert actual.shape == expected.shape
        bound = tolerance * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=bound, equal_nan=False, err_msg=str(path)
        )

    jax.tree.map_with_path(check, actual, expected)


def through_orbax(folder, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", like)


def cpu_mesh(kind=AxisType.Auto, **sizes):
    devices = np.array(jax.devices("cpu")[: np.prod(list(sizes.values()))])
    return Mesh(devices.reshape(*sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def collectives(compiled):
    return set(re.findall(r"all-(?:gather|reduce|to-all)|collective-permute", compiled.as_text()))


def place(tree, mesh, specs):
    return jax.tree.map(lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), tree, specs)


def assert_sharded_like(state, params):
    """Leaves are told apart by shape."""
    by_shape = {p.shape: p.sharding for p in jax.tree.leaves(params)}
    replicated = NamedSharding(next(iter(by_shape.values())).mesh, P())
    for leaf in jax.tree.leaves(state):
        assert leaf.sharding.is_equivalent_to(by_shape.get(leaf.shape, replicated), leaf.ndim)


def check_training(tx, make_step, start, mesh, specs, manual=False, steps=8, tolerance=2e-6):
    gradients, params = gradients_for(start, steps), place(start, mesh, specs)
    state = orx.init_sharded(tx, params)
    assert_sharded_like(state, params)
    f = functools.partial(step, tx)
    if manual:
        state_specs = jax.tree.map(lambda x: x.sharding.spec, state)
        f = jax.shard_map(
            f, mesh=mesh, in_specs=(specs, state_specs, specs), out_specs=(specs, state_specs)
        )
    # A compiled step refuses a state that has moved.
    compiled = jax.jit(f, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert collectives(compiled) <= {"all-reduce"}
    for t in range(steps):
        params, state = compiled(params, state, place(at(gradients, t), mesh, specs))
    assert_sharded_like((state, params), place(start, mesh, specs))
    assert_close(params, at(expected_paths(make_step, start, gradients), -1), tolerance)


def assert_lowers_for_accelerators(f, *arguments):
    for platform in ("cuda", "tpu"):
        text = jax.export.export(jax.jit(f), platforms=[platform])(*arguments).mlir_module()
        assert "f32>" in text
        assert not re.search(r"f64>|callback\w*\(|custom_call", text)
