"""What a piece of Python can reach: the outer names that code uses, and whose code and objects are worth a look."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from importlib.util import resolve_name
from itertools import islice, pairwise, takewhile
from types import CellType, CodeType, FunctionType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

MISSING: Any = object()

_WITH_KERNELS: set[str] = set()
_STANDARD = frozenset({*sys.stdlib_module_names, "pytile", "tilelang", "torch", "numpy"} - {"__main__", "test"})
_MADE_AT_RUN_TIME = 1 << 9  # among a class's flags
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")
_LOADS = (*_CONSTANTS, *_VARIABLES, "LOAD_GLOBAL")
_READ_ALL = frozenset({"vars", "__dict__", "asdict", "astuple", "attrgetter", "to_dict", "model_dump"})
_PYTHONS_OWN = ("__annotations__", "__slotnames__", "__weakref__", "__dict__")


class Step(NamedTuple):
    """`search` is a `getattr` with a computed name."""

    kind: Literal["attribute", "item", "has", "call", "search"]
    key: Any = None


class Variable(NamedTuple):
    """In a step's key, or in a tuple there, where the other parts are constants."""

    name: str


class Path(NamedTuple):
    """A name from outside a function, and the simple steps that follow it, as in `config.SIZES["m"]`."""

    kind: Literal["global", "free", "import"]
    name: str
    steps: tuple[Step, ...] = ()


class Usage(NamedTuple):
    paths: tuple[Path, ...]
    attributes: frozenset[str]  # that it reads, of any object
    optional: frozenset[str]  # those that it names to `getattr` or `hasattr`
    reads_all: bool  # whether it may read attributes that it does not name
    compares_objects: bool  # with `is` or `id`
    assigned: frozenset[str]  # the variables that it assigns, and the parameters of the functions inside it


def is_standard(module: str | None) -> bool:
    """Whether it is one of those whose state is no part of any kernel."""
    return (module or "").partition(".")[0] in _STANDARD


def is_library(module: str | None) -> bool:
    """Whether its code is not the author's: it is standard, or is installed and holds no kernels."""
    package = (module or "").partition(".")[0]
    return package in _STANDARD or (package not in _WITH_KERNELS and _is_installed(package))


def is_library_class(kind: type) -> bool:
    """One that `exec` or `make_dataclass` defines names a standard module, but is the author's."""
    if kind.__module__ in ("builtins", "types"):
        return not kind.__flags__ & _MADE_AT_RUN_TIME
    return is_library(kind.__module__)


def note_kernels_in(function: FunctionType) -> None:
    _WITH_KERNELS.add(module_of(function).partition(".")[0])


def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and "-packages/" in str(vars(module).get("__file__"))


