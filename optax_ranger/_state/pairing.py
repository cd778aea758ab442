"""Which stage of an old state each stage of a new one continues.

Stages of one role are paired within the optimizer of the same name, then by the parameters that
they hold, and by order only within one chain. Where two readings remain, there is no pair.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from optax_ranger._core import trees
from optax_ranger._core.trees import Path
from optax_ranger._state.outline import Outline, Parameter, Stage

Stages = Sequence[Stage]
Pairs = dict[Stage, Stage]


def _scopes(state: Outline) -> dict[Stage, set[Parameter]]:
    """The parameters that each stage acts on, as far as the moments around it show."""
    below: dict[Path, set[Parameter]] = defaultdict(set)
    for stage in state.stages.values():
        for depth in range(len(stage.path) + 1):
            below[stage.path[:depth]] |= stage.held

    def scope(path: Path) -> set[Parameter]:
        is_mask = path in state.stages and state.stages[path].schema.role == "masked"
        in_optimizer = bool(path) and (state.is_chain(path[:-1]) or state.stage_of(path))
        return below[path] if below[path] or is_mask or not in_optimizer else scope(path[:-1])

    return {stage: scope(path) for path, stage in state.stages.items()}


def _are_nested(a: Path, b: Path) -> bool:
    return trees.is_within(a, b) or trees.is_within(b, a)


def _setting(stage: Stage) -> Hashable:
    """What tells two stages of one role apart, other than their order."""
    return stage.schema.name, frozenset(x.schema.role for x in (stage, *stage.ancestors()))


class Pairing:
    """Pairs the stages of two outlines.

    Attributes:
        partners: The old stage whose counts and scalars each new stage takes.
        holders: For each new stage, the old stage that has each of its parameters.
    """

    def __init__(self, old: Outline, new: Outline) -> None:
        self._old, self._new = old, new
        self._scopes = _scopes(old) | _scopes(new)
        self._owners = [{stage.owner for stage in x.stages.values()} for x in (old, new)]
        self.partners: Pairs = {}
        self.holders: dict[Stage, dict[Path, Stage]] = defaultdict(dict)
        olds, news = (self._by(x, lambda s: (s.owner, s.schema.role)) for x in (old, new))
        for key, stages in news.items():
            self._pair(stages, olds.get(key, []))
        # What is left may have moved to another holder, such as from a tuple to a TrainState.
        used = {*self.partners.values(), *(x for h in self.holders.values() for x in h.values())}
        olds, news = (self._by(x, lambda s: s.schema.role) for x in (old, new))
        for role, stages in news.items():
            left = [stage for stage in stages if stage not in self.partners]
            self._pair(left, [x for x in olds.get(role, []) if x not in used], moved=True)

    @staticmethod
    def _by(state: Outline, key: Callable[[Stage], Hashable]) -> dict[Hashable, list[Stage]]:
        groups = defaultdict(list)
        for stage in state.stages.values():
            if stage.schema.fields:
                groups[key(stage)].append(stage)
        return groups

    def _may_have_moved(self, new: Stage, old: Stage) -> bool:
        """Whether one optimizer may now be the other: not if either name is in both states."""
        old_owners, new_owners = self._owners
        is_renamed = old.owner not in new_owners and new.owner not in old_owners
        return old.owner != new.owner and (is_renamed or _are_nested(old.owner, new.owner))

    def _overlap(self, a: Stage, b: Stage) -> bool:
        """Whether two stages act on some of the same parameters."""
        if self._scopes[a] and self._scopes[b]:
            return not self._scopes[a].isdisjoint(self._scopes[b])
        return _are_nested(a.labels, b.labels)

    def _pair(self, news: Stages, all_olds: Stages, moved: bool = False) -> None:
        for new in news:
            olds = [x for x in all_olds if not moved or self._may_have_moved(new, x)]
            partner = (
                self._by_parameter(new, news, olds) if new.held else self._by_scope(new, news, olds)
            )
            if partner:
                self.partners[new] = partner

    def _by_parameter(self, new: Stage, news: Stages, olds: Stages) -> Stage | None:
        chosen: dict[Hashable, Stage | None] = {}
        for parameter in sorted(new.held):
            rivals, candidates = (
                tuple(x for x in xs if parameter in x.held) for xs in (news, olds)
            )
            if (rivals, candidates) not in chosen:
                chosen[rivals, candidates] = self._choose(new, rivals, candidates)
            if holder := chosen[rivals, candidates]:
                self.holders[new][parameter[0]] = holder
        votes = Counter(self.holders[new].values())
        return max(votes, key=lambda x: (x.labels == new.labels, votes[x]), default=None)

    def _by_scope(self, new: Stage, news: Stages, olds: Stages) -> Stage | None:
        if candidates := [x for x in olds if self._overlap(new, x)]:
            return self._choose(new, [x for x in news if self._overlap(new, x)], candidates)
        # Its parameters are all new. It still continues a stage at its path that no other does.
        free = [old for old in olds if not any(self._overlap(x, old) for x in news)]
        return next((old for old in free if old.path == new.path), None)

    def _choose(self, new: Stage, rivals: Stages, candidates: Stages) -> Stage | None:
        """The candidate for `new`, which is one of the `rivals` for them."""
        shared = {x.labels for x in rivals} & {x.labels for x in candidates}

        def competes(stage: Stage) -> bool:
            return stage.labels == new.labels or shared.isdisjoint({stage.labels, new.labels})

        news, olds = (list(filter(competes, stages)) for stages in (rivals, candidates))
        return self._align(news, olds).get(new)

    def _align(self, news: Stages, olds: Stages) -> Pairs:
        """Pairs stages that act on the same parameters."""
        if not news or not olds:
            return {}
        if len(news) == len(olds) == 1:
            return {news[0]: olds[0]}
        settings = Counter(map(_setting, news)), Counter(map(_setting, olds))
        is_mixed = len(settings[0] | settings[1]) > 1
        if is_mixed and (len(news) != len(olds) or settings[0] == settings[1]):
            return self._align_each(news, olds, _setting)
        by_position = self._by_position(news, olds)
        in_one_chain = all(len({(x.owner, x.labels) for x in xs}) == 1 for xs in (news, olds))
        if len(news) != len(olds) or not in_one_chain:
            return by_position
        by_order = dict(zip(news, olds, strict=True))
        agreed = {new: old for new, old in by_position.items() if by_order[new] is old}
        return by_order if agreed == by_position else agreed

    def _align_each(self, news: Stages, olds: Stages, key: Callable[[Stage], Hashable]) -> Pairs:
        pairs: Pairs = {}
        for value in dict.fromkeys(map(key, news)):
            pairs |= self._align(*([x for x in xs if key(x) == value] for xs in (news, olds)))
        return pairs

    def _by_position(self, news: Stages, olds: Stages) -> Pairs:
        """Pairs by the place where the paths part, unless that is a chain of another length."""
        fork = trees.shared_prefix(*(stage.path for stage in (*news, *olds)))
        old, new = self._old.origins.get(fork), self._new.origins.get(fork)
        if self._old.is_chain(fork) or self._new.is_chain(fork):
            if not (old and new and old.length == new.length and old.length):
                return {}
        elif fork in self._old.stages or fork in self._new.stages:
            return {}
        return self._align_each(news, olds, lambda stage: stage.path[: len(fork) + 1])

    def predecessors(self, new: Stage) -> list[Stage]:
        """The old stages, of any role, that trained the parameters of `new`."""
        olds = [x for x in self._old.stages.values() if x.leaves and self._overlap(new, x)]
        if own := [x for x in olds if x.owner == new.owner]:
            return own
        moved = [x for x in olds if self._may_have_moved(new, x)]
        return moved if len({x.owner for x in moved}) == 1 else []
