"""A checkpoint of format 1, as the first release wrote it. It must open in every later one.

The folder format-1 holds `train` stopped after step 7. It is never regenerated.
"""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ranger as orx
from optax_ranger._state import layout

FIXTURE = Path(__file__).parent / "format-1"
DECAY = orx.LRDecay(
    0.5,
    when=[orx.OnStall(1, cooldown=1), orx.OnEpochEnd(2, or_after_stalls=5), orx.OnUpdate(9, 100)],
    monitor=orx.StallMonitor({"loss": "min", "accuracy": "max"}, stop_after=9),
)
WARMUP = orx.Warmup(40, unit="tokens")
OPTIMIZERS = {
    "ranger": orx.ranger(0.1, sync_period=4, amsgrad=True, centralize=True, lr_decay=DECAY),
    "lamb": optax.chain(orx.scatter_rows(), orx.lamb(0.1, warmup=WARMUP), orx.smooth_params()),
    "master": orx.with_master_weights(orx.radam(0.1)),
    "sgd": optax.chain(optax.sgd(0.1), orx.scale_by_lr_decay(DECAY)),
}


def create():
    w = jnp.array([[1.0, -2.0], [0.5, 3.0]])
    params = {name: w.astype("bfloat16" if name == "master" else "float32") for name in OPTIMIZERS}
    states = {name: tx.init(params[name]) for name, tx in OPTIMIZERS.items()}
    return {"params": params, "opt": states, "key": jax.random.key(3), "a.b": 0, "no": jnp.zeros(0)}


@jax.jit
def step(state, batch):
    params, states = {}, {}
    for name, tx in OPTIMIZERS.items():
        w = state["params"][name]
        updates, states[name] = tx.update(w - batch.astype(w.dtype), state["opt"][name], w)
        params[name] = optax.apply_updates(w, updates)
    return orx.count_tokens({**state, "params": params, "opt": states, "a.b": state["a.b"] + 1}, 4)


def train(directory, steps):
    data = orx.Batches(np.arange(20, dtype=np.float32).reshape(10, 2) / 10, 2)
    with orx.Run(directory, create(), data, steps=steps, keep_last=1, config={"a": [1]}) as run:
        for batch in run:
            run.state = step(run.state, batch)
            run.log(total=run.state["params"]["ranger"].sum())
            if run.step % 3 == 0:
                run.validate({"loss": run.step, "accuracy": run.step / 100})
    return run


@pytest.mark.filterwarnings("ignore:The state of step 7 is restored exactly")
def test_a_run_resumes_from_it(tmp_path):
    resumed = train(shutil.copytree(FIXTURE, tmp_path / "old"), 12)
    unbroken = train(tmp_path / "new", 12)
    assert resumed.resumed_from == 7
    assert resumed.state["key"] == jax.random.key(3)
    # The first seven steps were rounded by another machine.
    old, new = (layout.leaves({**run.state, "key": 0}) for run in (resumed, unbroken))
    assert old.keys() == new.keys()
    for key in old:
        np.testing.assert_allclose(np.float64(old[key]), np.float64(new[key]), rtol=1e-5, atol=1e-6)
    for old_row, new_row in zip(resumed.history, unbroken.history, strict=True):
        if old_row["step"] <= 7:  # Those rows have no entries by group.
            new_row = {name: value for name, value in new_row.items() if "/" not in name}
        for name in [name for name in new_row if name.startswith("decay")]:
            assert old_row.pop(name) == new_row.pop(name)
        assert old_row == pytest.approx(new_row, rel=1e-5)


def test_it_holds_the_progress_that_was_saved():
    now = orx.status(orx.load(FIXTURE, create()))
    assert (now.updates, now.epoch, now.tokens, now.scale) == (7, 2, 28, 0.5)
    assert (now.best["loss"], now.stalled) == (3, {"loss": 1, "accuracy": 0})
    assert orx.load(FIXTURE, step="best")["a.b"] == 3