def is_pytiles(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "pytile"


def module_of(function: FunctionType) -> str:
    """Where its code was written. A wrapper's `__module__` is that of what it wraps."""
    return str(function.__globals__.get("__name__"))


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def fields_of(owner: object) -> dict[str, Any]:
    """An object's own attributes, but for those that are computed on first use."""
    kind: type = type(owner)
    slots, computed = _layout(kind)
    fields = dict(vars(owner)) if kind.__dictoffset__ else {}
    for name in slots:
        if (value := getattr(owner, name, MISSING)) is not MISSING:
            fields[name] = value
    for name in computed:
        fields.pop(name, None)
    return fields


@lru_cache(maxsize=1024)
def _layout(kind: type) -> tuple[list[str], list[str]]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    slots = [name for name, it in members if isinstance(it, MemberDescriptorType) and not name.startswith("__")]
    computed = [name for name, it in members if isinstance(it, cached_property)]
    return slots, [*computed, *_PYTHONS_OWN] if issubclass(kind, type) else computed


def imported(path: Path, function: FunctionType) -> Any:
    """The module that an `import` inside the function names, if it has been loaded."""
    is_relative = path.name.startswith(".")
    package = function.__globals__.get("__package__")
    return sys.modules.get(resolve_name(path.name, package) if is_relative and package else path.name)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Itself, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    """Of the code and all inside it. It is read from bytecode, since a plain function need have no source."""
    instructions = list(_single_instructions(code))
    paths: list[Path] = []
    attributes = {it.argval for it in instructions if it.opname in _ATTRIBUTES}
    stores = [it.argval for it in instructions if it.opname.startswith("STORE_FAST") or it.opname == "STORE_DEREF"]
    assigned = {name for it in stores for name in (it if isinstance(it, tuple) else (it,))}
    optional: set[str] = set()
    reads_all = not _READ_ALL.isdisjoint(code.co_names)
    compares = "id" in code.co_names or any(
        it.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, it in pairwise(instructions)
    )
    for place, it in enumerate(instructions):
        if it.opname == "LOAD_GLOBAL" and it.argval in ("getattr", "hasattr"):
            name = _constant_name(instructions[place + 1 :])
            optional |= {name} if name else set()
            owner, after = instructions[place + 1 : place + 3]
            if not name and owner.opname == "LOAD_GLOBAL" and after.opname in _LOADS:
                paths.append(Path("global", owner.argval, (Step("search"),)))
            else:
                reads_all |= not name
        if it.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL"):
            paths.append(Path("global", it.argval, tuple(_steps(instructions, place + 1))))
        elif it.opname.endswith("DEREF") and it.argval in code.co_freevars:
            paths.append(Path("free", it.argval, tuple(_steps(instructions, place + 1))))
        elif it.opname == "IMPORT_NAME":
            module = "." * instructions[place - 2].argval + it.argval
            paths += [Path("import", module), Path("import", module.partition(".")[0])]
        elif it.opname == "MATCH_CLASS":
            reads_all = True
    for constant in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        inner = usage(constant)
        assigned |= {*inner.assigned, *constant.co_varnames}
        paths += [path for path in inner.paths if path.kind != "free" or path.name in code.co_freevars]
        attributes |= inner.attributes
        optional |= inner.optional
        reads_all |= inner.reads_all
        compares |= inner.compares_objects
    return Usage(
        tuple(dict.fromkeys(paths)),
        frozenset(attributes),
        frozenset(optional),
        reads_all,
        compares,
        frozenset(assigned),
    )


@lru_cache(maxsize=4096)
def uses_of_self(code: CodeType) -> tuple[tuple[str, bool], ...] | None:
    """The attributes that a method uses, each with whether it appends to it. None if it may use any."""
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars or "super" in code.co_names:
        return None
    instructions, uses = list(dis.get_instructions(code)), []
    for it, use, after in zip(instructions, instructions[1:], [*instructions[2:], None], strict=False):
        names = it.argval if isinstance(it.argval, tuple) else (it.argval,)
        if "FAST" in it.opname and code.co_varnames[0] in names:
            if use.opname not in (*_ATTRIBUTES, "STORE_ATTR") or code.co_varnames[0] in names[:-1]:
                return None
            uses.append((use.argval, after is not None and after.opname in _ATTRIBUTES and after.argval == "append"))
    return tuple(uses)


@lru_cache(maxsize=4096)
def gives_a_result(code: CodeType) -> bool:
    pairs = pairwise(dis.get_instructions(code))
    return any(b.opname == "RETURN_VALUE" and (a.opname, a.argval) != ("LOAD_CONST", None) for a, b in pairs)


@lru_cache(maxsize=4096)
def counted_names(code: CodeType) -> frozenset[str]:
    """Those whose `len` it takes, other than to compare it with a limit."""
    steps = list(dis.get_instructions(code))
    return frozenset(
        str(steps[n + 1].argval)
        for n, it in enumerate(steps)
        if (it.opname, it.argval) == ("LOAD_GLOBAL", "len")
        and all(later.opname != "COMPARE_OP" for later in steps[n + 2 : n + 6])
    )


def _single_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """From Python 3.13, one instruction may load two variables."""
    for it in dis.get_instructions(code):
        if it.opname.count("LOAD_FAST") == 2:
            yield from (it._replace(opname="LOAD_FAST", opcode=dis.opmap["LOAD_FAST"], argval=at) for at in it.argval)
        elif it.opname != "EXTENDED_ARG":
            yield it


def _constant_name(instructions: list[dis.Instruction]) -> str | None:
    """That of `getattr(a.b, "name")` or `getattr(a, "name", default)`, given the instructions from `a` on."""
    owner = [instructions[0], *takewhile(lambda it: it.opname == "LOAD_ATTR", instructions[1:])]
    if sum(dis.stack_effect(it.opcode, it.arg) for it in owner) != 1:  # it starts a call
        return None
    first, *rest = instructions[len(owner) :]
    return first.argval if first.opname == "LOAD_CONST" and isinstance(first.argval, str) and _ends_call(rest) else None


@lru_cache(maxsize=4096)
def constant_index(code: CodeType, offset: int, attribute: str) -> int | None:
    """The 2 of `x.shape[2]`, if that is what the instruction at `offset` starts to read."""
    instructions = [it for it in dis.get_instructions(code) if it.offset >= offset]
    match list(islice(_steps(instructions, 0), 2)) if instructions else None:
        case [("attribute", name), ("item", int(index))] if name == attribute:
            return int(index)
    return None


def _steps(instructions: list[dis.Instruction], place: int) -> Iterator[Step]:
    if instructions[place].opname == "CONTAINS_OP":
        for start in range(max(place - 8, 0), place - 1):
            key, end = _key(instructions, start)
            if end == place - 1 and not any(it.is_jump_target for it in instructions[start + 1 : place + 1]):
                yield Step("has", key)
                return
    while True:
        it = instructions[place]
        is_attribute = it.opname in ("LOAD_ATTR", "LOAD_METHOD")
        key, end = _key(instructions, place + is_attribute)
        if is_attribute:
            yield Step("attribute", it.argval)
            if it.argval == "get" and key is not MISSING and _ends_call(instructions[end:]):
                yield Step("item", key)
                return
            place += 1
        elif key is not MISSING and (instructions[end].opname == "BINARY_SUBSCR" or instructions[end].argrepr == "[]"):
            yield Step("item", key)
            place = end + 1
        elif key is not MISSING and [(it.opname, it.arg) for it in instructions[end : end + 2]] == [("COPY", 2)] * 2:
            yield Step("item", key)  # of `+=`
            return
        else:
            arguments = _operands(instructions, place := place + (it.opname == "PUSH_NULL"))
            if _is_call(instructions[place + len(arguments)], len(arguments)):
                yield Step("call", arguments)
            return


def _operands(instructions: list[dis.Instruction], place: int) -> tuple[Any, ...]:
    """The constants and variables that are loaded from here on."""
    loads = takewhile(lambda it: it.opname in (*_CONSTANTS, *_VARIABLES), instructions[place:])
    return tuple(it.argval if it.opname in _CONSTANTS else Variable(it.argval) for it in loads)


def _key(instructions: list[dis.Instruction], place: int) -> tuple[Any, int]:
    """The constant, variable or tuple of those that starts here, and where it ends."""
    operands = _operands(instructions, place)
    end = place + len(operands)
    if instructions[end].opname == "BUILD_TUPLE" and instructions[end].argval == len(operands):
        return operands, end + 1
    return (operands[0], place + 1) if operands else (MISSING, place)


def _is_call(instruction: dis.Instruction, arguments: int) -> bool:
    return instruction.opname in ("PRECALL", "CALL") and instruction.arg == arguments


def _ends_call(instructions: list[dis.Instruction]) -> bool:
    """Whether what came before them is a whole argument: the last, or the last but for a default."""
    if not instructions or instructions[0].opname in ("PRECALL", "CALL"):
        return bool(instructions)
    depth = 0  # of the stack, above that argument
    for it in instructions:
        if depth == 1 and it.opname in ("PRECALL", "CALL"):
            return True
        is_operand = it.opname in _LOADS or (it.opname.startswith("BUILD_") and not it.arg)
        if it.opcode in dis.hasjrel or not (depth or is_operand):
            return False
        if (depth := depth + dis.stack_effect(it.opcode, it.arg)) < 1:
            return False
    return False
