"""From a state to a checkpoint."""

import concurrent.futures
import datetime
from collections.abc import Callable
from typing import Any

import jax

from optax_ranger._checkpoint import arrays, manifest, processes, store
from optax_ranger._checkpoint.errors import CheckpointError
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.manifest import Manifest
from optax_ranger._state import layout


def fields(
    step: int, state: Any, *, metrics: Any, ranked_by: list[str], config: Any, run: Any = None
) -> Manifest:
    """All of a manifest but its table of leaves."""
    for key, leaf in layout.leaves(state).items():
        layout.describe(key, leaf)
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(
                f"state holds a donated array at {layout.show(key)}. "
                "Keep the state that the training step returns."
            )
    return {
        "step": step,
        "written": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "metrics": metrics,
        "ranked_by": ranked_by,
        "config": config,
        "decays": manifest.decays(state),
        "status": manifest.status_of(state),
        "environment": manifest.environment(),
        "run": run,
    }


def _check_same_everywhere(entries: dict[str, layout.Entry]) -> None:
    """Only one process's copy of a leaf that is not a global array is written."""
    sums = processes.gather([entry.get("checksum") for entry in entries.values()])
    for key, *values in zip(entries, *sums, strict=True):
        if len(set(values)) > 1:
            raise CheckpointError(
                f"{layout.show(key)} differs between processes and is not a global array, so only "
                "one copy would be saved. Use jax.make_array_from_process_local_data."
            )


def start(
    folder: Folder, described: Manifest, state: Any, then: Callable[[], None] = lambda: None
) -> concurrent.futures.Future[None]:
    """Begins a checkpoint. Once this returns, `state` may be changed or donated."""

    def prepare() -> None:
        if (target := folder / described["step"]).exists():
            raise CheckpointError(f"{target} exists, and is never overwritten.")
        folder.path.mkdir(parents=True, exist_ok=True)

    processes.on_primary(prepare)
    entries, stored = {}, {}
    for key, leaf in layout.leaves(state).items():
        entries[key], array = arrays.encode(key, leaf)
        if array is not None:
            stored[key] = array
    if jax.process_count() > 1:
        _check_same_everywhere(entries)
    whole = {**described, "nodes": layout.node_types(state), "leaves": entries}
    return store.write(folder, whole, stored, then)
