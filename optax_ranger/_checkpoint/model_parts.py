"""What a model needs beside its parameters, and what in it is left out of a published file."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from optax_ranger._checkpoint.leading_axis import leading_axis_in
from optax_ranger._core import trees
from optax_ranger._core.trees import Path
from optax_ranger._state import layout
from optax_ranger._state.outline import Manifest, Outline

PARAMS, BATCH_STATS = "params", "batch_stats"  # Linen's names
STATE = "state"  # our name for an `eqx.nn.State`, and for a part that has only a position
BOXED = "value"  # the field in which Linen's boxes keep their array
_BOXES = ("Partitioned", "NNXMeta")  # the endings of their class names


def unboxed(path: Path, classes: Mapping[str, str], root: Path = ()) -> Path:
    """Returns `path`, which starts at `root`, without the fields of Linen's boxes."""
    return tuple(
        name
        for depth, name in enumerate(path)
        if name != BOXED or not classes.get(layout.key_of(root + path[:depth]), "").endswith(_BOXES)
    )


def random_streams(entries: Mapping[Path, layout.Entry]) -> set[Path]:
    """Returns the paths of the PRNG keys, and of the counter that NNX keeps beside each of its."""
    keys = {path for path, entry in entries.items() if entry["kind"] == "key"}
    counters = {(*path[:-1], "count") for path in keys if path[-1:] == ("key",)}
    return keys | {path for path in counters & entries.keys() if entries[path]["dtype"] == "uint32"}


class Choice(NamedTuple):
    """The paths in the state that the user wants in the file, and those that must stay out."""

    include: Collection[str] = ()
    exclude: Collection[str] = ()


class _Surroundings:
    """The parts of a saved state that are neither the parameters at `root` nor an optimizer's.

    Attributes:
        nodes: Those that lie beside `root`, or beside a node that holds it.
    """

    def __init__(self, manifest: Manifest, state: Outline, root: Path) -> None:
        self._state, self._classes, self._root = state, manifest["nodes"], root
        self._leading_axes = len(leading_axis_in(manifest["leaves"]))
        self._own = state.below(root)
        self._modules = {path[:depth] for path in self._own for depth in range(1, len(path))}
        # An `eqx.nn.State` is saved like a list, with an item for each `StateIndex` of the model.
        indices = [layout.path_of(key) for key, x in self._classes.items() if x == "StateIndex"]
        count = sum(trees.is_within(x, root) and x not in state.children for x in indices)
        self._state_items = set(map(str, range(count)))
        self.nodes: list[Path] = []
        for node in (x for depth in range(len(root)) for x in self._inside(root[:depth])):
            if not any(trees.is_within(x, node) for x in (root, *state.stages)):
                # What `variables.pop("params")` leaves is a dict of collections.
                inside = state.children.get(node, ())
                is_dict_of_collections = BATCH_STATS in inside and PARAMS not in inside
                self.nodes += self._inside(node) if is_dict_of_collections else [node]

    def _inside(self, node: Path) -> list[Path]:
        return [(*node, name) for name in sorted(self._state.children[node])]

    def _is_trained(self, node: Path) -> bool:
        """Returns whether `node` has the paths and shapes of some optimizer's parameters."""
        leaves = {(path, spec.shape) for path, spec in self._state.below(node).items()}
        return any(x.held and x.held <= leaves for x in self._state.stages.values())

    def _may_be_anothers(self, node: Path) -> bool:
        """Returns whether `node` lies as near to another optimizer, or is one of two alike."""
        holder, stages = trees.shared_prefix(node, self._root), self._state.stages.values()
        owners = {x.owner for x in stages if x.held and trees.is_within(x.path, holder)}
        statistics = (x for x in self.nodes if x != node and x[-1] == BATCH_STATS)
        taken = set(self._own).union(*map(self._state.below, statistics))
        return len(owners) > 1 or not taken.isdisjoint(self._state.below(node))

    def surround_a_model(self) -> bool:
        """Returns whether `root` is a model's parameters, and not some other part of the state."""
        root = self._root
        return root[-1:] == (PARAMS,) or bool(self._state_items) or self._is_trained(root)

    def is_equinox_state(self, node: Path) -> bool:
        """Returns whether `node` has the form of the model's `eqx.nn.State`."""
        is_plain = layout.key_of(node) not in self._classes
        return is_plain and self._state.children.get(node) == self._state_items

    def verdict(self, node: Path) -> Literal["needed", "not needed", "unclear"]:
        """Returns whether the model needs `node` to run."""
        if node[-1] == BATCH_STATS and self._root == (*node[:-1], PARAMS):
            return "needed"
        if node[-1] == BATCH_STATS or self.is_equinox_state(node):
            return "unclear" if self._may_be_anothers(node) else "needed"
        leaves = self._state.below(node)
        is_copy = leaves.keys() <= self._own.keys()  # such as an average or a target network
        is_other_model = self._is_trained(node) or self._is_trained((*node, PARAMS))
        if is_copy or is_other_model or node[-1] == "opt_state":
            return "not needed"
        # Counts, keys and metrics are single leaves or scalars, and so are not among these.
        arrays = [x for path, x in leaves.items() if path and len(x.shape) > self._leading_axes]
        # A collection of Linen's, or a split of NNX's, adds variables to the parameters' modules.
        if any(path[:-1] in self._modules for path in leaves):
            return "needed" if arrays and not self._may_be_anothers(node) else "unclear"
        return "unclear" if any(x.is_inexact for x in arrays) else "not needed"


def beside(
    manifest: Manifest, state: Outline, root: Path, was_found: bool, choice: Choice
) -> dict[str, Path]:
    """Returns the nodes that the model needs beside its parameters, by their names in a file.

    `was_found` says that `root` was recognized as the parameters, and not named by the user. It
    raises where a node may or may not belong to the model, unless `choice` settles that.
    """
    around = _Surroundings(manifest, state, root)
    nodes = {trees.show(node): node for node in around.nodes}
    include, exclude = ({at.strip("/") for at in paths} for paths in choice)
    if unknown := (include | exclude) - nodes.keys():
        raise ValueError(
            f"--include and --exclude take a part of the state beside the parameters, and "
            f"{min(unknown)} is none. These are: {', '.join(nodes) or 'none'}."
        )
    if both := include & exclude:
        raise ValueError(f"{min(both)} is given to both --include and --exclude.")
    judged = nodes if was_found or around.surround_a_model() else {}
    verdicts = {at: around.verdict(node) for at, node in judged.items() if at not in exclude}
    verdicts |= dict.fromkeys(sorted(include), "needed")
    if unclear := [at for at, verdict in verdicts.items() if verdict == "unclear"]:
        raise ValueError(
            f"The state has arrays in {', '.join(unclear)}, which the model at {trees.show(root)} "
            f"may need to run. Pass --include {unclear[0]} or --exclude {unclear[0]}."
        )
    parts: dict[str, Path] = {}
    for node in (nodes[at] for at, verdict in verdicts.items() if verdict == "needed"):
        name = STATE if node[-1].isdecimal() or around.is_equinox_state(node) else node[-1]
        if parts.setdefault(name, node) != node:
            raise ValueError(
                f"{trees.show(parts[name])} and {trees.show(node)} would both be named {name}. "
                "Leave one out with --exclude."
            )
        if name in state.children.get(root, ()):
            raise ValueError(
                f"{trees.show(node)} would be named {name}, as some of the parameters are. Pass "
                f"--exclude {trees.show(node)}, and export it by itself with --at."
            )
    return parts
