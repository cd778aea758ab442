"""Recognizing the stages in dicts from Flax's or Orbax's own serialization, which have no class."""

from optax_ranger._core import schema, trees
from optax_ranger._core.trees import Path
from optax_ranger._state.loaded import Origin
from optax_ranger._state.outline import Outline, Stage


def _keeper_of_weights(names: set[str]) -> Origin | None:
    """The class with these fields that keeps a copy of the parameters. No two are alike."""
    for known in schema.REGISTRY.values():
        if names <= known.fields.keys() and any(x.weights for x in known.fields.values()):
            needed = {k for k, x in known.fields.items() if x.holds != "inner"}
            if needed <= names:
                return Origin(known.name)
    return None


def with_copies(state: Outline) -> Outline:
    """`state`, in which the copies of the parameters are known, so that none is overlooked."""
    unknown = state.children.keys() - state.origins.keys()
    found = {path: x for path in unknown if (x := _keeper_of_weights(state.children[path]))}
    return state.with_origins(found)


def _fits(names: set[str], stage: Stage) -> bool:
    fields = stage.schema.fields
    memory = {name for name in stage.leaves if fields[name].holds == "memory"}
    return memory <= names <= set(fields) and 2 * len(names) > len(fields)


def _stage_like(path: Path, names: set[str], new: Outline) -> Origin | None:
    """The class of the stage of `new` that a dict with these keys stands for."""
    if path in new.stages and _fits(names, new.stages[path]):
        return Origin(new.stages[path].schema.name)
    fitting = [stage.schema for stage in new.stages.values() if _fits(names, stage)]
    alike = [x for x in schema.REGISTRY.values() if set(x.fields) == names]
    if fitting and len(names) > 1 and len({x.role for x in fitting + alike}) > 1:
        raise ValueError(
            f"The old state has a plain dict at {trees.show(path)}, with fields that "
            f"{fitting[0].name} shares with other optimizers. Restore it into a state of the old "
            "optimizer first, and carry that over."
        )
    return Origin(fitting[0].name) if len({x.role for x in fitting}) == 1 else None


def completed(old: Outline, new: Outline) -> Outline:
    """`old`, with what its source did not record taken from the state that is to continue it."""
    data = {path for path in new.children.keys() - new.origins.keys() if not new.stage_of(path)}
    if old.stages:
        # The first release's manifests do not tell a chain from a list.
        lists = {path for path in data if old.is_chain(path) and not old.origins[path].length}
        return old.with_origins(dict.fromkeys(lists, Origin()))
    origins = {}
    for path in sorted(old.children.keys() - data):
        names = old.children[path]
        if all(map(str.isdecimal, names)):
            origins[path] = Origin(is_chain=True)
        elif found := _keeper_of_weights(names) or _stage_like(path, names, new):
            origins[path] = found
    return old.with_origins(origins)
