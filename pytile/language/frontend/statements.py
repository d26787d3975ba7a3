"""Runs statements. Control flow on Python values happens now, and on device values becomes IR."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import ContextDecorator, ExitStack, suppress
from functools import partial
from inspect import Signature
from types import FunctionType, ModuleType
from typing import Any, Literal

from pytile.errors import CompileError, Location
from pytile.ir.function import LaunchCheck
from pytile.ir.records import record
from pytile.ir.statements import If
from pytile.language.control import loops
from pytile.language.control.host import host_branch
from pytile.language.core.arrays import Array, Element, Ref
from pytile.language.core.operands import kept
from pytile.language.core.promotion import negation
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import Scope
from pytile.language.core.values import Inlined, Value, condition, is_scalar
from pytile.language.frontend.expressions import BINARY, Evaluator, arguments, unsupported
from pytile.language.frontend.failures import FailedAssertion, as_raised
from pytile.language.frontend.mutation import note_filled
from pytile.language.frontend.names import (
    USE_A_VARIABLE,
    Names,
    captured,
    is_declaration,
    is_same,
    is_store,
    loaded,
    under_name,
    with_items_loaded,
)
from pytile.language.frontend.objects import MISSING
from pytile.language.frontend.operators import is_dynamic
from pytile.language.frontend.patterns import captures
from pytile.language.frontend.source import Source
from pytile.language.threads.printing import device_assert


@record()
class Jump:
    """Ends the tracing of blocks, up to the loop or the function that it belongs to."""

    kind: Literal["break", "continue", "return"]
    value: Any = None
    node: ast.stmt | None = None


class Interpreter(Evaluator):
    """One call of a traced function."""

    def __init__(self, source: Source, names: Names, caller: Location | None) -> None:
        super().__init__(source, names, caller)
        self._entry = self.trace.scope
        self._loops: list[Scope | None] = []  # where each expanded loop stands; None for a device loop
        self._handled: list[Exception] = []  # by the `except` clauses that are running

    def call(self, definition: ast.FunctionDef, values: dict[str, Any]) -> Any:
        """Inlines a function. Scalars pass by value, unless the parameter is a T.Ref."""
        args = definition.args
        aliases = {a.arg for a in (*args.posonlyargs, *args.args, *args.kwonlyargs) if self._is_ref(a.annotation)}
        for name, value in values.items():
            self.names.bind(name, self._alias(name, value) if name in aliases else captured(value, name))
        jump = self.run(definition.body)
        return jump.value if jump else None

    def _is_ref(self, annotation: ast.expr | None) -> bool:
        match annotation:
            case ast.Name("Ref") | ast.Attribute(attr="Ref"):
                return True
            case ast.Name():
                with suppress(CompileError):  # other annotations constrain nothing, and need not even be defined
                    return self.value(annotation) is Ref
        return False

    def _alias(self, name: str, value: object) -> Ref | Array:
        if isinstance(value, Array):
            return value
        if not isinstance(value, Element):
            raise CompileError(
                f"`{name}` is a T.Ref, but its argument cannot be assigned to",
                "pass a T.alloc_var or a buffer's element",
            )
        self.trace.name(value.storage, name)
        return Ref(value.storage, tuple(self.trace.pin(index, "index") for index in value.position), value)

    def run(self, body: Sequence[ast.stmt]) -> Jump | None:
        for node in body:
            self.trace.declarations.clear()
            spellings = self.trace.spellings
            with self.at(node):
                self.trace.budget.step()
                jump = self._control(node)
            self.trace.spellings = spellings  # what a macro prints has no bearing on its result
            if jump:
                return jump
        return None

    def _control(self, node: ast.stmt) -> Jump | None:
        match node:
            case ast.If():
                return self._if(node)
            case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
                raise CompileError("a loop's `else` is not supported in a kernel", "set a flag before the `break`")
            case ast.For():
                return self._for(node)
            case ast.While(test, body):
                with loops.repeated(lambda: condition(self.value(test, is_test=True))) as can_run:
                    self._loop_body(body if can_run else [], None)
            case ast.Match():
                return self._match(node)
            case ast.Try():
                return self._try(node)
            case ast.With(items, body):
                return self._with(items, body)
            case ast.Break() | ast.Continue():
                return self._leave("break" if isinstance(node, ast.Break) else "continue")
            case ast.Return(value):
                if self._is_conditional_since(self._entry):
                    raise CompileError(
                        "`return` cannot be under a device branch or loop",
                        "put the statements after it under `else`, and keep a result in a T.alloc_var; "
                        "T.thread_return() ends the kernel for a thread",
                    )
                return Jump("return", value and self.value(value), node)
            case _:
                self._simple(node)
        return None

    def _simple(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "add" as method), args, named)):
                owner = self.names.read(name, only_adds=True)
                self._call(getattr(owner if type(owner) in (list, set) else self.names.read(name), method), args, named)
            case ast.Expr(ast.Call(ast.Attribute(ast.Attribute(ast.Name() as base, name), "append"), args, named)):
                log = getattr(self.owner(base, name, only_adds=True), name)
                if type(log) is not list or isinstance(self.owner(base, name, only_adds=True), ModuleType):
                    self.value(ast.copy_location(ast.Attribute(base, name), base))
                self._call(log.append, args, named)
            case ast.Expr(ast.Call(ast.Name(name), args, named)):
                function, clock = self.names.read(name, only_adds=True), self.trace.history.clock
                is_plain = isinstance(function, FunctionType) and not hasattr(function, "is_macro")
                _discard(self._call(function if is_plain else self.names.read(name), args, named))
                if is_plain and self.trace.history.clock != clock:  # else what it saw has no bearing on the kernel
                    self.names.read(name)
            case ast.Expr(value):
                _discard(self.value(value))
            case ast.Assign(targets, value):
                self._assign(targets, self.value(value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign([target], self.value(value))
            case ast.AugAssign(target, op, value):
                read, write = self._place(target)
                update, old = getattr(operator, f"__i{BINARY[type(op)]}__"), loaded(read())
                new = update(old, with_items_loaded(self.value(value)))
                if not (isinstance(old, Array) and new is old):  # which has been changed in place
                    write(new)
            case ast.Assert():
                self._assert(node)
            case ast.FunctionDef():
                self._define(node)
            case ast.Raise(ast.expr() as error, cause):
                raise self.value(error) from (self.value(cause) if cause else None)
            case ast.Raise() if self._handled:
                raise self._handled[-1]
            case ast.Delete(targets):
                self._delete(targets)
            case ast.Import() | ast.ImportFrom(level=0):
                imported: dict[str, Any] = {}
                exec(compile(ast.Module([node], []), self.source.file, "exec"), {}, imported)
                for name, module in imported.items():
                    self.names.bind(name, module)
            case ast.Nonlocal(names):
                self.names.nonlocals.update(names)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise unsupported(node)

    def _is_conditional_since(self, start: Scope) -> bool:
        return any(scope.is_control_flow for scope in self.trace.scope.since(start))

    def _if(self, node: ast.If) -> Jump | None:
        test = self.value(node.test, is_test=True)
        if not is_dynamic(test):
            return self.run(node.body if test else node.orelse)
        holds = condition(test)
        if self.trace.draft is None:
            for taken, arm in ((holds, node.body), (negation(holds), node.orelse)):
                with host_branch(taken):
                    self.run(arm)
            return None
        with self.trace.branch(holds) as then:
            self.run(node.body)
        with self.trace.branch(negation(holds)) as otherwise:
            self.run(node.orelse)
        self.trace.emit(If(holds, then.block, otherwise.block))
        return None

    def _match(self, node: ast.Match) -> Jump | None:
        subject = self.value(node.subject)
        for case in node.cases:
            if (bound := captures(self, case.pattern, subject)) is None:
                continue
            for name, value in bound.items():
                self.names.assign(name, value)
            if case.guard is None or self.value(case.guard, is_test=True):
                return self.run(case.body)
        return None

    def _try(self, node: ast.Try) -> Jump | None:
        leaves = (it for it in ast.walk(node) if isinstance(it, ast.Break | ast.Continue))
        if node.finalbody and self._loops[-1:] == [None] and any(leaves):
            raise CompileError(
                "a device loop's `break` or `continue` would skip this `finally`", "move it out of the `try`"
            )
        try:
            jump = self._attempt(node)
        except Exception as error:
            if as_raised(error) and (last := self.run(node.finalbody)):
                return last
            raise
        return self.run(node.finalbody) or jump

    def _attempt(self, node: ast.Try) -> Jump | None:
        loops_before, abandoned = len(self._loops), self.trace.abandoned_blocks
        try:
            jump = self.run(node.body)
        except Exception as error:
            if (raised := as_raised(error)) is None:
                raise
            if self.trace.abandoned_blocks != abandoned:
                raise CompileError(
                    f"{raised!r} leaves a device block, which is traced whether or not it runs",
                    "put the `try` inside that block",
                ) from error
            del self._loops[loops_before:]
            for handler in node.handlers:
                if handler.type is None or isinstance(raised, self.value(handler.type)):
                    return self._handle(handler, error, raised)
            raise
        return jump or self.run(node.orelse)

    def _handle(self, handler: ast.ExceptHandler, error: Exception, raised: BaseException) -> Jump | None:
        if handler.name:
            self.names.bind(handler.name, raised)
        self._handled.append(error)
        try:
            return self.run(handler.body)
        finally:
            self._handled.pop()

    def _delete(self, targets: Sequence[ast.expr]) -> None:
        for target in targets:
            match target:
                case ast.Name(name):
                    self.names.delete(name)
                case ast.Subscript(base, index):
                    del self.value(base)[self.value(index)]
                case ast.Attribute(base, name):
                    delattr(self.owner(base, name), name)
                case ast.Tuple(parts) | ast.List(parts):
                    self._delete(parts)

    def _with(self, items: Sequence[ast.withitem], body: Sequence[ast.stmt]) -> Jump | None:
        outer = self.trace.scope
        with ExitStack() as stack:
            for item in items:
                entered = stack.enter_context(self.value(item.context_expr))
                if item.optional_vars:
                    self.bind(item.optional_vars, entered, captured)
            jump = self.run(body)
            # A `break` in a device branch ends the tracing of that branch alone.
            return None if self._is_conditional_since(outer) else jump

    def _for(self, node: ast.For) -> Jump | None:
        items = self.value(node.iter)
        if isinstance(items, range) and self.trace.draft is not None:
            items = loops.serial(items.start, items.stop, items.step)
        if isinstance(items, loops.DeviceLoop) and items.ranges and self.trace.draft is None:
            self._host_loop(node, items)
            return None
        if isinstance(items, loops.DeviceLoop):
            with items.iteration() as counters:
                self.bind(node.target, counters, captured, is_counter=True)
                self._loop_body(node.body, None)
            return None
        if not isinstance(items, Iterable):
            raise CompileError(f"{items!r} cannot be iterated over", "to count up to a number, loop over T.serial(n)")
        for item in self.trace.budget.expand(items):
            self.bind(node.target, item, partial(_loop_item, node))
            jump = self._loop_body(node.body, self.trace.scope)
            if jump and jump.kind != "continue":
                return jump if jump.kind == "return" else None
        return None

    def _host_loop(self, node: ast.For, loop: loops.DeviceLoop[Any]) -> None:
        """It is expanded, but TileLang traces it once, so names follow the rules of a device loop."""
        for counters in self.trace.budget.expand(loop.on_host()):
            with self.trace.block("host loop") as scope:
                self.bind(node.target, counters, captured, is_counter=True)
                jump = self._loop_body(node.body, scope)
            if jump and jump.kind == "break":
                break

    def _loop_body(self, body: Sequence[ast.stmt], expanded_in: Scope | None) -> Jump | None:
        self._loops.append(expanded_in)
        jump = self.run(body)
        self._loops.pop()
        return jump

    def _leave(self, kind: Literal["break", "continue"]) -> Jump | None:
        if (expanded_in := self._loops[-1]) is None:
            loops.jump(kind)
        elif self._is_conditional_since(expanded_in):
            raise CompileError(
                f"this loop is expanded while compiling, so its `{kind}` cannot depend on a device condition",
                "loop over T.serial, or put the rest of the body under an `if`",
            )
        return Jump(kind)

    def _assign(self, targets: Sequence[ast.expr], value: Any) -> None:
        pairs = [pair for target in targets for pair in self.unpacked(target, value)]
        only_names = all(isinstance(target, ast.Name) and isinstance(item, Inlined) for target, item in pairs)
        if len(pairs) > 1 and not only_names:  # every value is read before any target changes
            held = {id(item): self._held(item) for _, item in pairs}
            pairs = [(target, held[id(item)]) for target, item in pairs]
        for target, item in pairs:
            self._place(target)[1](item)

    def _held(self, item: Any) -> Any:
        is_read = isinstance(item, Value) and not is_declaration(item)
        return under_name(item, self.trace.pin(item.expr, "held")) if is_read else kept(item)

    def _place(self, target: ast.expr) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """How to read and how to write a target, whose parts are evaluated once."""
        get: Callable[[Any, Any], Any]
        put: Callable[[Any, Any, Any], None]
        match target:
            case ast.Name(name):
                return self.lazy(target), lambda value: self.names.assign(name, value)
            case ast.Subscript(ast.Name(name) as base, index) if _is_scratch(owner := self.owner(base, None, True)):
                key = self.value(index)
                return partial(self.item, name, owner, key), partial(self._fill, name, owner, key)
            case ast.Subscript(base, index):
                owner, key, get, put = self.value(base), self.value(index), operator.getitem, operator.setitem
            case ast.Attribute(base, name):
                owner, key, get, put = self.owner(base, name), name, getattr, setattr
            case _:
                raise unsupported(target)

        is_on_device = isinstance(owner, Tile | Value)

        def write(value: Any) -> None:
            if is_on_device:
                put(owner, key, value)
                return
            old: Any = MISSING
            with suppress(LookupError, AttributeError):
                old = get(owner, key)
            if is_store(old, value):
                old.store(value)
                return
            if old is not MISSING and not is_same(old, value) and self._predates_control_flow(base):
                raise CompileError(
                    "this changes a Python object once, while tracing, however often the device block around it runs",
                    USE_A_VARIABLE.format(ast.unparse(target)),
                )
            put(owner, key, _as_item(value, key))

        return lambda: get(owner, key), write

    def _fill(self, name: str, owner: Any, key: Any, value: Any) -> None:
        """A scalar may replace an item in a device block, if nothing reads the old one there, nor the new one after."""
        is_temporary = is_scalar(value) and not is_declaration(value)
        if not is_temporary:
            self.names.read(name)
        owner[key] = _as_item(value, key)
        if is_temporary:
            note_filled(owner, key)

    def _predates_control_flow(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return isinstance(node, ast.Name) and self.names.predates_control_flow(node.id)

    def _assert(self, node: ast.Assert) -> None:
        test = self.value(node.test, is_test=True)
        if (holds := condition(test)) == condition(True) or (is_dynamic(test) and self.trace.facts.proves(holds)):
            return
        message = str(self.value(node.msg)) if node.msg else ast.unparse(node.test)
        if not is_dynamic(test):
            raise FailedAssertion(f"assertion failed: {message}", "check the values that the kernel was built with")
        on_host = self.trace.facts.expand(holds)
        if self.trace.is_conditional or not self.trace.is_known_at_launch(on_host):
            device_assert(test, message)
        else:
            self.trace.checks.append(LaunchCheck(on_host, message, self.trace.location))

    def _define(self, node: ast.FunctionDef) -> None:
        decorators = [self.value(decorator) for decorator in node.decorator_list]
        function: Any = NestedFunction(self, node, self.signature(node.args))
        for decorator in reversed(decorators):
            function = decorator(function)
        self.names.bind(node.name, function)


def _as_item(value: Any, key: object) -> Any:
    return captured(value, key if isinstance(key, str) and key.isidentifier() else "item")


def _is_scratch(owner: Any) -> bool:
    """Whether it is a list or a dict that holds no variable, to which an assignment would be a store."""
    items = owner.values() if type(owner) is dict else owner
    return type(owner) in (list, dict) and not any(isinstance(it, Ref) and not it.is_snapshot for it in items)


def _discard(result: object) -> None:
    if isinstance(result, loops.DeviceLoop | ContextDecorator):
        raise CompileError("this does nothing by itself", "use a loop in a `for`, and a block in a `with`")


def _loop_item(loop: ast.For, item: Any, name: str) -> Any:
    """A loop over variables gives each in turn to a body that assigns to it, and else their values."""
    if not isinstance(item, Ref):
        return captured(item, name)
    names = (node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Name))
    is_assigned = any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)
    return item.variable() if is_assigned else loaded(item)


class NestedFunction:
    """A `def` inside a traced function. It is inlined as a macro is, and sees the names around it."""

    def __init__(self, parent: Interpreter, definition: ast.FunctionDef, signature: Signature) -> None:
        self._parent, self._definition = parent, definition
        self.__name__, self.__signature__ = definition.name, signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inner = self._parent.inner(self._parent.trace.location)
        return inner.call(self._definition, arguments(self.__signature__, args, kwargs))
