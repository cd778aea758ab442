"""The memory that a step needs beside its arguments. XLA's fusion decides it, and is fragile."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import steps, transformer

LARGE, SMALL = (512, 2, 2048), (64, 6, 256)  # a width, layers and a vocabulary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compact", "size", "most"),
    [
        ("radam", False, LARGE, 0.001),
        ("ranger", False, LARGE, 0.001),
        ("lamb", False, LARGE, 0.02),
        ("lamb", False, SMALL, 0.5),
        ("radam", True, LARGE, 0.26),
        ("ranger", True, LARGE, 0.26),
        ("lamb", True, LARGE, 0.45),
    ],
)
def test_temporary_memory_on_a_cpu_is_a_small_share_of_the_weights(name, compact, size, most):
    tx = steps.ours(name, compact)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    cpu = NamedSharding(Mesh(jax.devices("cpu")[:1], ("x",)), PartitionSpec())
    params = jax.eval_shape(lambda: transformer.parameters(size))
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=cpu),
        (params, jax.eval_shape(tx.init, params), params),
    )
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    weights = 4 * sum(leaf.size for leaf in jax.tree.leaves(params))
    assert compiled.memory_analysis().temp_size_in_bytes / weights <= most


@pytest.mark.parametrize("name", ["radam", "ranger", "lamb"])
def test_every_donated_buffer_comes_back_in_its_own_place(name):
    tx, w = steps.ours(name), jnp.ones(3)
    state = tx.init(w)
    before = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)]
    state = jax.jit(lambda state: tx.update(w, state, w)[1], donate_argnums=0)(state)
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)] == before
