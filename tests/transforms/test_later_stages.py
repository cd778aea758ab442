"""A stage that scales updates trains alike after a lookahead or master weights, and inside them."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_ranger as orx
from tests.transforms import formulas, helpers, problem
from tests.transforms.helpers import assert_close, normal, ones
from tests.transforms.problem import FACTORS, RATE, SCALE_LEAVES, assert_same_training

compact = functools.partial(orx.lookahead, compact=True)
WRAPPERS = {
    "lookahead": (orx.lookahead, np.float32),
    "compact lookahead": (compact, np.float32),
    "master": (orx.with_master_weights, jnp.bfloat16),
    "master around lookahead": (
        lambda tx: orx.with_master_weights(orx.lookahead(tx)),
        jnp.bfloat16,
    ),
    "both compact": (lambda tx: orx.with_master_weights(compact(tx), compact=True), jnp.bfloat16),
}
every_wrapper = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "lookahead" else pytest.mark.slow) for x in WRAPPERS]
)


@functools.cache
def after_and_inside(name):
    wrap, dtype = WRAPPERS[name]
    after = optax.chain(wrap(orx.radam(RATE)), SCALE_LEAVES)
    inside = wrap(optax.chain(orx.radam(RATE), SCALE_LEAVES))
    return problem.trainer(after, dtype), problem.trainer(inside, dtype)


def rounding_of(name, factors):
    """What 16 bits cost: half a last place in each trained weight, and what training makes of it.

    A factor above 1 enlarges the rounding of the first step, which is taken before it is known.
    """
    if WRAPPERS[name][1] == np.float32:
        return 0
    wide = after_and_inside("lookahead")[1] if name != "master" else _RADAM
    effect = np.linalg.norm(after_and_inside(name)[1](factors)[0] - wide(factors)[0], axis=-1)
    trains = problem.flat(jax.grad(problem.loss)(problem.start())) != 0
    half_places = 2.0**-8 * np.linalg.norm(trains * problem.flat(problem.start()))
    return half_places + max(factors.max(), 1) * effect


_RADAM = problem.trainer(optax.chain(orx.radam(RATE), SCALE_LEAVES))


@every_wrapper
@pytest.mark.parametrize("case", [*FACTORS, "warm-up and cosine"])
def test_a_factor_for_each_leaf_and_step(name, case):
    after, inside = after_and_inside(name)
    factors = FACTORS.get(case, problem.COSINE)
    # A compact state, or master weights, may lose the one step at which a factor changes.
    share = 0.04 if case not in FACTORS else 1e-3 if name == "lookahead" else 2 / problem.STEPS
    assert_same_training(after(factors)[0], inside(factors)[0], share, rounding_of(name, factors))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lookahead", "compact lookahead"])
def test_no_course_of_factors_makes_a_step_blow_up(name):
    after, inside = after_and_inside(name)
    random = np.random.default_rng(18)
    for _ in range(200):
        columns, hold = random.choice([1, 5]), random.choice([1, 1, 2, 3, 5, 6, 17])
        levels = 10 ** random.uniform(-random.uniform(0, 4), 0, (problem.STEPS, columns))
        levels *= random.random(levels.shape) > random.choice([0, 0.3])
        factors = np.repeat(levels, hold, 0)[: problem.STEPS] * np.ones(5)
        # The way back is 2.5 steps long, and is enlarged at most tenfold.
        unscaled = inside(np.full_like(factors, factors.max()))[1]
        assert after(factors)[1] < 3 * unscaled + 10 * inside(factors)[1]


@pytest.mark.slow
def test_no_stage_of_another_kind_makes_a_step_blow_up():
    stages = [
        optax.ema(0.9),
        optax.ema(0.8, debias=False),
        optax.trace(0.5),
        optax.clip(1e-3),
        optax.clip_by_global_norm(1e-2),
        optax.apply_every(4),
        optax.add_noise(1e-5, 0.55, 0),
        optax.add_decayed_weights(-1e-3),
        optax.keep_params_nonnegative(),
        optax.chain(optax.scale_by_sign(), optax.scale(1e-3)),
    ]

    def chosen(updates, states, params, *, factors, **extra):
        pairs = [x.update(updates, s, params) for x, s in zip(stages, states, strict=True)]
        mixed = jax.tree.map(
            lambda *x: jnp.stack(x)[factors[0].astype(int)], *(u for u, _ in pairs)
        )
        return jax.tree.map(lambda x: factors[1] * x, mixed), tuple(state for _, state in pairs)

    stage = optax.GradientTransformationExtraArgs(
        lambda p: tuple(x.init(p) for x in stages), chosen
    )
    ours = problem.trainer(optax.chain(orx.ranger(RATE), stage))
    # Optax's order of the two, in which nothing is corrected.
    inside = problem.trainer(orx.lookahead(optax.chain(orx.radam(RATE), stage)))
    random = np.random.default_rng(18)
    for _ in range(100):
        hold = random.choice([1, 7, 40, problem.STEPS])
        draws = np.stack(
            [random.integers(len(stages), size=122), 10 ** random.uniform(-2, 0, 122)], 1
        )
        course = np.repeat(draws, hold, 0)[: problem.STEPS]
        assert ours(course)[1] < 10 * inside(course)[1]


DECAY = orx.LRDecay(0.5, when=[orx.OnUpdate(20, 24)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage",
    [
        optax.contrib.reduce_on_plateau(0.5, patience=24, rtol=0.9),
        optax.freeze({name: name == "kernel" for name in problem.START}),
        orx.scale_by_lr_decay(DECAY),
    ],
    ids=["reduce_on_plateau", "freeze", "our decay"],
)
def test_real_stages(stage):
    factors = FACTORS["three"]
    after = problem.trainer(optax.chain(orx.ranger(RATE), stage))(factors)[0]
    inside = problem.trainer(orx.lookahead(optax.chain(orx.radam(RATE), stage)))(factors)[0]
    assert_same_training(after, inside, 1e-3)
    assert np.linalg.norm(inside - after_and_inside("lookahead")[1](factors / 3)[0]) > 0.1


W, G = normal((8, 4)), normal((14, 8, 4), seed=1)
SCALED = optax.chain(orx.ranger(0.03), optax.scale(3.0))
EXPECTED = formulas.path(formulas.ranger(0.09), W, G)


@pytest.mark.parametrize(
    "tx",
    [
        SCALED,
        optax.chain(orx.lookahead(orx.scale_by_radam()), optax.scale_by_learning_rate(0.09)),
        orx.with_learning_rate(orx.lookahead(orx.scale_by_radam()), 0.09),
    ],
    ids=["scale", "a negative factor", "as a direction"],
)
def test_a_constant_factor_is_a_learning_rate(tx):
    assert_close(helpers.run(tx, W, G).params, EXPECTED, 1e-5)


def test_events_reach_our_decay_after_ranger():
    decay = orx.LRDecay(0.5, when=[orx.OnEpochEnd()])
    tx = optax.chain(orx.ranger(0.18), orx.scale_by_lr_decay(decay))
    state = orx.end_epoch(tx.init(W))
    trace = helpers.run(tx, W, G, state, watch=orx.slow_params)
    assert_close(trace.watched[-1], EXPECTED[11], 1e-5)


@pytest.mark.slow
def test_under_vmap_and_multi_steps():
    def train(factor):
        tx = optax.chain(orx.ranger(0.09 / factor), optax.scale(factor))
        return helpers.scan(optax.MultiSteps(tx, 2), W, np.repeat(G, 2, 0)).params[1::2]

    for path in jax.jit(jax.vmap(train))(np.float32([0.01, 1, 3])):
        assert_close(path, EXPECTED, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_sharded_with_a_gradient_in_one_shard_alone(how):
    mesh = helpers.cpu_mesh(AxisType.Explicit if how == "explicit" else AxisType.Auto, x=2, y=2)
    last = np.float32(np.arange(8) >= 6)[:, None] * (np.arange(4) >= 2)
    tx = optax.chain(optax.stateless(lambda g, _: jnp.where(g > 0, g, 0)), SCALED)
    w = helpers.place(W, mesh, P("x", "y"))
    state, step = orx.init_sharded(tx, w), functools.partial(helpers.step, tx)
    if how == "manual":
        specs = jax.tree.map(lambda x: x.sharding.spec, (w, state))
        step = jax.shard_map(step, mesh=mesh, in_specs=(*specs, specs[0]), out_specs=specs)
    step = jax.jit(step).lower(w, state, w).compile()
    assert helpers.collectives(step) == {"all-reduce"}
    for g in G * last:
        w, state = step(w, state, helpers.place(g, mesh, P("x", "y")))
    assert_close(w, formulas.path(formulas.ranger(0.09), W, np.maximum(G * last, 0))[-1], 1e-5)


def test_a_train_state_resumes_to_the_same_bits_at_every_step_of_a_window():
    step = jax.jit(lambda state, g: state.apply_gradients(grads={"w": g}))
    fresh = TrainState.create(apply_fn=None, params={"w": W}, tx=SCALED).replace(step=np.int32(0))
    states = [fresh]
    for g in G:
        states.append(jax.device_get(step(states[-1], g)))
    assert_close(states[-1].params["w"], EXPECTED[-1], 1e-5)
    for stop in range(8):
        state = serialization.from_bytes(fresh, serialization.to_bytes(states[stop]))
        for g in G[stop:]:
            state = jax.device_get(step(state, g))
        chex.assert_trees_all_equal(state, states[-1], strict=True)


class Model(nnx.Module):
    def __init__(self, dtype):
        self.w, self.frozen = nnx.Param(jnp.asarray(W, dtype)), nnx.Param(jnp.ones(3, dtype))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "master" else pytest.mark.slow) for x in WRAPPERS]
)
def test_nnx_publishes_a_frozen_leaf_as_it_is(name, tmp_path):
    wrap, dtype = WRAPPERS[name]
    model = Model(dtype)
    stage = optax.stateless(
        lambda u, _: jax.tree.map_with_path(lambda at, x: 3 * x * (at[0].key == "w"), u)
    )
    optimizer = nnx.Optimizer(model, optax.chain(wrap(orx.radam(0.03)), stage), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, g):
        optimizer.update(
            model, nnx.grad(lambda m: (m.w[...] * g).sum() + m.frozen[...].sum())(model)
        )

    for t, g in enumerate(G, 1):
        step(model, optimizer, g)
        if t in (1, 9, 14):
            orx.save(tmp_path, t, (model, optimizer))
            published = orx.load_params(tmp_path, step=t)
            np.testing.assert_array_equal(published["frozen"], 1)
    expected = formulas.path(formulas.radam(0.09), W, G)[-1] if name == "master" else EXPECTED[11]
    assert_close(published["w"], expected, 1e-5 if name == "lookahead" else 2.0**-6)


@pytest.mark.parametrize(
    "project",
    [
        lambda w: np.clip(w, -0.5, 0.5),
        lambda w: np.maximum(w, 0),
        lambda w: w / np.linalg.norm(w),
        lambda w: w * (np.abs(w) > 0.3),
    ],
    ids=["clamp", "nonnegative", "renormalize", "prune"],
)
def test_projecting_the_parameters_is_not_taken_for_a_factor(project):
    for seed in range(10):
        params = {"matrix": normal((8, 4), seed=seed), "pair": normal((2,)), "one": 0.3 * ones()}
        state = _RANGER.init(params)
        gradients = jax.tree.map(lambda x: x - 1, helpers.gradients_for(params, 18 + seed))
        steps = {name: formulas.ranger(0.1) for name in params}
        for t in range(18):
            g = helpers.at(gradients, t)
            updates, state = _update(g, state, params)
            expected = {name: steps[name](g[name], formulas.wide(params[name])) for name in params}
            chex.assert_trees_all_close(updates, expected, atol=1e-5)
            params = {k: np.float32(project(p + np.asarray(updates[k]))) for k, p in params.items()}


def test_a_leaf_that_was_set_to_zero_syncs_as_before():
    params = {"matrix": 1 + 0.01 * W, "pair": normal((2,)), "one": ones()}
    state, step = _RANGER.init(params), formulas.ranger(0.1)
    for t in range(18):
        if t == 8:
            params["matrix"] = np.zeros_like(W)
        g = jax.tree.map(np.ones_like, params)
        updates, state = _update(g, state, params)
        expected = step(g["matrix"], formulas.wide(params["matrix"]))
        np.testing.assert_allclose(updates["matrix"], expected, atol=1e-5)
        params = jax.tree.map(lambda p, u: np.float32(p + np.asarray(u)), params, updates)


_RANGER = orx.ranger(0.1)
_update = jax.jit(_RANGER.update)


@pytest.mark.slow
@pytest.mark.parametrize("is_compact", [False, True])
def test_steps_that_a_later_factor_makes_too_small_for_16_bits_add_up(is_compact):
    tx = optax.chain(orx.with_master_weights(optax.sgd(1e-3), compact=is_compact), optax.scale(0.1))
    params = {"scale": ones(4, dtype=jnp.bfloat16), "kernel": 0.02 * normal((64,))}
    params["kernel"] = params["kernel"].astype(jnp.bfloat16)
    end = helpers.at(
        helpers.run(tx, params, jax.tree.map(lambda p: ones(2000, *p.shape), params)).params, -1
    )
    np.testing.assert_allclose(formulas.wide(end["scale"]), 0.8, atol=2.0**-7)


@pytest.mark.parametrize("is_compact", [False, True])
def test_master_weights_train_on_from_parameters_that_were_replaced(is_compact):
    tx = orx.with_master_weights(optax.sgd(2.0**-10), compact=is_compact)
    step = jax.jit(functools.partial(helpers.step, tx))
    w, g = (2 + W).astype(jnp.bfloat16), ones(8, 4, dtype=jnp.bfloat16)
    kept, state = np.abs(W) > 0.5, tx.init(w)
    for t in range(41):
        w, state = step(w * kept if t == 8 else w, state, g)
    start = formulas.wide((2 + W).astype(jnp.bfloat16))
    expected = np.where(kept, start - 41 * 2.0**-10, -33 * 2.0**-10)
    np.testing.assert_allclose(formulas.wide(w), expected, rtol=2.0**-8)


def test_a_callback_in_the_inner_optimizer_fires_once_a_step():
    calls = []
    count = optax.stateless(lambda u, _: (jax.debug.callback(lambda: calls.append(1)), u)[1])
    helpers.run(orx.lookahead(optax.chain(optax.adam(0.1), count)), W, G)
    assert len(calls) == len(G)
