"""Trajectories recorded from TensorFlow Addons, a TF2 LAMB, PyTorch, timm and Ranger.

The optimizers are put together by hand here, so that these do not depend on `compat`.
"""

import jax
import numpy as np
import optax
import pytest

import optax_ranger as orx
from tests import references
from tests.transforms.helpers import run

pytestmark = pytest.mark.accelerator
NAMES = references.names("optimizers")


def _keras_adam(c):
    return c["learning_rate"], c["beta_1"], c["beta_2"], c["epsilon"]


def _without(names):
    return orx.exclude(*names) if names else None


def tfa_radam(c, record):
    rate, *rest = _keras_adam(c)
    if c["total_steps"]:
        rate = orx.warmup_linear_decay_schedule(
            rate, c["total_steps"], c["warmup_proportion"], c["min_lr"]
        )
    options = {"amsgrad": c["amsgrad"], "weight_decay": c["weight_decay"]}
    return orx.radam(rate, *rest, threshold=c["sma_threshold"], **options)


def tfa_lamb(c, record):
    no_decay = c["exclude_from_weight_decay"]
    return orx.lamb(
        *_keras_adam(c),
        weight_decay=c["weight_decay"],
        mask=_without(no_decay),
        trust_mask=_without(c["exclude_from_layer_adaptation"] or no_decay),
    )


def tfa_lookahead(c, record):
    make = {
        "LAMB": tfa_lamb,
        "RectifiedAdam": tfa_radam,
        "SGD": lambda c, _: optax.sgd(c["learning_rate"], c["momentum"]),
    }[c["optimizer"]["class_name"]]
    fast = make(c["optimizer"]["config"], record)
    return orx.lookahead(fast, c["sync_period"], c["slow_step_size"])


def tf2_lamb(c, record):
    tx = orx.lamb(*_keras_adam(c), weight_decay=c["lambda_"], mask=_without(c["excluded_names"]))
    return optax.chain(orx.scatter_rows(), tx)


def torch_radam(c, record):
    decay = c["weight_decay"]
    decoupled, coupled = (decay, 0) if c["decoupled_weight_decay"] else (0, decay)
    tx = orx.radam(
        c["lr"], *c["betas"], c["eps"], weight_decay=decoupled, eps_before_correction=True
    )
    return optax.chain(optax.add_decayed_weights(coupled), tx)


def timm_lamb(c, record):
    decays = dict.fromkeys(record["params"], c["weight_decay"])
    for group in record.get("param_groups", ()):
        decays |= dict.fromkeys(group["params"], group.get("weight_decay", c["weight_decay"]))
    mask = {name: decay > 0 for name, decay in decays.items()}
    tx = orx.lamb(
        c["lr"],
        *c["betas"],
        c["eps"],
        weight_decay=c["weight_decay"],
        mask=mask,
        trust_mask=None if c["always_adapt"] else mask,
        trust_bounds=(None, 1) if c["trust_clip"] else None,
    )
    return optax.chain(optax.clip_by_global_norm(c["max_grad_norm"]), tx)


def ranger(c, record):
    tx = orx.ranger(
        c["lr"],
        *c["betas"],
        c["eps"],
        threshold=c["N_sma_threshhold"],
        sync_period=c["k"],
        slow_step_size=c["alpha"],
        centralize=c["use_gc"] and not c["gc_conv_only"],
        weight_decay=c["weight_decay"],
        eps_before_correction=True,
    )
    return optax.chain(orx.centralize_gradients(4), tx) if c["gc_conv_only"] else tx


PEERS = (tfa_radam, tfa_lamb, tfa_lookahead, tf2_lamb, torch_radam, timm_lamb, ranger)


def _stacked(steps, dtype):
    return {name: np.array([step[name] for step in steps], dtype) for name in steps[0]}


def largest_error(name, dtype):
    record = references.read("optimizers", name)
    config = record.get("config_effective" if dtype == np.float64 else "config", record["config"])
    make = next(peer for peer in PEERS if name.startswith(peer.__name__))
    params = {key: np.array(value, dtype) for key, value in record["params"].items()}
    gradients = _stacked(record["grads"], dtype)
    for key in record.get("sparse_grads", [{}])[0]:
        rows = _stacked([step[key] for step in record["sparse_grads"]], dtype)
        gradients[key] = orx.RowGradient(rows["indices"].astype(np.int32), rows["values"])
    with jax.enable_x64(dtype == np.float64):
        trace = run(make(config, record), params, gradients, watch=orx.slow_params)
    errors = []
    for ours, key in ((trace.params, "expected"), (trace.watched, "expected_slow")):
        if key in record:
            for leaf, expected in _stacked(record[key], np.float64).items():
                assert (ours[leaf].dtype, ours[leaf].shape) == (dtype, expected.shape)
                errors.append(np.abs(ours[leaf] - expected).max())
    return np.max(errors)


def test_no_reference_is_missing():
    assert len(NAMES) == 28


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", NAMES)
def test_follows_the_peer_for_thirty_steps(name, dtype, tolerance):
    assert largest_error(name, dtype) <= tolerance
