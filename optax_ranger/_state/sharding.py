"""An optimizer's first state, placed on the parameters' mesh."""

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_ranger._core import checks, trees


def _beside(params: optax.Params, state: optax.OptState) -> optax.OptState:
    """`state` on the one device that `params` were put on, if there is one."""
    arrays = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)]
    places = {x.sharding for x in arrays if not isinstance(x, jax.core.Tracer) and x.committed}
    return jax.device_put(state, places.pop()) if len(places) == 1 else state


def init_sharded(tx: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    """`tx.init(params)`, with every leaf of the state on the parameters' mesh.

    A leaf that mirrors a parameter is sharded like it, as in ZeRO (Rajbhandari et al., 2020,
    arXiv:1910.02054), and the others are replicated. `tx.init` alone leaves its counters on one
    device, so the training step compiles twice; `jax.jit(tx.init)` may replicate the moments.

    Args:
        tx: Any optimizer.
        params: The parameters, already placed.

    Examples:
        >>> from jax.sharding import Mesh, NamedSharding, PartitionSpec
        >>> mesh = Mesh(jax.devices(), ("x",))
        >>> w = jax.device_put(jnp.ones(8 * mesh.size), NamedSharding(mesh, PartitionSpec("x")))
        >>> state = orx.init_sharded(orx.ranger(1e-3), w)
        >>> all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(state))
        True
    """
    checks.transformation("tx", tx)
    placed = {
        path: leaf
        for path, leaf in trees.leaves_with_paths(params)
        if not isinstance(leaf, jax.core.Tracer)
        and isinstance(getattr(leaf, "sharding", None), NamedSharding)
    }
    if not placed:
        return _beside(params, tx.init(params))
    meshes = {leaf.sharding.mesh for leaf in placed.values()}
    if len(meshes) > 1:
        raise ValueError(f"params must lie on one mesh, and lie on {len(meshes)}: {meshes}.")
    replicated = NamedSharding(meshes.pop(), PartitionSpec())

    def sharding_of(path: trees.Path, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        mirrored = (placed.get(path[start:]) for start in range(len(path) + 1))
        return next(
            (p.sharding for p in mirrored if p is not None and p.shape == leaf.shape), replicated
        )

    shapes = jax.eval_shape(tx.init, params)
    shardings = [sharding_of(*pair) for pair in trees.leaves_with_paths(shapes)]
    init = jax.jit(lambda params: jax.tree.leaves(tx.init(params)), out_shardings=shardings)
    return jax.tree.unflatten(jax.tree.structure(shapes), init(params))
