"""How the state in a checkpoint differs from the one that the code has built."""

import numpy as np

from optax_ranger._core import trees
from optax_ranger._core.trees import PyTree
from optax_ranger._state import layout, outline
from optax_ranger._state.outline import Manifest, Outline

# The fields of a rate state whose leaves follow from the decay's settings.
_DECAY_FIELDS = ("monitor_state", "trigger_counters")


def _decay_parts(*outlines: Outline) -> list[trees.Path]:
    stages = [stage for found in outlines for stage in found.stages.values()]
    return [x.at(field) for x in stages if x.schema.role == "rate" for field in _DECAY_FIELDS]


def between(saved: Manifest, state: PyTree, skip_decay: bool = False) -> list[str]:
    """One line for each node whose class, and each leaf whose type, differs from the saved one.

    With `skip_decay`, those that follow from a change of the `LRDecay` are left out.
    """
    entries = {key: layout.describe(key, leaf) for key, leaf in layout.leaves(state).items()}
    nodes = layout.node_types(state)
    changes = [
        (key, f"{name} -> {nodes[key]}")
        for key, name in saved["nodes"].items()
        if nodes.get(key, name) != name
    ]
    for key in {**saved["leaves"], **entries}:
        old, new = saved["leaves"].get(key), entries.get(key)
        if old is None or new is None or not layout.fits(old, new):
            told = (layout.summary(entry) if entry else "(absent)" for entry in (old, new))
            changes.append((key, " -> ".join(told)))
    skipped = (
        _decay_parts(outline.of_manifest(saved), outline.of_stages(state)) if skip_decay else []
    )
    return [
        f"state {layout.show(key)}: {change}"
        for key, change in changes
        if not any(trees.is_within(layout.path_of(key), part) for part in skipped)
    ]


def injected_constants(state: PyTree) -> dict[str, np.ndarray]:
    """By key, the values that `optax.inject_hyperparams` keeps in the state, but no schedule's."""
    if not any(x.schema.role == "hyperparams" for x in outline.of_stages(state).stages.values()):
        return {}
    found, leaves = outline.of_state(state), layout.leaves(state)
    constants = {}
    for stage in found.stages.values():
        if stage.schema.role == "hyperparams":
            scheduled = found.children.get(stage.at("hyperparams_states"), set())
            for rest in stage.leaves.get("hyperparams", ()):
                if rest[0] not in scheduled:
                    key = layout.key_of(stage.at("hyperparams", rest))
                    constants[key] = np.array(leaves[key])
    return constants
