"""Agreement between the processes of `jax.distributed`. With one process, all of it is free."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ranger._checkpoint import errors

Result = TypeVar("Result")

# Lengths are rounded up to this, since each new length compiles a new collective.
_BLOCK = 1024


def is_primary() -> bool:
    """Whether this is the process that writes history and tidies the folder."""
    return jax.process_index() == 0


def gather(value: Result) -> list[Result]:
    """Each process's JSON value. All processes must call it."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(longest + -longest % _BLOCK), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together(action: Callable[[], Result]) -> Result:
    """Runs `action`; if it fails in any process, it fails in all, and none is left waiting."""
    if jax.process_count() == 1:
        return action()
    own: Exception | None = None
    try:
        result = action()
    except Exception as error:
        own = error
    reports = gather(own and [type(own).__name__, str(own)])
    failures: list[Any] = [(index, *report) for index, report in enumerate(reports) if report]
    if not failures:
        return result
    # Damage is answered by falling back, which is right only if nothing worse has happened.
    index, name, message = min(failures, key=lambda failure: failure[1] == "CheckpointDamaged")
    if own is not None and type(own).__name__ == name:
        raise own
    raise getattr(errors, name, errors.CheckpointError)(f"In process {index}: {message}") from own


def from_primary(action: Callable[[], Result]) -> Result:
    """What `action` gives in the primary process, which must be JSON, in every process."""
    return cast(Result, gather(together(lambda: action() if is_primary() else None))[0])


def on_primary(action: Callable[[], object]) -> None:
    """Runs `action` in the primary process, while the others wait for it."""
    together(lambda: action() if is_primary() else None)
