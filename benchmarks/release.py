"""Ranger's step and the cost of `Run`, over those of an earlier commit, in one process.

python -m benchmarks.release COMMIT
"""

import argparse
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import optax_ranger
from benchmarks import steps, timing, transformer


def _package_at(commit, folder):
    """The package of that commit, imported under another name."""
    subprocess.run(["git", "archive", "-o", folder / "old.tar", commit, "optax_ranger"], check=True)
    subprocess.run(["tar", "-xf", folder / "old.tar", "-C", folder], check=True)
    for path in (folder / "optax_ranger").rename(folder / "earlier_ranger").rglob("*.py"):
        path.write_text(path.read_text().replace("optax_ranger", "earlier_ranger"))
    sys.path.append(str(folder))
    return importlib.import_module("earlier_ranger")


def _added_by_run(packages, folder):
    """Seconds that each package's `Run`, `key` and `log` add to a trivial step, round by round."""
    key, contenders, runs = jax.random.key(0), {}, []
    for name, orx in packages.items():
        tx = orx.ranger(steps.RATE, lr_decay=orx.LRDecay())
        first = jnp.ones(4), tx.init(jnp.ones(4))

        @jax.jit
        def step(state, key, tx=tx):
            update, opt_state = tx.update(jax.random.normal(key, (4,)), state[1], state[0])
            return (state[0] + update, opt_state), update.sum()

        def bare(count, state=first, step=step):
            for _ in range(count):
                state, _ = step(state, key)
            jax.block_until_ready(state)

        runs.append(orx.Run(folder / name, first, itertools.count(), progress=False).__enter__())

        batches = iter(runs[-1])

        def in_run(count, run=runs[-1], batches=batches, step=step):
            for _ in itertools.islice(batches, count):
                run.state, loss = step(run.state, run.key)
                run.log(loss=loss)
            jax.block_until_ready(run.state)

        contenders |= {(name, "bare"): bare, (name, "run"): in_run}
    seconds = timing.interleaved(contenders, 1024, 25)
    for run in runs:
        run.__exit__(StopIteration, StopIteration(), None)  # Nothing is to be saved.
    pairs = {
        name: zip(seconds[name, "run"], seconds[name, "bare"], strict=True) for name in packages
    }
    return {name: [whole - bare for whole, bare in rounds] for name, rounds in pairs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    with tempfile.TemporaryDirectory() as folder:
        packages = {
            "now": optax_ranger,
            "then": _package_at(parser.parse_args().commit, Path(folder)),
        }
        for size in ("30M", "3M"):
            params, grads = (transformer.parameters(size, seed) for seed in (0, 1))
            compiled = {
                name: steps.compiled(orx.ranger(steps.RATE, lr_decay=orx.LRDecay()), params, grads)
                for name, orx in packages.items()
            }
            seconds = timing.interleaved(compiled, steps.SYNC_PERIOD, 25)
            compiling = compiled["now"].compile_seconds / compiled["then"].compile_seconds
            print(
                f"Ranger, {size}: time {timing.ratio(*seconds.values())}, compiling {compiling:.1f}"
            )
        added = _added_by_run(packages, Path(folder))
    medians = {name: round(1e6 * statistics.median(x)) for name, x in added.items()}
    print(f"Run adds {medians} µs a step: {timing.ratio(*added.values())}")


if __name__ == "__main__":
    main()
