"""A record behaves as the dataclass that it stands for."""

import copy
import inspect
import pickle
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from functools import partial

import pytest

from pytile.ir.expressions import Var
from pytile.ir.records import record


@pytest.fixture(params=[record, partial(dataclass, frozen=True)], ids=["record", "dataclass"])
def define(request):
    return request.param


def test_arguments_and_defaults(define):
    @define()
    class Base:
        place: int = field(default=0, kw_only=True, repr=False)

    @define()
    class Node(Base):
        name: str
        size: int = 1
        parts: list = field(default_factory=list)

    assert Base(place=2).place == 2
    assert list(inspect.signature(Node).parameters) == ["name", "size", "parts", "place"]
    assert [one.name for one in fields(Node)] == ["place", "name", "size", "parts"]
    assert Node.__match_args__ == ("name", "size", "parts")
    assert Node("a").parts is not Node("a").parts
    assert repr(replace(Node("a", place=3), size=2)).endswith(".Node(name='a', size=2, parts=[])")
    for arguments in ((), ("a", 1, [], 3)):
        with pytest.raises(TypeError, match=r"Node\.__init__"):
            Node(*arguments)


def test_comparison(define):
    @define()
    class One:
        value: object
        note: str = field(default="", compare=False)

    @define()
    class Two(One):
        other: int = 0

    @define(eq=False)
    class Unique:
        value: object

    nan = float("nan")
    assert One(1) == One(1, "note") != One(2)
    assert One(nan) == One(nan)
    assert One(1) != Two(1) == copy.deepcopy(Two(1)) != Two(1, other=1)
    assert (hash(One(1)), hash(Two(1))) == (hash((1,)), hash((1, 0)))
    assert len({Unique(1), Unique(1)}) == 2


def test_it_is_frozen_and_keeps_its_own_methods(define):
    @define(kw_only=True)
    class Node:
        size: int

        def __post_init__(self):
            object.__setattr__(self, "size", abs(self.size))

        def __repr__(self):
            return f"<{self.size}>"

    node = Node(size=-2)
    assert repr(node) == "<2>"
    with pytest.raises(FrozenInstanceError, match="cannot assign to field 'size'"):
        node.size = 3
    with pytest.raises(FrozenInstanceError, match="cannot delete field 'size'"):
        del node.size


def test_one_that_is_not_frozen(define):
    @define(frozen=False)
    class Draft:
        size: int

    draft = Draft(1)
    draft.size = 2
    assert draft == Draft(2)
    with pytest.raises(TypeError, match="unhashable"):
        hash(draft)


def test_a_copied_expression_is_found_by_an_equal_one():
    hash(original := Var("i") * 2 + 1)
    for copied in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert copied.left.left * 2 + 1 in {copied} and copied != original
