"""IR and programs as tables of plain values, which can be hashed, and stored as JSON."""

import dataclasses
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from pytile.emit.program import Launch, Program
from pytile.errors import Location
from pytile.ir.dtypes import ALL_DTYPES, TFLOAT32, DType
from pytile.ir.expressions import Binary, Buffer, Cast, Const, Select, Unary, Var
from pytile.ir.remarks import Remark
from pytile.ir.statements import Im2col, TensorMap

Row = tuple[Any, ...]  # a kind, then a plain value or the numbers of earlier rows

_PLAIN = (type(None), bool, int, str)
_CLASSES = (Program, Launch, Remark, TensorMap, Im2col, Location, Buffer, Var, Const, Binary, Unary, Cast, Select)
# Reading a table can make nothing else.
_MAKERS: dict[str, Callable[[list[Any]], object]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    **{kind.__name__: lambda parts, kind=kind: kind(*parts) for kind in _CLASSES},
}


class UnstorableError(Exception):
    """The value holds something that has no row."""


class Table:
    """Equal values share a row. Variables and buffers, which compare by identity, each have their own."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.values: list[Any] = []  # by row
        self._by_row: dict[Row, int] = {}
        self._by_id: dict[int, tuple[object, int]] = {}  # holding the value keeps its id from being reused

    def add(self, value: object) -> int:
        """The number of its row."""
        if known := self._by_id.get(id(value)):
            return known[1]
        row, number = self._row(value), len(self.rows)
        if not (dataclasses.is_dataclass(value) and type(value).__eq__ is object.__eq__):
            number = self._by_row.setdefault(row, number)
        if number == len(self.rows):
            self.rows.append(row)
            self.values.append(value)
        self._by_id[id(value)] = value, number
        return number

    def extended(self, rows: Iterable[Row]) -> list[Any]:
        """Its values, then those of the rows that a table with the same beginning went on with."""
        values = list(self.values)
        for kind, *content in rows:
            if kind in _MAKERS:
                values.append(_MAKERS[kind]([values[number] for number in content]))
            elif kind == "float":
                values.append(struct.unpack("d", bytes.fromhex(content[0]))[0])
            elif kind == "DType":
                values.append(TFLOAT32 if content[1] else ALL_DTYPES[content[0]])
            elif any(kind == plain.__name__ for plain in _PLAIN):
                values.append(content[0])
            else:
                raise UnstorableError(kind)
        return values

    def _row(self, value: object) -> Row:
        kind: type = type(value)
        if kind in _PLAIN:
            return kind.__name__, value
        if dataclasses.is_dataclass(kind):
            return kind.__name__, *[self.add(getattr(value, name)) for name in _field_names(kind)]
        match value:
            case tuple() | list():
                return kind.__name__, *map(self.add, value)
            case DType():
                return "DType", str(value), value is TFLOAT32
            case str():
                return "str", str(value)
            case float():
                return "float", struct.pack("d", value).hex()
            case range():
                return "range", value.start, value.stop, value.step
            case frozenset():
                return "frozenset", *sorted(map(self.add, value))
            case Mapping():
                return "dict", *(self.add(part) for item in value.items() for part in item)
        raise UnstorableError(kind.__name__)


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))
