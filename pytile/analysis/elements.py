"""Which of the earlier accesses of one iteration may reach the same element as a later one?"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from pytile.analysis.dependence import Dependences
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import INT64
from pytile.ir.expressions import Buffer, Expr, Load, binary, cast
from pytile.ir.walk import loads

Note = TypeVar("Note")
_Terms = tuple[frozenset[tuple[Expr, int]], ...]  # of each index
_Entry = tuple[int, Load, Note]


class Elements(Generic[Note]):
    """Accesses, each with a note. One with no indices may reach any element of its buffer.

    Most differ only by constants, so they are grouped by the rest of their indices, and not compared one by one.
    """

    def __init__(self, dependences: Dependences, facts: Facts, changing: Collection[Buffer]) -> None:
        self._dependences, self._facts, self._changing, self._count = dependences, facts, changing, 0
        self._groups: dict[tuple[Buffer, _Terms], dict[tuple[int, ...], list[_Entry[Note]]]] = {}

    def add(self, element: Load, note: Note) -> None:
        terms, constants = self._split(element)
        self._count += 1
        group = self._groups.setdefault((element.buffer, terms), defaultdict(list))
        group[constants].append((self._count, element, note))

    def reaching(self, element: Load) -> list[Note]:
        """The notes of those that are not proved apart from it, in order."""
        return [note for _, _, note in sorted(self._entries(element))]

    def _entries(self, element: Load) -> Iterator[_Entry[Note]]:
        for (buffer, terms), group in self._groups.items():
            if not self._dependences.share_bytes(buffer.root, element.buffer.root):
                continue
            own_terms, constants = self._split(element)
            if buffer is element.buffer and terms == own_terms:
                yield from group.get(constants, ())
            else:
                yield from (it for alike in group.values() if not self._are_apart(element, alike) for it in alike)

    def _split(self, element: Load) -> tuple[_Terms, tuple[int, ...]]:
        if not self._is_fixed(element):
            return (), ()  # so all of their group coincide
        forms = [self._facts.linear(cast(index, INT64)) for index in element.indices]
        return tuple(frozenset(it.terms.items()) for it in forms), tuple(it.constant for it in forms)

    def _is_fixed(self, element: Load) -> bool:
        """Whether its indices mean the same all through the iteration."""
        return all(it.buffer.root not in self._changing for index in element.indices for it in loads(index))

    def _are_apart(self, first: Load, alike: list[_Entry[Note]]) -> bool:
        second = alike[0][1]
        if first.buffer is not second.buffer or not (self._is_fixed(first) and self._is_fixed(second)):
            return False
        return any(self._facts.proves(binary("!=", *pair)) for pair in zip(first.indices, second.indices, strict=False))
