"""What Dynamo does at a call of a kernel or a jit function: it compiles the kernel there and then, and guards on it.

Whatever cannot go in the graph is a graph break, after which the call runs as a plain one.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder

from pytile import version
from pytile.errors import ArgumentError
from pytile.jit.checks import Check
from pytile.jit.graphs.launches import record_by_name
from pytile.jit.graphs.tracers import example, outside_the_trace
from pytile.jit.keys import copied, shared
from pytile.runtime import launching

torch.compiler.allow_in_graph(record_by_name)
# A kernel's name is a digest of all that the traced call depends on, so AOTAutograd may cache the graph.
getattr(torch._inductor.config, "unsafe_marked_cacheable_functions", {})[
    f"{record_by_name.__module__}.{record_by_name.__name__}"
] = version.__version__


def leave_alone(functions: Sequence[Callable[..., Any]]) -> None:
    """After a graph break, these and the launcher's callbacks run as plain Python, with all that they call."""
    callbacks = [it for it in vars(launching).values() if getattr(it, "__module__", None) == launching.__name__]
    for code in (it.__code__ for it in (*functions, *callbacks) if isinstance(it, FunctionType)):
        for one in (code, *(it for it in code.co_consts if isinstance(it, CodeType))):
            set_code_exec_strategy(one, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def call(callee: Any, may_launch: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this, and `_resolve` sets its variables."""
    kernel, name, arguments = None, None, ()
    comptime(_resolve)
    return kernel if name is None else record_by_name(name, *arguments)


def kernel_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call(args[0], False, args[1:], kwargs)


def constant(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a method or a property of `args[0]`, which `_evaluate` sets."""
    result = None
    comptime(_evaluate)
    return result


def refuse(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    comptime(_refuse)


def _resolve(context: Any) -> None:
    _set_variables(context, _Call.resolve)


def _evaluate(context: Any) -> None:
    _set_variables(context, _Call.evaluate)


def _refuse(context: Any) -> None:
    name = context.get_local("name").as_python_constant()
    context.graph_break(f"pytile cannot put {name} in the graph: use it outside the compiled code")


def _set_variables(context: Any, find: Callable[["_Call"], dict[str, Any]]) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    try:
        translator.symbolic_locals.update(find(_Call(translator)))
    except torch._dynamo.exc.TorchDynamoException:
        raise
    except Exception as error:  # the plain call will raise it, if it is more than an obstacle to tracing
        context.graph_break(f"pytile cannot put this call in the graph. {type(error).__name__}: {error}")


class _SameKernel:
    """A guard: that a jit function would still give the kernel that the graph holds."""

    def __init__(self, find: Callable[[], object], kernel: object) -> None:
        self._find, self._kernel = find, kernel

    @property
    def is_unchanged(self) -> bool:
        try:
            return self._find() is self._kernel
        except Exception:  # tracing again will report it
            return False


class _Call:
    """Turns Dynamo's variables into Python values, with fake tensors and symbols, and back."""

    def __init__(self, translator: Any) -> None:
        self._translator, self._output = translator, translator.output
        self._variables: dict[int, tuple[object, Any]] = {}  # by the id of the value, which it keeps alive
        self._objects: list[int] = []  # the ids of the arguments that are guarded by identity

    def resolve(self) -> dict[str, Any]:
        """The new values of `call`'s variables."""
        given = {name: variable.realize() for name, variable in self._translator.symbolic_locals.items()}
        callee, args, kwargs = given["callee"], self._value(given["args"]), self._value(given["kwargs"])
        if hasattr(callee.value, "recordable"):
            # Any kernel with this name will do, so the layers of a model can share a graph.
            _install(AttrSource(callee.source, "name_in_graphs"), GuardBuilder.EQUALS_MATCH)
            if kwargs:
                raise ArgumentError("a kernel takes no keywords")
            return self._launch(callee.value, args)
        function, may_launch = self._value(callee), given["may_launch"].as_python_constant()
        may_launch &= not kwargs.pop("__return_kernel", False)
        if hasattr(function, "tuned_call"):
            function, args, kwargs = function.tuned_call(*args, **kwargs)
        arguments = function.run_time_arguments(*args, **kwargs)
        tensors = {identity for identity, (value, _) in self._variables.items() if isinstance(value, torch.Tensor)}
        if not tensors <= set(map(id, arguments)):
            raise ArgumentError("a tensor is given as a static argument", "pass its shape or its dtype")
        kernel = function.compile(*args, **kwargs)
        self._refuse_pending_changes(function.state_read_by(kernel))
        self._guard(function, kernel, args, kwargs)
        if may_launch and function.is_eager:
            return self._launch(kernel, arguments)
        return {"kernel": self._constant(kernel)}

    def evaluate(self) -> dict[str, Any]:
        """The new value of `constant`'s variable."""
        given = self._translator.symbolic_locals
        name, (owner, *args), kwargs = (self._value(given[it]) for it in ("name", "args", "kwargs"))
        self._refuse_pending_changes(())
        member = getattr(owner, name.rpartition(".")[2])
        return {"result": self._constant(member(*copied(args), **copied(kwargs)) if callable(member) else member)}

    def _constant(self, value: object) -> Any:
        return VariableBuilder(self._translator, self._global(value))(value)

    def _launch(self, kernel: Any, arguments: Sequence[Any]) -> dict[str, Any]:
        kernel.recordable.check(arguments)
        return {
            "name": variables.ConstantVariable.create(kernel.name_in_graphs),
            "arguments": variables.TupleVariable([*map(self._variable, arguments)]),
        }

    def _guard(self, function: Any, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Dynamo guards the arguments. This covers the target, and the globals and objects that the function read."""
        guarded = vars(self._output).setdefault("_pytile_guarded", set())
        if (key := (id(function), id(kernel), *self._objects)) in guarded:
            return
        guarded.add(key)
        with outside_the_trace():
            positional = [example(value, is_meta=True) for value in args]
            keywords = {name: example(value, is_meta=True) for name, value in kwargs.items()}
        same = self._global(_SameKernel(lambda: function.compile(*positional, **keywords), kernel))
        _install(AttrSource(same, "is_unchanged"), GuardBuilder.EQUALS_MATCH)

    def _global(self, value: object) -> GlobalSource:
        return GlobalSource(self._output.install_global_by_id("__pytile", value))

    def _refuse_pending_changes(self, checks: Sequence[Check]) -> None:
        """Dynamo defers assignments until the graph has run, so the jit function has seen the old values."""
        effects = self._output.side_effects
        changed = {
            identity: variable
            for identity, variable in effects.id_to_variable.items()
            if not _is_new(variable) and effects.is_modified(variable)
        }
        names = {name for variable in changed.values() for name in effects.store_attr_mutations.get(variable, ())}
        for check in checks:
            is_named = isinstance(check.key, str) and check.key in names
            if id(check.owner) in changed or is_named or names.intersection(check.form.strip("()").split(".")[1:]):
                raise ArgumentError("the compiled code has changed a variable or an object that the jit function reads")
        if not changed.keys().isdisjoint(self._objects):
            raise ArgumentError("the compiled code has changed an object that it passes to the jit function")

    def _value(self, variable: Any) -> Any:
        variable = variable.realize()
        value = self._converted(variable)
        self._variables[id(value)] = value, variable
        return value

    def _converted(self, variable: Any) -> Any:
        if isinstance(variable, variables.NumpyNdarrayVariable):
            raise ArgumentError("an argument is a NumPy value", "pass a Python number")
        if isinstance(variable, variables.TensorVariable | variables.SymNodeVariable):
            return variable.as_proxy().node.meta["example_value"]
        if type(variable) in (variables.TupleVariable, variables.ListVariable, variables.lists.SizeVariable):
            return variable.python_type()([*map(self._value, variable.items)])
        if isinstance(variable, variables.NamedTupleVariable):
            return variable.python_type()._make(map(self._value, variable.items))
        if type(variable) is variables.ConstDictVariable:
            return {self._value(key.vt): self._value(item) for key, item in variable.items.items()}
        if variable.source and isinstance(variable, variables.UserDefinedObjectVariable) and not _is_new(variable):
            return self._by_identity(variable, variable.value)
        if isinstance(variable, variables.UserDefinedObjectVariable) and is_dataclass(variable.value):
            record, assigned = object.__new__(type(variable.value)), self._output.side_effects.store_attr_mutations
            if {field.name for field in fields(record)} <= assigned.get(variable, {}).keys():
                for name, item in assigned[variable].items():
                    object.__setattr__(record, name, copied(self._value(item)))
                return record
        with suppress(NotImplementedError):
            value = variable.as_python_constant()
            # Dynamo guards only the code of a function, and two closures may share that.
            if not any(callable(part) and not isinstance(part, type) for part in shared(value)):
                return value
            if isinstance(value, FunctionType | BuiltinFunctionType) and not hasattr(variable, "obj"):  # no method
                if variable.source:
                    return self._by_identity(variable, value)
                if isinstance(value, FunctionType) and not (value.__closure__ or value.__defaults__):
                    return value
        cause = f"Dynamo cannot guard this {variable.python_type().__name__}, which is an argument"
        raise ArgumentError(cause, "create it outside the compiled code, as a function or a dataclass")

    def _by_identity(self, variable: Any, value: object) -> object:
        _install(variable.source, GuardBuilder.ID_MATCH)
        self._objects.append(id(value))
        return value

    def _variable(self, value: Any) -> Any:
        known = self._variables.get(id(value))
        return known[1] if known else variables.ConstantVariable.create(value)  # a default


def _install(source: Any, guard: Callable[..., None]) -> None:
    install_guard(source.make_guard(guard))


def _is_new(variable: Any) -> bool:
    return isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
