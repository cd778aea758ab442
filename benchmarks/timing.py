"""Timing several contenders in turns, so that a busy machine slows all alike."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp


class Compiled:
    """A jitted `state = step(state, *inputs)` that donates its state."""

    def __init__(self, step, state, *inputs):
        start = time.perf_counter()
        self._step = jax.jit(step, donate_argnums=0).lower(state, *inputs).compile()
        self.compile_seconds = time.perf_counter() - start
        self.scratch_bytes = self._step.memory_analysis().temp_size_in_bytes
        self._state, self._inputs = state, inputs

    def queue(self, steps):
        """Starts the steps, and returns an array that is ready when they are done."""
        for _ in range(steps):
            self._state = self._step(self._state, *self._inputs)
        return jax.tree.leaves(self._state)[0]

    def __call__(self, steps):
        self.queue(steps)
        jax.block_until_ready(self._state)


def interleaved(contenders, steps, rounds):
    """Seconds a step in each round, by contender, after one round of warming up."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run(steps)
            seconds[name].append((time.perf_counter() - start) / steps)
    return {name: values[1:] for name, values in seconds.items()}


@functools.partial(jax.jit, static_argnums=1)
def _keep_busy(x, passes):
    # Without the addition XLA counts no arithmetic, and a CPU runs it before the call returns.
    return jax.lax.fori_loop(0, passes, lambda _, x: jnp.sin(x + 1), x)


def on_device(contenders, steps, rounds, filler_size=2**28):
    """As `interleaved`, without the host's time; None if that could not be hidden.

    The steps are queued while the accelerator does other work, as they are behind a backward
    pass, and are timed from the end of that work. JAX queues at most 32.
    """
    filler, passes = jnp.ones(filler_size), 32
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            while True:
                busy, done = _keep_busy(filler, passes), contender.queue(steps)
                if not busy.is_ready():
                    break
                if (passes := 2 * passes) > 1024:
                    return None
            busy.block_until_ready()
            start = time.perf_counter()
            done.block_until_ready()
            seconds[name].append((time.perf_counter() - start) / steps)
    return {name: values[1:] for name, values in seconds.items()}


def ratio(theirs, ours):
    """The median, lowest and highest of the ratios, round by round."""
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    return [round(f(ratios), 2) for f in (statistics.median, min, max)]


def milliseconds(seconds):
    return float(f"{1e3 * statistics.median(seconds):.4g}")


def copy_bandwidth(size=2**27):
    """Bytes read plus bytes written a second, in a copy into memory that is already mapped."""
    source, target = jnp.arange(size, dtype=jnp.float32), jnp.zeros(size)
    copy = jax.jit(lambda target, source: -source, donate_argnums=0, keep_unused=True)

    def run(steps):
        nonlocal target
        for _ in range(steps):
            target = copy(target, source)
        target.block_until_ready()

    steps = 3 if jax.default_backend() == "cpu" else 50
    return 2 * source.nbytes / min(interleaved({"copy": run}, steps, 5)["copy"])
