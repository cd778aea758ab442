"""Only `smooth_params` may follow `with_master_weights`. These fail if Optax's chains change."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization

import optax_ranger as orx

PARAMS = {"w": jnp.ones(3, jnp.bfloat16)}
MASTER = orx.with_master_weights(optax.sgd(0.1))
RESTARTS = optax.scale_by_schedule(lambda t: 0.5 + 0.5 * jnp.cos(jnp.pi * (t % 100) / 100))
WRAPPERS = {
    "alone": lambda tx: tx,
    "chain": lambda tx: optax.chain(optax.clip(1.0), tx),
    "named_chain": lambda tx: optax.named_chain(("clip", optax.clip(1.0)), ("last", tx)),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 1),
    "masked": lambda tx: optax.masked(tx, {"w": True}),
    "partition": lambda tx: optax.partition({"a": tx, "b": optax.sgd(0.1)}, {"w": "a"}),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda rate: tx)(0.1),
    "monitors": lambda tx: orx.with_diagnostics(orx.skip_spikes(tx)),
    "one's own": lambda tx: optax.GradientTransformation(lambda p: tx.init(p), tx.update),
}
CHAINS = {
    "chain": optax.chain,
    "named_chain": lambda *stages: optax.named_chain(*zip("abc", stages, strict=False)),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_chain_that_goes_on_raises_at_init_through_any_wrapper(wrap, chain):
    for tx in (chain(wrap(MASTER), RESTARTS), wrap(chain(MASTER, orx.smooth_params(), RESTARTS))):
        with pytest.raises(ValueError, match="must wrap every stage"):
            jax.eval_shape(tx.init, PARAMS)
    state = jax.eval_shape(chain(RESTARTS, wrap(MASTER), orx.smooth_params()).init, PARAMS)
    assert len(state) == 3


@pytest.mark.parametrize("compact", [False, True])
def test_it_raises_under_jit_and_in_nnx(compact):
    tx = optax.chain(orx.with_master_weights(optax.sgd(0.1), compact=compact), optax.scale(0.5))
    model = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for make in (lambda: jax.jit(tx.init)(PARAMS), lambda: nnx.Optimizer(model, tx, wrt=nnx.Param)):
        with pytest.raises(ValueError, match="must wrap every stage"):
            make()


@pytest.mark.parametrize(
    "later",
    [
        optax.masked(orx.smooth_params(), True),
        optax.inject_hyperparams(orx.smooth_params, hyperparam_dtype=jnp.float32)(1e-3),
        optax.chain(orx.smooth_params(), orx.smooth_params(0.5)),
    ],
)
def test_an_average_may_follow_in_a_wrapper_but_not_beside_another_stage(later):
    assert len(jax.eval_shape(optax.chain(MASTER, later).init, PARAMS)) == 2
    with pytest.raises(ValueError, match="must wrap every stage"):
        optax.chain(MASTER, optax.chain(optax.scale(0.5), later)).init(PARAMS)


def test_a_stored_chain_that_went_on_is_converted_as_the_changelog_says():
    master = orx.with_master_weights(optax.adamw(0.1))
    _, trained = master.update({"w": PARAMS["w"] / 100}, master.init(PARAMS), PARAMS)
    stored = serialization.to_bytes((trained, optax.ScaleByScheduleState(jnp.int32(1))))
    old = serialization.from_bytes((master.init(PARAMS), RESTARTS.init(PARAMS)), stored)
    tx = orx.with_master_weights(optax.chain(optax.adamw(0.1), RESTARTS))
    state, fresh = orx.carry_over(old, tx.init(PARAMS))
    assert (fresh, state.inner_state[1].count) == ([], 1)
    chex.assert_trees_all_equal(state.inner_state[0], trained.inner_state)


def test_an_equinox_model_with_its_functions_may_be_the_parameters():
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0), dtype=jnp.bfloat16)
    assert len(optax.chain(MASTER, orx.smooth_params()).init(model)) == 2


@pytest.mark.parametrize(
    ("tx", "mended"),
    [
        (
            optax.chain(optax.clip(1.0), MASTER, RESTARTS, orx.smooth_params()),
            "optax.chain(with_master_weights(optax.chain(stage_1, tx, stage_3)), stage_4)",
        ),
        (
            optax.chain(MASTER, orx.smooth_params(), RESTARTS),
            "optax.chain(with_master_weights(optax.chain(tx, stage_3)), stage_2)",
        ),
        (optax.chain(MASTER, MASTER), "with_master_weights(optax.chain(tx, stage_2))"),
        (
            optax.named_chain(("adam", MASTER), ("rate", RESTARTS)),
            "with_master_weights(optax.named_chain(('adam', tx), ('rate', stage_2)))",
        ),
    ],
)
def test_the_message_shows_the_chain_with_the_stage_moved_inside(tx, mended):
    with pytest.raises(ValueError, match="must wrap every stage") as raised:
        tx.init(PARAMS)
    assert f" {mended}\n" in str(raised.value)
