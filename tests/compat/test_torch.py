"""`from_torch` beyond the recorded trajectories."""

import re

import jax
import numpy as np
import pytest

import optax_ranger as orx
from optax_ranger import compat
from tests import references
from tests.compat.helpers import assert_follows, trajectory

PARAMS = {"kernel": np.ones((1, 1), np.float32), "bias": np.ones(1, np.float32)}


def test_maximize_climbs_the_gradient_and_still_decays_toward_zero():
    case = references.read("optimizers", "torch_radam_l2")
    tx = compat.from_torch("RAdam", case["config"] | {"maximize": True})
    negated = [{name: -np.array(g) for name, g in step.items()} for step in case["grads"]]
    assert_follows(trajectory(tx, case["params"], negated), case["expected"])


@pytest.mark.parametrize(
    ("name", "no_decay"),
    [
        ("RAdam", "BIAS"),
        ("radam", [re.compile("^b")]),
        ("Ranger", orx.exclude(min_ndim=2)),
        ("LAMB", ("bias",)),
    ],
)
def test_no_decay_spares_the_parameters_that_it_names(name, no_decay):
    config = {"lr": "1e-1", "weight_decay": 1, "foreach": None, "params": [0, 1]}
    tx = compat.from_torch(name, config, no_decay=no_decay)
    grads = jax.tree.map(np.zeros_like, PARAMS)
    updates, _ = jax.jit(tx.update)(grads, tx.init(PARAMS), PARAMS)
    assert (updates["kernel"].item(), updates["bias"].item()) == pytest.approx((-0.1, 0))


def test_timm_neither_adapts_without_decay_nor_clips_without_a_limit():
    tx = compat.from_torch("Lamb", {"lr": 1, "eps": 1, "weight_decay": 0, "max_grad_norm": None})
    w = np.float32(100)
    update, _ = jax.jit(tx.update)(np.float32(3), tx.init(w), w)
    assert float(update) == pytest.approx(-3 / (3 + 1))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("AdamW", {}, "name must be one of RAdam, Lamb, Ranger"),
        ("RAdam", {"learning_rate": 1}, "no setting 'learning_rate'.*lr, betas"),
        ("RAdam", {"betas": 0.9}, "betas must be two numbers"),
        ("RAdam", {"betas": (0.9, 1)}, "betas"),
        ("RAdam", {"lr": -1}, "lr"),
        ("Ranger", {"N_sma_threshold": 5}, "Did you mean 'N_sma_threshhold'"),
        ("Ranger", {"gc_loc": False}, "gc_loc.*not supported"),
        ("Ranger", {"k": 0}, "k must be at least 1"),
        ("Lamb", {"bias_correction": False}, "bias_correction.*not supported"),
        ("Lamb", {"grad_averaging": False}, "grad_averaging.*not supported"),
        ("Lamb", {"caution": True}, "caution.*not supported"),
        ("Lamb", {"decoupled_decay": True}, "decoupled_decay.*not supported"),
    ],
)
def test_a_bad_or_unsupported_setting_is_named(name, config, message):
    with pytest.raises(ValueError, match=message):
        compat.from_torch(name, config)


def test_a_no_decay_that_names_nothing_is_refused():
    with pytest.raises(TypeError, match="no_decay"):
        compat.from_torch("RAdam", {}, no_decay=True)


def test_a_parameter_group_that_a_scheduler_has_changed_gets_a_warning():
    compat.from_torch("RAdam", "{'lr': 0.1, 'initial_lr': 0.1, 'betas': (0.9, 0.99)}")
    with pytest.warns(UserWarning, match="initial_lr=0.1.*scheduler"):
        compat.from_torch("RAdam", {"lr": 0.01, "initial_lr": 0.1})
