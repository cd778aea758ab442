"""Saving and loading by hand, for those who keep their own loop."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from optax_ranger._checkpoint import compare, manifest, plain, processes, reading, writing
from optax_ranger._checkpoint.errors import CheckpointDamaged, CheckpointError, CheckpointMismatch
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._core import checks
from optax_ranger._rate.decay import check_monitor
from optax_ranger._rate.monitor import StallMonitor, scalar, select
from optax_ranger._state import layout


def as_floats(metrics: Any, monitor: StallMonitor | None) -> dict[str, float]:
    """The numbers in `metrics` as Python floats. One number stands for the ranked metric."""
    monitor = monitor or StallMonitor()
    if not isinstance(metrics, Mapping):
        return select(monitor, metrics)
    values = {}
    for name, value in metrics.items():
        try:
            values[str(name)] = scalar(f"metrics[{name!r}]", value)
        except (TypeError, ValueError):
            if name in dict(monitor.metrics):  # Extras, such as a confusion matrix, are ignored.
                raise
    return values


def save(
    directory: str | os.PathLike[str],
    step: int,
    state: Any,
    *,
    metrics: Mapping[str, Any] | None = None,
    monitor: StallMonitor | None = None,
    config: Any = None,
) -> None:
    """Writes `state` to `directory/step`, whole or not at all, and returns when it is on disk.

    With several processes, all must call it. It deletes nothing.

    Args:
        directory: A folder or a bucket URL. It is made if need be.
        step: The checkpoint's number. One that exists raises `CheckpointError`.
        state: Any pytree of arrays, numbers and strings, or NNX objects.
        metrics: Scores by name, by which `load(step="best")` chooses.
        monitor: Its first metric ranks the checkpoints. By default it is the optimizer's, and
            without one the lowest "loss" is the best.
        config: Settings to record: dicts, lists, dataclasses, numbers and strings.

    Examples:
        >>> orx.save("runs/by-hand", 10, {"w": jnp.ones(2)}, metrics={"loss": 0.3})
        >>> orx.latest_step("runs/by-hand")
        10
    """
    if getattr(step, "shape", None) == () and step.dtype.kind in "iu":  # type: ignore[attr-defined]
        step = int(step)
    checks.integer("step", step, least=0)
    check_monitor(monitor)
    monitor = monitor or manifest.monitor_in(state)
    described = writing.fields(
        step,
        state,
        metrics=None if metrics is None else plain.settings(as_floats(metrics, monitor), "metrics"),
        ranked_by=manifest.ranking(monitor),
        config=plain.settings(config, "config"),
    )
    if monitor and metrics and (name := described["ranked_by"][0]) not in described["metrics"]:
        raise ValueError(f"metrics lacks {name!r}, which ranks checkpoints; got {list(metrics)}.")
    writing.start(Folder(directory), described, state).result()


def existing_steps(folder: Folder) -> list[int]:
    """The steps in `folder`; raises if there are none."""
    if steps := folder.steps():
        return steps
    if not folder.path.exists():
        raise CheckpointError(f"{folder} does not exist.")
    if folder.foreign_steps():
        raise CheckpointError(f"{folder} holds Orbax checkpoints, but none by optax-ranger.")
    raise CheckpointError(f"{folder} holds no checkpoint of optax-ranger.")


def _best_step(folder: Folder) -> int:
    manifests = list(folder.manifests(warn=True).values())
    if not manifests:
        raise CheckpointDamaged(f"No checkpoint in {folder} has a whole manifest.")
    ranked_by = manifest.latest_ranking(manifests)
    if ranked := manifest.best_first(manifests, ranked_by):
        return ranked[0]
    raise CheckpointError(
        f"No checkpoint in {folder} has a finite {ranked_by[0]!r}, so none is the best. "
        "Pass metrics to save, or call run.validate."
    )


def load(directory: str | os.PathLike[str], like: Any = None, *, step: int | str = "latest") -> Any:
    """Reads a checkpoint and verifies every checksum. Nothing on disk changes.

    Args:
        directory: The folder given to `save` or `Run`.
        like: A state of the same structure, shapes and dtypes, such as a fresh one; otherwise
            `CheckpointMismatch`. The result is placed on its devices, and NNX objects in it are
            restored in place. Without it, the result is nested dicts of NumPy arrays, which
            `slow_params` and `carry_over` take too.
        step: A number, "best", or "latest", which warns and falls back if the newest is damaged.

    Examples:
        >>> for step, loss in [(1, 0.3), (2, 0.4)]:
        ...     orx.save("runs/by-hand", step, {"w": jnp.full(2, step)}, metrics={"loss": loss})
        >>> orx.load("runs/by-hand", step="best")
        {'w': array([1, 1], dtype=int32)}
    """
    if isinstance(step, str):
        checks.choice("step, unless it is a number,", step, ("latest", "best"))
    else:
        checks.integer("step", step, least=0)
    folder = Folder(directory)
    steps = existing_steps(folder)

    def attempt(number: int) -> Any:
        saved = processes.together(lambda: folder.manifest(number))
        if like is None:
            found = reading.leaves(folder, saved, dict.fromkeys(saved["leaves"]))
            return layout.nest((layout.path_of(key), leaf) for key, leaf in found.items())
        template = layout.leaves(like)
        entries = {key: layout.describe(key, leaf) for key, leaf in template.items()}
        if differences := compare.structure(saved, entries, layout.node_types(like)):
            raise CheckpointMismatch(
                f"{folder / number} does not fit `like`.{compare.listing(differences)}\n"
                "If these changes are meant, use carry_over(load(directory), like). For the "
                "weights alone, use slow_params(load(directory))."
            )
        return layout.rebuild(like, reading.leaves(folder, saved, template))

    if step == "latest":
        state, damaged = reading.newest_whole(folder, steps, attempt)
        for error in damaged.values():
            warnings.warn(f"{error} Falling back to an earlier checkpoint.", stacklevel=2)
        return state
    number = _best_step(folder) if step == "best" else int(step)
    if number not in steps:
        raise CheckpointError(f"{folder} has no step {number}; it has {steps}.")
    return attempt(number)


def latest_step(directory: str | os.PathLike[str]) -> int | None:
    """The step of the newest whole checkpoint, or None. To know that it is whole, it reads it.

    Examples:
        >>> orx.latest_step("runs/not-started") is None
        True
    """
    folder = Folder(directory)
    for step in reversed(folder.steps()):
        try:
            reading.verify(folder, step)
        except CheckpointDamaged as error:
            warnings.warn(str(error), stacklevel=2)
        else:
            return step
    return None
