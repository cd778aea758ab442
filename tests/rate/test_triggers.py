"""When the rate decays, and what a decay does."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ranger as orx
from tests.rate.helpers import DECAY, rates, scales, sgd, stall, start, with_progress

INT32_MAX = 2**31 - 1


class TestStallAndEpochTriggers(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_stall_decays_before_the_epoch_ends(self):
        report = self.variant(orx.report_validation)
        state = report(start(sgd(lr_decay=DECAY)), {"loss": 1.0})
        assert orx.status(state).scale == 1
        now = orx.status(report(state, {"loss": 1.1}))
        assert (now.scale, now.epoch) == (0.5, 1)

    @chex.variants(with_jit=True, without_jit=True)
    def test_a_stall_stands_in_for_one_epoch_end_after_the_same_update(self):
        end_epoch, tx = self.variant(orx.end_epoch), sgd(lr_decay=DECAY)
        stalled = stall(start(tx))
        assert orx.status(end_epoch(stalled)).scale == 0.5
        assert orx.status(end_epoch(end_epoch(stalled))).scale == 0.25
        assert orx.status(end_epoch(rates(tx, stalled, 1)[1])).scale == 0.25


@pytest.mark.parametrize("combine", ["first", "any", "all"])
def test_three_stalled_metrics_decay_once(combine):
    monitor = orx.StallMonitor({"ce": "min", "bleu": "max", "chrf": "max"}, combine=combine)
    tx = sgd(1e-5, lr_decay=orx.LRDecay(0.5, monitor=monitor))
    state = start(tx)
    for score in (1, 1, 2, 2):  # best, stalled, best, stalled
        state = orx.report_validation(state, {"ce": -score, "bleu": score, "chrf": score})
    assert rates(tx, state, 1)[0] == pytest.approx([2.5e-6], rel=1e-6)
    state = orx.report_validation(state, {"ce": 0, "bleu": 0, "chrf": 0})
    assert orx.status(state).stalled == {"ce": 2, "bleu": 2, "chrf": 2}
    assert rates(tx, state, 1)[0] == pytest.approx([1.25e-6], rel=1e-6)


def test_a_constant_negative_score_stalls_under_a_relative_threshold():
    monitor = orx.StallMonitor(min_delta=1e-4, relative=True)
    decay = orx.LRDecay(0.5, when=[orx.OnStall(2)], monitor=monitor)
    assert scales(decay, [-1.0] * 7) == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]


def test_updates_between_validations_are_not_stalls():
    tx = sgd(lr_decay=orx.LRDecay(0.5))
    state = start(tx)
    for loss in (3.0, 2.0, 1.0):
        sizes, state = rates(tx, orx.report_validation(state, loss), 30)
        assert sizes == [1] * 30


def test_small_gains_count_with_bfloat16_weights():
    state = orx.ranger(1e-3, lr_decay=orx.LRDecay(0.5)).init(jnp.ones(2, jnp.bfloat16))
    for i in range(50):
        state = orx.report_validation(state, 0.9995**i)
    assert orx.status(state).scale == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_score_that_is_not_finite_stalls_and_is_never_the_best(bad):
    assert scales(orx.LRDecay(0.5), [bad, 1.0, bad, 0.5]) == [0.5, 0.5, 0.25, 0.25]


def test_epochs_of_uneven_length_decay_exactly_at_their_ends():
    lengths = [41, 47, 55, 61]
    tx = sgd(lr_decay=orx.LRDecay(0.5, when=[orx.OnEpochEnd()]))

    def step(state, is_last):
        update, state = tx.update(jnp.ones(()), state)
        return jax.lax.cond(is_last, orx.end_epoch, lambda state: state, state), -update

    ends = np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))
    _, sizes = jax.jit(lambda state: jax.lax.scan(step, state, ends))(start(tx))
    np.testing.assert_array_equal(sizes, np.repeat([1, 0.5, 0.25, 0.125], lengths))


def test_triggers_that_fire_together_decay_once():
    decay = orx.LRDecay(0.5, when=[orx.OnStall(1), orx.OnStall(2)])
    assert scales(decay, [1, 1, 1]) == [1, 0.5, 0.25]


def test_validations_in_a_cooldown_do_not_count():
    decay = orx.LRDecay(0.5, when=[orx.OnStall(2, cooldown=1)])
    assert scales(decay, [1] * 6) == [1, 1, 0.5, 0.5, 0.5, 0.25]


def test_a_decay_at_the_floor_has_no_effect_at_all():
    decay = orx.LRDecay(0.1, min_scale=0.01, reset_optimizer=True, repeat_warmup=True)
    warmup = orx.Warmup(1, start=0.5)
    tx = orx.with_learning_rate(optax.trace(1.0), 1.0, lr_decay=decay, warmup=warmup)
    state = orx.report_validation(stall(start(tx)), 2.0)
    _, state = rates(tx, state, 2)
    sizes, state = rates(tx, orx.report_validation(state, 2.0), 1)
    assert sizes == pytest.approx([3 * 0.01])
    assert orx.status(state).decays == 2


def test_a_reset_clears_the_moments_and_keeps_the_progress():
    tx = orx.radam(lambda count: 1 / (1 + count), lr_decay=orx.LRDecay(0.5, reset_optimizer=True))
    sizes, state = rates(tx, start(tx), 6)
    assert sizes[5] == pytest.approx(0.02582 / 6, rel=1e-3)
    # Right after a reset RAdam is not rectified, so the step is the rate itself.
    sizes, state = rates(tx, stall(state), 2)
    assert sizes == pytest.approx([0.5 / 7, 0.5 / 8], rel=1e-6)
    assert (orx.status(state).updates, orx.status(state).best) == (8, {"loss": 1})


def test_decays_by_update_go_on_at_the_largest_count():
    tx = sgd(lr_decay=orx.LRDecay(0.5, when=[orx.OnUpdate(INT32_MAX - 1, 3)]))
    sizes, state = rates(tx, with_progress(start(tx), updates_done=INT32_MAX - 3), 9)
    assert sizes == [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125]
    assert orx.status(state).updates == INT32_MAX


def test_decays_by_epoch_go_on_at_the_largest_count():
    state = with_progress(start(sgd(lr_decay=DECAY)), epochs_done=INT32_MAX)
    now = orx.status(orx.end_epoch(orx.end_epoch(state)))
    assert (now.scale, now.epoch) == (0.25, 2**31)


def test_the_stop_request_lasts_while_the_stalls_do():
    decay = orx.LRDecay(when=(), monitor=orx.StallMonitor(stop_after=2))
    state, asked = start(sgd(lr_decay=decay)), []
    for loss in (1, 2, 2, 2, 0):
        state = orx.report_validation(state, loss)
        asked.append(orx.status(state).should_stop)
    assert asked == [False, False, True, True, False]
    assert orx.status(state).scale == 1


def test_metrics_are_compared_in_float64_where_it_is_enabled():
    scores = [1.0, 1 - 1e-12]
    assert scales(orx.LRDecay(0.5), scores) == [1, 0.5]
    with jax.enable_x64():
        assert scales(orx.LRDecay(0.5), scores) == [1, 1]


def test_validations_before_start_after_set_the_best_and_never_stall():
    tx = sgd(lr_decay=orx.LRDecay(monitor=orx.StallMonitor(start_after=3)))
    state, seen = start(tx), []
    for loss in (2.0, 3.0, 4.0, 5.0):
        state = orx.report_validation(rates(tx, state, 1)[1], loss)
        seen.append((orx.status(state).stalled["loss"], orx.status(state).scale))
    assert seen == [(0, 1), (0, 1), (1, 0.5), (2, 0.25)]
    assert orx.status(state).best == {"loss": 2.0}


@pytest.mark.parametrize("trigger", [orx.OnStall(10), orx.OnEpochEnd(None, or_after_stalls=10)])
def test_a_trigger_that_the_early_stop_forestalls_gets_a_warning(trigger):
    with pytest.warns(UserWarning, match="can never decay .* stop_after=3"):
        orx.LRDecay(0.5, trigger, monitor=orx.StallMonitor(stop_after=3))
    orx.LRDecay(0.5, trigger, monitor=orx.StallMonitor(stop_after=11))
