"""Checks that a killed transformer resumes to the same bits, on the backend that JAX finds.

    XLA_FLAGS=--xla_gpu_deterministic_ops=true python -m benchmarks.resume

The unbroken, the killed and the resumed run each have a process, and so a compilation, of their
own. The model has attention and an embedding, whose gradient a GPU may sum in any order.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax.training.train_state import TrainState

import optax_ranger as orx
from benchmarks import steps, toy, transformer

_STEPS, _KILLED_AT = 40, 23


def _train(directory, name, size, killed_at):
    params = transformer.parameters(size)
    tokens = np.random.default_rng(0).integers(0, len(params["embedding"]), (256, 65), np.int32)
    state = TrainState.create(apply_fn=None, params=params, tx=steps.ours(name))

    @jax.jit
    def step(state, batch):
        return state.apply_gradients(grads=jax.grad(transformer.loss)(state.params, batch))

    data = orx.Batches(tokens, 16)
    with orx.Run(directory, state, data, steps=_STEPS, save_every=10, progress=False) as run:
        for batch in run:
            run.state = step(run.state, batch)
            if run.step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)


def _in_child(directory, name, size, killed_at=None):
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=_train, args=(directory, name, size, killed_at))
    child.start()
    child.join()
    if child.exitcode != (-signal.SIGKILL if killed_at else 0):
        sys.exit(f"The training process ended with {child.exitcode}.")


def check(name, size="3M"):
    """The step that the killed run resumed from, and how many of its leaves differ at the end."""
    # This process only reads checkpoints, and leaves the accelerator to its children.
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
        _in_child(unbroken, name, size)
        _in_child(broken, name, size, _KILLED_AT)
        resumed_from = orx.latest_step(broken)
        _in_child(broken, name, size)
        expected, actual = (toy.bits(orx.load(path)) for path in (unbroken, broken))
    differing = sum(actual[path] != leaf for path, leaf in expected.items())
    return {"resumed_from": resumed_from, "leaves": len(expected), "differing": differing}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizers", nargs="+", choices=toy.OPTIMIZERS, default=toy.OPTIMIZERS)
    names = parser.parse_args().optimizers
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    failed = False
    for name in names:
        step, leaves, differing = check(name).values()
        print(f"{name}: resumed from step {step}; {differing} of {leaves} leaves differ")
        failed |= step is None or differing > 0
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
