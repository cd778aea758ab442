"""The memory that averaging ten checkpoints needs, and the bytes that `load_params` reads.

    python -m benchmarks.averaging

It needs Linux, whose kernel counts both, and 2 GB of temporary disk space.
"""

import concurrent.futures
import multiprocessing
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import optax_ranger as orx
from benchmarks import transformer


def _counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def _measure(folder, average):
    """The growth of the peak resident memory, and the bytes read, over the size of the weights."""
    orx.load_params(folder / "warm-up")
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    memory, read = _counter("status", "VmRSS"), _counter("io", "rchar")
    weights = sum(x.nbytes for x in jax.tree.leaves(orx.load_params(folder, average=average)))
    grown = 1024 * (_counter("status", "VmHWM") - memory)
    return grown / weights, (_counter("io", "rchar") - read) / weights


def _in_new_process(*arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def main():
    for dtype in (jnp.float32, jnp.bfloat16):
        params = jax.tree.map(lambda p, dtype=dtype: p.astype(dtype), transformer.parameters("30M"))
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            orx.save(folder / "warm-up", 0, jnp.ones(1))
            for step in range(9):
                orx.save(folder, step, {"params": params})
            tx = orx.ranger(1e-3)
            opt_state = jax.jit(tx.update)(params, tx.init(params), params)[1]
            orx.save(folder, 9, {"params": params, "opt_state": opt_state})
            _, read = _in_new_process(folder, 1)
            memory, _ = _in_new_process(folder, 10)
            size = orx.checkpoints(folder)[-1].size / sum(p.nbytes for p in jax.tree.leaves(params))
        print(
            f"{dtype.__name__}, over the size of the weights: {read:.2f} read of a checkpoint of "
            f"{size:.2f}, and a peak memory of {memory:.2f} for the mean of ten."
        )


if __name__ == "__main__":
    main()
