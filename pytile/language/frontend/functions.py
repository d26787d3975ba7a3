"""Traced functions, and T.macro."""

from __future__ import annotations

import ast
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from functools import wraps
from itertools import chain
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, overload

from pytile.errors import CompileError, Location, PytileError, located
from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import PrimFunc
from pytile.ir.records import record
from pytile.language.core.arrays import Array
from pytile.language.core.trace import Trace, current
from pytile.language.core.values import Value
from pytile.language.core.views import Region
from pytile.language.frontend.expressions import Evaluator, arguments
from pytile.language.frontend.names import Names, python_names
from pytile.language.frontend.source import Source, is_postponed, read
from pytile.language.frontend.statements import Interpreter, NestedFunction
from pytile.language.storage.parameters import declare

Params = ParamSpec("Params")
Result = TypeVar("Result")


@record(eq=False)
class TracedFunc(PrimFunc):
    """With the keywords of `compile` that its own body gives."""

    out_idx: tuple[int, ...] = ()  # an eager function's outputs follow its inputs, and are returned in this order
    pass_configs: Mapping[Any, Any] = field(default_factory=dict)
    compile_flags: tuple[str | Sequence[str], ...] = ()
    ignored_layouts: tuple[Location | None, ...] = ()

    @property
    def buffer_map(self) -> dict[Buffer | Var, Array]:
        """From each of `params` that is a tensor to its name, dtype, shape and strides, as TVM's functions have."""
        return {param: Array(Region.whole(param)) for param in self.params if isinstance(param, Buffer)}


def trace_by_signature(func: Callable[..., None]) -> PrimFunc:
    """For a function whose parameters are all declared by their annotations."""
    source = read(func)
    assert isinstance(func, FunctionType)
    with traced(Trace()):
        interpreter = _interpreter(func, source)
        with interpreter.at(source.definition):
            parameters = _parameters(func, source)
            if interpreter.call(source.definition, parameters) is not None:
                raise CompileError("a T.prim_func cannot return a value", "write results to a tensor parameter")
            groups = (it if isinstance(it, tuple) else (it,) for it in parameters.values())
            return finished(func, chain.from_iterable(groups))


@overload
def macro(func: Callable[Params, Result]) -> Callable[Params, Result]: ...
@overload
def macro() -> Callable[[Callable[Params, Result]], Callable[Params, Result]]: ...
def macro(func: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Makes a function that is traced inline at each call, so that it can branch on device values, loop and store.

    Scalars pass by value, unless the parameter is annotated T.Ref. Buffers and Python objects pass as they are.
    """
    if func is None:
        return macro
    if isinstance(func, NestedFunction):
        return func
    source, signature = read(func), inspect.signature(func, follow_wrapped=False)
    assert isinstance(func, FunctionType)

    @wraps(func)
    def inlined(*args: Any, **kwargs: Any) -> Any:
        return _interpreter(func, source).call(source.definition, arguments(signature, args, kwargs))

    vars(inlined)["is_macro"] = True
    return inlined


def is_macro(function: object) -> bool:
    return isinstance(function, FunctionType) and hasattr(function, "is_macro")


def _interpreter(function: FunctionType, source: Source) -> Interpreter:
    code = function.__code__
    return Interpreter(source, Names(python_names(function), code.co_varnames + code.co_cellvars), current().location)


@contextmanager
def traced(trace: Trace) -> Iterator[None]:
    try:
        with trace.activated():
            yield
    except PytileError as error:
        # The error names the user's line. The evaluator's own frames would only bury it.
        raise error.with_traceback(None) from error.__cause__


def finished(
    function: FunctionType, parameters: Iterable[Array | Value | Buffer], out_idx: tuple[int, ...] = ()
) -> TracedFunc:
    trace, name = current(), function.__name__
    if not trace.kernels:
        raise CompileError(f"`{name}` launches no kernel", "put its work inside `with T.Kernel(...):`")
    params = tuple(map(parameter_node, parameters))
    uses = [(size, buffer.location) for buffer in (*trace.tensors, *trace.workspaces) for size in buffer.shape]
    uses += [(extent, kernel.location) for kernel in trace.kernels for extent in kernel.grid]
    for value, location in (*uses, *((check.condition, check.location) for check in trace.checks)):
        with located(location):
            trace.at_launch(value, "this")
    return TracedFunc(
        name,
        params,
        tuple(trace.kernels),
        tuple(trace.workspaces),
        tuple(trace.checks),
        trace.location,
        tuple(trace.preludes),
        frozenset(trace.may_overlap),
        factories=tuple(filter(str.isidentifier, function.__qualname__.split(".")[:-1])),
        out_idx=out_idx,
        pass_configs=trace.pass_configs,
        compile_flags=tuple(trace.compile_flags),
        ignored_layouts=tuple(trace.ignored_layouts),
    )


def parameter_node(parameter: Array | Value | Buffer) -> Buffer | Var:
    node = parameter.storage if isinstance(parameter, Array) else getattr(parameter, "expr", parameter)
    assert isinstance(node, Buffer | Var)
    return current().matched.get(node, node) if isinstance(node, Var) else node


def _parameters(function: FunctionType, source: Source) -> dict[str, Any]:
    args = source.definition.args
    if args.kwarg:
        raise CompileError("a T.prim_func cannot take **kwargs", "name and annotate each parameter")
    nodes = [*args.posonlyargs, *args.args, *filter(None, [args.vararg]), *args.kwonlyargs]
    declared: dict[str, Any] = {}
    # Python's names come first, as a tensor `K` may well have a size `K`. Scalar parameters fill the gaps.
    visible = ChainMap(annotation_names(function, source), python_names(function), declared)
    evaluator = Evaluator(source, Names(visible), None)
    for node in sorted(nodes, key=lambda node: isinstance(node.annotation, ast.Call | ast.Subscript)):
        with evaluator.at(node):
            if node.annotation is None:
                raise CompileError(
                    f"the parameter `{node.arg}` has no annotation",
                    "write T.Tensor(shape, dtype), or a dtype such as T.int32",
                )
            annotation = (
                evaluator.value(node.annotation) if is_postponed(function) else function.__annotations__[node.arg]
            )
            declared[node.arg] = (_declare_each if node is args.vararg else declare)(node.arg, annotation)
    return {node.arg: declared[node.arg] for node in nodes}


def _declare_each(name: str, annotations: object) -> tuple[Array | Value, ...]:
    if not isinstance(annotations, list | tuple):
        raise CompileError(
            f"`*{name}` needs a list of annotations, with one for each parameter",
            f"write `*{name}: [T.Tensor(shape, dtype)] * count`",
        )
    return tuple(declare(f"{name}_{number}", it) for number, it in enumerate(annotations))


def annotation_names(function: FunctionType, source: Source) -> dict[str, Any]:
    """What its postponed annotations use of the enclosing functions that are running. No closure holds those."""
    if not is_postponed(function):
        return {}
    annotations = filter(None, (getattr(node, "annotation", None) for node in ast.walk(source.definition)))
    wanted = {node.id for annotation in annotations for node in ast.walk(annotation) if isinstance(node, ast.Name)}
    found: dict[str, Any] = {}
    code, frame = function.__code__, inspect.currentframe()
    while frame := frame and frame.f_back:
        if any(constant is code for constant in frame.f_code.co_consts) and frame.f_locals is not frame.f_globals:
            found = {name: value for name, value in frame.f_locals.items() if name in wanted} | found
            code = frame.f_code
    return found
