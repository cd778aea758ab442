"""Our optimizers and wrappers, each of which must work wherever Optax's optimizer does."""

import chex
import jax
import optax
import pytest

import optax_ranger as orx

RATE = 0.05
_DECAY = orx.LRDecay(0.5, [orx.OnStall(2), orx.OnEpochEnd()], reset_optimizer=True)
CANDIDATES = {
    "optax.radam": optax.radam(RATE),
    "optax.lamb": optax.lamb(RATE),
    "radam": orx.radam(RATE, weight_decay=0.01, lr_decay=_DECAY, warmup=orx.Warmup(2)),
    "lamb": orx.lamb(RATE, weight_decay=0.01, record_trust_ratios=True),
    "ranger": orx.ranger(RATE, sync_period=3, centralize=True),
    "compact lamb": orx.lamb(RATE, compact=True),
    "compact ranger": orx.ranger(RATE, sync_period=3, compact=True),
    "lookahead": orx.lookahead(optax.adam(RATE), 10, reset_state=True, slow_momentum=0.5),
    "primal_averaging": orx.primal_averaging(orx.radam(RATE), 0.5),
    "master": orx.with_master_weights(orx.radam(RATE)),
    "compact master": orx.with_master_weights(orx.radam(RATE), compact=True),
    "smooth_params": optax.chain(orx.radam(RATE), orx.smooth_params()),
    "scale_by_lr_decay": optax.chain(optax.radam(RATE), orx.scale_by_lr_decay(orx.LRDecay())),
    "monitors": orx.with_diagnostics(orx.skip_spikes(orx.radam(RATE))),
}
# Optax's own are among them to show that a situation is one in which it works.
every_candidate = pytest.mark.parametrize("tx", CANDIDATES.values(), ids=CANDIDATES)


def assert_same_types(before, after):
    """The structure, shapes, dtypes and explicit shardings agree, so a step compiles once."""
    assert jax.tree.structure(before) == jax.tree.structure(after)
    chex.assert_trees_all_equal_shapes_and_dtypes(before, after)
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        old, new = jax.typeof(old), jax.typeof(new)
        assert (old.weak_type, old.sharding.spec) == (new.weak_type, new.sharding.spec)
