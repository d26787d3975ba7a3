"""The decorators: T.prim_func and T.macro."""

from __future__ import annotations
import __future__

import ast
import inspect
from collections import ChainMap
from collections.abc import Callable
from functools import wraps
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

from pytile.errors import CompileError, PytileError
from pytile.frontend.expressions import Evaluator, arguments
from pytile.frontend.names import Names, python_names
from pytile.frontend.source import Source, read
from pytile.frontend.statements import Interpreter, NestedFunction
from pytile.ir.expressions import Var
from pytile.ir.function import PrimFunc
from pytile.language.arrays import Array
from pytile.language.parameters import declare
from pytile.language.trace import Trace, current
from pytile.language.values import Value

Params = ParamSpec("Params")
Result = TypeVar("Result")


def prim_func(func: Callable[..., None]) -> PrimFunc:
    """Traces a function into the kernels it launches. Each parameter's annotation declares a tensor or a scalar."""
    source = read(func)
    assert isinstance(func, FunctionType)
    try:
        with Trace().activated():
            return _traced(func, source)
    except PytileError as error:
        # The error names the user's line. The evaluator's own frames would only bury it.
        raise error.with_traceback(None) from error.__cause__


def macro(func: Callable[Params, Result]) -> Callable[Params, Result]:
    """Makes a function that is traced inline at each call, so that it can branch on device values, loop and store.

    Scalars pass by value, unless the parameter is annotated T.Ref. Buffers and Python objects pass as they are.
    """
    if isinstance(func, NestedFunction):
        return func
    source, signature = read(func), inspect.signature(func, follow_wrapped=False)
    assert isinstance(func, FunctionType)

    @wraps(func)
    def inlined(*args: Params.args, **kwargs: Params.kwargs) -> Any:
        return _interpreter(func, source).call(source.definition, arguments(signature, args, kwargs))

    return inlined


def _interpreter(function: FunctionType, source: Source) -> Interpreter:
    code = function.__code__
    return Interpreter(source, Names(python_names(function), code.co_varnames + code.co_cellvars), current().location)


def _traced(function: FunctionType, source: Source) -> PrimFunc:
    trace, definition = current(), source.definition
    interpreter = _interpreter(function, source)
    with interpreter.at(definition):
        parameters = _parameters(function, source)
        if interpreter.call(definition, parameters) is not None:
            raise CompileError("a T.prim_func cannot return a value", "write results to a tensor parameter")
        if not trace.kernels:
            raise CompileError(f"`{definition.name}` launches no kernel", "put its work inside `with T.Kernel(...):`")
        params = tuple(p.buffer if isinstance(p, Array) else _var(p) for p in parameters.values())
        return PrimFunc(
            function.__name__,
            params,
            tuple(trace.kernels),
            tuple(trace.workspaces),
            tuple(trace.checks),
            trace.location,
            tuple(trace.preludes),
        )


def _var(scalar: Value) -> Var:
    assert isinstance(scalar.expr, Var)
    return scalar.expr


def _parameters(function: FunctionType, source: Source) -> dict[str, Array | Value]:
    args = source.definition.args
    if args.vararg or args.kwarg:
        raise CompileError("a T.prim_func cannot take *args or **kwargs", "name and annotate each parameter")
    nodes = [*args.posonlyargs, *args.args, *args.kwonlyargs]
    is_postponed = function.__code__.co_flags & __future__.annotations.compiler_flag
    declared: dict[str, Any] = {}
    # Python's names come first, as a tensor `K` may well have a size `K`. Scalar parameters fill the gaps.
    visible = ChainMap(*(_defining_locals(function.__code__) if is_postponed else ()), python_names(function), declared)
    evaluator = Evaluator(source, Names(visible), None)
    for node in sorted(nodes, key=lambda node: isinstance(node.annotation, ast.Call | ast.Subscript)):
        with evaluator.at(node):
            if node.annotation is None:
                raise CompileError(
                    f"the parameter `{node.arg}` has no annotation",
                    "write T.Tensor(shape, dtype), or a dtype such as T.int32",
                )
            annotation = evaluator.value(node.annotation) if is_postponed else function.__annotations__[node.arg]
            declared[node.arg] = declare(node.arg, annotation)
    return {node.arg: declared[node.arg] for node in nodes}


def _defining_locals(code: CodeType) -> list[dict[str, Any]]:
    """Those of the enclosing functions that are still running. A name used only in an annotation is in no closure."""
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if any(constant is code for constant in frame.f_code.co_consts):
            found.append(dict(frame.f_locals))
            code = frame.f_code
    return found
