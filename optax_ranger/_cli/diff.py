"""`optax-ranger diff`: the settings and leaves in which two checkpoints differ."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optax_ranger._checkpoint import compare, reading
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.manifest import Manifest
from optax_ranger._cli.inspect import locate
from optax_ranger._state import layout

Side = tuple[Folder, Manifest]


def _open(directory: str) -> Side:
    folder, steps = locate(directory)
    return folder, folder.manifest(steps[-1])


def _settings(saved: Manifest) -> dict[str, Any]:
    run = saved["run"] or {}
    # An iterator's own state can be long, and shows in the next batch.
    data = [{k: v for k, v in place.items() if k != "iterator"} for place in run.get("data", [])]
    return {
        "checkpoint": saved["step"],
        "config": saved["config"] or {},
        "seed": run.get("seed"),
        "monitor": run.get("monitor"),
        "monitor_state": run.get("monitor_state"),
        "data": data[0] if len(data) == 1 else dict(enumerate(data)),
        "metrics": saved["metrics"] or {},
    }


def _distance(a: Any, b: Any) -> str | None:
    """How two leaves of one shape differ, or None if no bit does."""
    x, y = (np.asarray(jax.random.key_data(v) if isinstance(v, jax.Array) else v) for v in (a, b))
    if x.dtype.kind in "OU" or y.dtype.kind in "OU":
        return None if a == b else f"{a!r} -> {b!r}"
    if x.dtype == y.dtype and x.tobytes() == y.tobytes():
        return None
    if x.ndim == 0:
        return None if x.dtype != y.dtype and x == y else f"{x!s} -> {y!s}"
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    x, y = x.astype(wide), y.astype(wide)
    unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
    if not unequal.any():
        return "equal values in other bits"
    with np.errstate(all="ignore"):
        gaps = np.abs(x[unequal] - y[unequal])
        share = np.linalg.norm(gaps) / np.linalg.norm(x)
    return (
        f"{unequal.sum()} of {x.size} differ, by up to {gaps.max():.3g} ({share:.3g} of the norm)"
    )


def differences(first: Side, second: Side) -> Iterator[str]:
    """One line for each difference. Every array that is compared is verified too."""
    a, b = first[1], second[1]
    old, new = _settings(a), _settings(b)
    found = [d for name in old for d in compare.changes(name, old[name], new[name])]
    found += compare.decays(a["decays"], b["decays"])
    found += compare.structure(a, b["leaves"], b["nodes"])
    yield from (line for _, line in found)
    shared = {
        key: reading.size(entry)
        for key, entry in a["leaves"].items()
        if key in b["leaves"]
        and entry["shape"] == b["leaves"][key]["shape"]
        and entry.get("impl") == b["leaves"][key].get("impl")
    }
    for group in reading.groups(shared):
        like = dict.fromkeys(group)
        left, right = (reading.leaves(*side, like, alone=True) for side in (first, second))
        for key in group:
            if distance := _distance(left[key], right[key]):
                yield f"{layout.show(key)}: {distance}"


def run(first: str, second: str) -> int:
    """Prints the differences. Returns 1 if there are any."""
    sides = _open(first), _open(second)
    lines = list(differences(*sides))
    for label, (folder, saved) in zip("AB", sides, strict=True):
        print(f"{label}: {folder / saved['step']}")
    environments = (saved["environment"] for _, saved in sides)
    notes = [line for _, line in compare.changes("environment", *environments)]
    print("\n".join([*notes, *(lines or ["The same settings, and the same bits in every leaf."])]))
    return int(bool(lines))
