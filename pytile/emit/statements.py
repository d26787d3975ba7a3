"""Lowered statements as lines of C++, marked with the Python lines that they came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from pytile.emit.expressions import ExpressionPrinter
from pytile.emit.labels import call_arguments, template_arguments
from pytile.emit.names import KernelNames
from pytile.errors import Location
from pytile.ir.expressions import TRUE, Address, Buffer, Expr, Load
from pytile.ir.records import record
from pytile.ir.statements import (
    Assume,
    Atomic,
    Block,
    Break,
    Comment,
    Continue,
    Declare,
    For,
    If,
    Invoke,
    Let,
    Loop,
    Stmt,
    Store,
)
from pytile.ir.walk import statements, subexpressions

_INDENT = "  "
_LONGEST_LINE = 120


@record()
class Line:
    text: str
    marks: Location | None = None


class StatementPrinter(ExpressionPrinter):
    def __init__(self, names: KernelNames) -> None:
        super().__init__(names)
        self.lines: list[Line] = []
        self._depth = 1
        self._marked: tuple[str, int] | None = None  # the last mark that a thread passed on its way here

    def line(self, text: str, marks: Location | None = None) -> None:
        self.lines.append(Line(_INDENT * self._depth + text, marks))

    def paragraph(self, heading: str = "") -> None:
        if self.lines and self.lines[-1].text and not self.lines[-1].text.endswith("{"):
            self.lines.append(Line(""))
        if heading:
            self.line(f"// {heading}")

    def block(self, block: Block) -> None:
        initialized = {at for at, pair in enumerate(pairwise(block)) if _initializes(*pair)}
        for at, stmt in enumerate(block):
            if isinstance(stmt, Comment):
                self.paragraph(stmt.text)
                continue
            if isinstance(stmt, If) and isinstance(stmt.then[0], Comment):
                self.paragraph()
            self._mark(stmt.location)
            if isinstance(stmt, Store) and at - 1 in initialized:
                self.line(f"{stmt.buffer.dtype.cpp} {self.names.declare(stmt.buffer)} = {self.text(stmt.value)};")
            elif at not in initialized:
                self._statement(stmt)

    def _mark(self, location: Location | None) -> None:
        if location and _line_of(location) != self._marked:
            self._marked = _line_of(location)
            # A backslash would join the next line to the comment.
            shown = "".join(char if char.isprintable() else " " for char in location.text).strip().rstrip("\\ ")
            self.line(f"TL_LINE({location.line});  // {shown}", location)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let(var, value):
                text = self.text(value)
                self.line(f"const {var.dtype.cpp} {self.names.declare(var)} = {text};")
            case Assume(condition):
                self.line(f"TL_ASSUME({self.text(condition)});")
            case Declare(buffer):
                self.declare(buffer)
            case Store(buffer, at, value):
                self.line(f"{self.element(buffer, at)} = {self.text(value)};")
            case Atomic():
                self._atomic(stmt)
            case Invoke():
                self._call(stmt)
            case If():
                self._branch(stmt)
            case For(var, extent, body, unroll):
                if unroll is not None:
                    self.line(f"#pragma unroll {unroll or ''}".rstrip())
                with self.names.scope(body):
                    name = self.names.declare(var)
                    self._loop(f"for ({var.dtype.cpp} {name} = 0; {self.text(var < extent)}; ++{name})", body)
            case Loop(body):
                self._loop("while (true)", body)
            case Break() | Continue():
                self.line("break;" if isinstance(stmt, Break) else "continue;")
            case _:
                raise AssertionError(f"{stmt} was not lowered")

    def declare(self, buffer: Buffer) -> None:
        """A local buffer, or an alias of one."""
        if buffer.base:
            return self.declare_alias(buffer, buffer.dtype.cpp)
        cpp, name = buffer.dtype.cpp, self.names.declare(buffer)
        if buffer.shape:
            self.line(f"alignas(16) {cpp} {name}[{buffer.bytes // buffer.dtype.bytes}] TL_UNSET;")
        else:
            self.line(f"{cpp} {name} TL_UNSET;")

    def declare_alias(self, alias: Buffer, cpp: str) -> None:
        name, start = self.names.declare(alias), self.text(Address(alias.root, ()))
        self.line(f"{cpp} *const {name} = reinterpret_cast<{cpp} *>({start});")

    def _branch(self, branch: If) -> None:
        heading = f"if ({self.text(branch.condition)})"
        if not branch.otherwise:
            with self._joining_marks():
                return self._controlled(heading, branch.then)
        for opening, arm in ((heading, branch.then), ("} else", branch.otherwise)):
            with self._joining_marks():
                self._opened(opening, arm)
        self.line("}")

    def _loop(self, heading: str, body: Block) -> None:
        # A later iteration starts under the body's last mark.
        if any(it.location and _line_of(it.location) != self._marked for it in statements(body)):
            self._marked = None
        with self._joining_marks():
            self._controlled(heading, body)

    @contextmanager
    def _joining_marks(self) -> Iterator[None]:
        """Around lines that a thread may skip."""
        before = self._marked
        yield
        self._marked = before if self._marked == before else None

    def _controlled(self, heading: str, body: Block) -> None:
        """On one line, if the body is one short statement."""
        start = len(self.lines)
        self._opened(heading, body)
        if len(self.lines) == start + 2 and _needs_no_braces(body[0]):
            joined = f"{_INDENT * self._depth}{heading} {self.lines[-1].text.lstrip()}"
            if len(joined) <= _LONGEST_LINE:
                self.lines[start:] = [Line(joined)]
                return
        self.line("}")

    def _opened(self, heading: str, body: Block) -> None:
        self.line(f"{heading} {{")
        self._depth += 1
        with self.names.scope(body):
            self.block(body)
        self._depth -= 1

    def _call(self, call: Invoke) -> None:
        known = "" if call.imported else call.name
        args = call_arguments(known, [self.text(it) if isinstance(it, Expr) else self.names[it] for it in call.args])
        function = f"{'' if call.imported else 'tl::'}{call.name}{template_arguments(known, call.template)}"
        function += call.member and f"::{call.member}"
        if call.result is not None:
            function = f"const {call.result.dtype.cpp} {self.names.declare(call.result)} = {function}"
        listed = f"{', '.join(args)});"
        if not args or self._fits(f"{function}({listed}"):
            return self.line(f"{function}({listed}")
        self.line(f"{function}(")
        if self._fits(_INDENT * 2 + listed):
            return self.line(_INDENT * 2 + listed)
        for number, arg in enumerate(args, 1):
            self.line(f"{_INDENT * 2}{arg}{',' if number < len(args) else ');'}")

    def _fits(self, text: str) -> bool:
        return len(_INDENT * self._depth + text) <= _LONGEST_LINE

    def _atomic(self, atomic: Atomic) -> None:
        order = "" if atomic.order == "relaxed" else f"<tl::Order::{atomic.order}>"
        value = "" if atomic.value is None else f", {self.text(atomic.value)}"
        call = f"tl::atomic_{atomic.op}{order}(&{self.element(atomic.buffer, atomic.indices)}{value})"
        guard = "" if atomic.guard == TRUE else f"({self.text(atomic.guard)})"
        if atomic.result is None:
            return self.line(f"{guard and f'if {guard} '}{call};")
        cpp, name = atomic.result.dtype.cpp, self.names.declare(atomic.result)
        self.line(f"const {cpp} {name} = {f'{guard} ? {call} : {cpp}{{}}' if guard else call};")


def _initializes(declaration: Stmt, store: Stmt) -> bool:
    """Whether the two can be printed as one line, such as `int stage = 0;`."""
    if not (isinstance(declaration, Declare) and isinstance(store, Store) and store.buffer is declaration.buffer):
        return False
    is_scalar = not store.buffer.shape and not store.buffer.base
    return is_scalar and not any(
        isinstance(it, Load | Address) and it.buffer is store.buffer for it in subexpressions(store.value)
    )


def _needs_no_braces(stmt: Stmt) -> bool:
    """An imported function may be a macro of several statements."""
    return isinstance(stmt, Store | Break | Continue) or (
        isinstance(stmt, Invoke) and not stmt.imported and stmt.result is None
    )


def _line_of(location: Location) -> tuple[str, int]:
    return location.file, location.line
