"""With no reference, candidates must agree with each other. This decides whom to trust when they do not.

A count of votes would not do: a tile that is wrong is wrong in the same way for every number of stages and threads.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from pytile.analysis.coverage import Axis
from pytile.autotuner.candidates import Config, keywords
from pytile.autotuner.keys import described
from pytile.autotuner.results import Results
from pytile.ir.function import PrimFunc
from pytile.ir.statements import Atomic, Invoke
from pytile.ir.walk import statements

Key = TypeVar("Key", bound=Hashable)

NOT_THE_DEFAULT = "not the default"
_MOST_KEPT = 4  # sets of results, which may be large


class Evidence(NamedTuple):
    """What speaks against a candidate, whatever the others give."""

    flaws: frozenset[Axis | str]  # it leaves out part of a tensor
    doubts: frozenset[Axis | str]  # a tile hangs over an axis, or a value is not one that the author had in mind


@dataclass(eq=False)
class _Group(Generic[Key]):
    """Candidates that agree. A flaw or a doubt that one of them is free of does not explain their results."""

    members: dict[Key, Config]
    evidence: Evidence
    inputs: int
    results: Results | None
    is_void: bool
    is_blank: bool

    @property
    def first(self) -> Config:
        return next(iter(self.members.values()))

    def values_of(self, name: str, default: object) -> set[str]:
        return {repr(described(config.get(name, default))) for config in self.members.values()}


def depends_on_schedule(function: PrimFunc) -> bool:
    """Each thread draws random numbers of its own, and an atomic's old value depends on the order of the others."""
    return any(
        (isinstance(it, Invoke) and it.name == "Philox") or (isinstance(it, Atomic) and it.result and it.op != "load")
        for kernel in function.kernels
        for it in statements(kernel.body)
    )


class Agreement(Generic[Key]):
    def __init__(self, defaults: Config, is_listed: bool, trusts_defaults: bool = False) -> None:
        self._defaults, self._is_listed, self._trusts_defaults = defaults, is_listed, trusts_defaults
        self._groups: list[_Group[Key]] = []
        self.may_differ = False  # then a disagreement shows nothing

    def add(self, key: Key, config: Config, results: Results, inputs: int, evidence: Evidence) -> None:
        """Candidates are compared if they had the same `inputs`."""
        for group in (it for it in self._groups if it.inputs == inputs):
            is_more_ragged = any(isinstance(it, Axis) for it in evidence.doubts ^ group.evidence.doubts)
            if group.results and group.results.match(results, checks_bias=is_more_ragged):
                group.members[key] = config
                flaws, doubts = group.evidence
                group.evidence = Evidence(flaws & (evidence.flaws | {"unwritten"}), doubts & evidence.doubts)
                return
        flaws = evidence.flaws if results.is_whole else evidence.flaws | {"unwritten"}
        evidence = Evidence(flaws, evidence.doubts)
        self._groups.append(_Group({key: config}, evidence, inputs, results, results.is_void, results.are_blank))
        kept = [it for it in self._groups if it.results]
        if len(kept) > _MOST_KEPT:
            trusted = self._trusted()
            min(reversed(kept), key=lambda it: (it.inputs == inputs, it in trusted, len(it.members))).results = None

    def rejected(self) -> dict[Key, str]:
        reasons: dict[Key, str] = {}
        for group in self._groups:
            if rival := next((it for it in self._groups if self._beats(it, group)), None):
                reason = f"its results differ from those of {rival.first}, which are trusted more"
                reasons |= dict.fromkeys(group.members, reason)
        return reasons

    def dispute(self) -> str | None:
        """The values of two that disagree, if nothing tells which is right."""
        trusted = self._trusted() or self._groups
        pairs = ((a, b) for a in trusted for b in self._groups if a is not b and a.inputs == b.inputs)
        for a, b in pairs:
            if not (self._cannot_tell(a, b) or self._beats(a, b)):
                return min((_contrast(x, y) for x in a.members.values() for y in b.members.values()), key=len)
        return None

    @property
    def is_void(self) -> bool:
        """Results that are all NaN agree, and prove nothing."""
        return any(it.is_void for it in self._trusted())

    @property
    def is_worth_repeating(self) -> bool:
        """Other inputs may show more of made-up values than these did."""
        return not self._is_listed and any(it.is_blank for it in self._trusted())

    def _trusted(self) -> list[_Group[Key]]:
        return [group for group in self._groups if not any(self._beats(it, group) for it in self._groups)]

    def _beats(self, ours: _Group[Key], theirs: _Group[Key]) -> bool:
        if ours is theirs or ours.inputs != theirs.inputs:
            return False
        if by_flaws := _fewer(ours.evidence.flaws, theirs.evidence.flaws):
            return by_flaws > 0
        if self._trusts_defaults and NOT_THE_DEFAULT in ours.evidence.doubts ^ theirs.evidence.doubts:
            return NOT_THE_DEFAULT in theirs.evidence.doubts
        if self._cannot_tell(ours, theirs):  # and so would not show that a made-up value is wrong
            return (
                not self._is_listed and _fewer(*(it.evidence.doubts - {NOT_THE_DEFAULT} for it in (ours, theirs))) > 0
            )
        return _fewer(ours.evidence.doubts, theirs.evidence.doubts) + _steadier(ours, theirs, self._defaults) > 0

    def _cannot_tell(self, ours: _Group[Key], theirs: _Group[Key]) -> bool:
        return self.may_differ or (ours.is_blank and theirs.is_blank)


def _contrast(*configs: Config) -> str:
    names = [it for it in configs[0] | configs[1] if described(configs[0].get(it)) != described(configs[1].get(it))]
    return " and ".join(str({name: it[name] for name in names if name in it}) for it in configs)


def _fewer(ours: frozenset[Axis | str], theirs: frozenset[Axis | str]) -> int:
    return (ours < theirs) - (theirs < ours)


def _steadier(ours: _Group[Key], theirs: _Group[Key], defaults: Config) -> int:
    """A right result holds for several values of the parameter that parts the groups. A wrong one seldom does."""
    names = {name for group in (ours, theirs) for config in group.members.values() for name in keywords(config)}
    values = [[it.values_of(name, defaults.get(name)) for it in (ours, theirs)] for name in names]
    counts = [(len(a), len(b)) for a, b in values if a.isdisjoint(b)] or [(len(ours.members), len(theirs.members))]
    return all(a > 1 == b for a, b in counts) - all(b > 1 == a for a, b in counts)
