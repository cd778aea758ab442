"""What the bits of a training step depend on, besides its code and its inputs."""

import functools
import importlib.metadata

import jax

from optax_ranger._checkpoint.manifest import Settings
from optax_ranger._version import __version__

_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_default_matmul_precision",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_high_dynamic_range_gumbel",
    "jax_disable_jit",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_use_shardy_partitioner",
)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"optax-ranger": __version__}
    for name in ("jax", "jaxlib", "flax", "optax", "numpy"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions


def current() -> Settings:
    """The devices, the library versions, and those of JAX's options that change results."""
    options = {name: getattr(jax.config, name, None) for name in _JAX_OPTIONS}
    return {
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "processes": jax.process_count(),
        **{name: getattr(value, "name", value) for name, value in options.items()},
        **_versions(),
    }
