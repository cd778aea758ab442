"""What every other part builds on: trees, dtypes, argument checks, masks and the schema."""

from optax_ranger._core import optax_states  # noqa: F401 (it fills the registry)
