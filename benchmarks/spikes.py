"""What protects a language model from a few poisoned batches, and what that costs.

    python -m benchmarks.spikes

The loss of a poisoned batch, and so its gradient, is multiplied by 1,000 or by NaN. Every method
trains the model of `benchmarks.language` on the same batches, and the docs' table and picture are
then drawn from the results.
"""

import argparse
import functools
import json
import math
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import optax_ranger as orx
from benchmarks import language, spikes_report

SEEDS = 3
POISON = {234: 1000.0, 447: 1000.0, 815: math.nan}
CHECK_EVERY = 50
METHODS = ("clean", "clean, clipped", "none", "apply_if_finite", "skip_spikes", "Rollback")


@functools.cache
def optimizer(method):
    tx = orx.radam(language.schedule(1e-2), b2=0.95)
    if method in ("clean, clipped", "apply_if_finite"):
        return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), tx), 10)
    return orx.skip_spikes(tx) if method == "skip_spikes" else optax.with_extra_args_support(tx)


def _skips(opt_state):
    if isinstance(opt_state, optax.ApplyIfFiniteState):
        return opt_state.total_notfinite
    return getattr(opt_state, "skipped", 0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(tx, state, tokens, poison):
    params, opt_state = state
    loss, grads = jax.value_and_grad(lambda p: poison * language.loss(p, tokens))(params)
    updates, opt_state = tx.update(grads, opt_state, params, value=loss)
    skipped = _skips(opt_state) - _skips(state[1])
    return (optax.apply_updates(params, updates), opt_state), loss, skipped


def _lost_steps(rows, poison):
    """The clean steps that were undone with a poisoned one, and those lost for no reason."""
    beside_poison, wrongly = set(), {row["step"] for row in rows if row["skipped"]}
    for row in rows:
        undone = set(range(row.get("rollback", row["step"]) + 1, row["step"] + 1))
        (beside_poison if undone & poison.keys() else wrongly).update(undone)
    return len(beside_poison - poison.keys()), len(wrongly - beside_poison - poison.keys())


def train(method, seed):
    """The figures of one run. Only "Rollback" needs `Run`, but all use it."""
    tx, params = optimizer(method), language.parameters(seed)
    poison = {} if method.startswith("clean") else POISON
    options = {"rollback": orx.Rollback(CHECK_EVERY)} if method == "Rollback" else {}
    data = list(language.batches(seed))
    with (
        tempfile.TemporaryDirectory() as folder,
        orx.Run(
            folder, (params, tx.init(params)), data, epochs=1, progress=False, **options
        ) as run,
    ):
        for tokens in run:
            factor = np.float32(poison.get(run.step, 1))
            run.state, loss, skipped = _step(tx, run.state, tokens, factor)
            run.log(loss=loss, skipped=skipped)
            if run.step == max(POISON) - 1:
                before_nan = language.validation_loss(run.state[0])
        rows = [row for row in run.history if "loss" in row]
    beside_poison, wrongly = _lost_steps(rows, poison)
    losses = [math.nan if row["step"] in POISON else row["loss"] for row in rows]
    return {
        "before_nan": before_nan,
        "final": language.validation_loss(run.state[0]),
        "lost_beside_poison": beside_poison,
        "lost_wrongly": wrongly,
        "rollbacks": [[row["step"], row["rollback"]] for row in rows if "rollback" in row],
        "curve": spikes_report.curve(losses),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--methods", nargs="*", choices=METHODS, default=METHODS, help="none: redraw"
    )
    parser.add_argument("--output", type=Path, default=spikes_report.RESULT)
    arguments = parser.parse_args()
    setup = {"jax": jax.__version__, "text": language.text_digest(), "poisoned": [*POISON]}
    result = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    if arguments.methods and result.get("setup") != setup:
        result = {"setup": setup, "runs": {}}
    for method in arguments.methods:
        runs = result["runs"][method] = [train(method, seed) for seed in range(SEEDS)]
        print(method, [{k: v for k, v in run.items() if k != "curve"} for run in runs], flush=True)
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(json.dumps(result) + "\n")
    if arguments.output == spikes_report.RESULT and result["runs"].keys() == {*METHODS}:
        spikes_report.write(result)


if __name__ == "__main__":
    main()
